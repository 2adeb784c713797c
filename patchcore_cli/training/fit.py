"""Step three, or all three at once: a model with a threshold."""

import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath

import numpy as np

from patchcore_cli.cache import locked
from patchcore_cli.calibration.calibration import Calibration
from patchcore_cli.calibration.camera import Camera
from patchcore_cli.calibration.groups import FEWEST
from patchcore_cli.calibration.held_out import HeldOut
from patchcore_cli.checks.catalogue import learn_checks, wanted_checks
from patchcore_cli.checks.surface import Surface
from patchcore_cli.config import BANK_KEYS, FEATURE_KEYS, Config
from patchcore_cli.data.discovery import Sample, discover_anomalies
from patchcore_cli.data.training_set import get_common_directory, resolve_training_sources
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.files import check_output
from patchcore_cli.images.channels import has_color, is_single_channel
from patchcore_cli.images.find import Paths
from patchcore_cli.progress import Progress, silent
from patchcore_cli.store import container
from patchcore_cli.store.bank import BankFile
from patchcore_cli.store.features import Features
from patchcore_cli.store.locations import Location, made_relative
from patchcore_cli.store.model import Model
from patchcore_cli.store.records import TrainingImage
from patchcore_cli.text import counted, near
from patchcore_cli.training.good_images import StoredImages
from patchcore_cli.training.run import Run, running
from patchcore_cli.training.subsample import make_bank
from patchcore_cli.training.survey import survey
from patchcore_cli.training.update import updated


def fit(
    data: Paths | None = None,
    output: str | os.PathLike[str] = "model.patchcore",
    config: Config | None = None,
    progress: Progress = silent,
    *,
    features: Features | str | os.PathLike[str] | None = None,
    bank: BankFile | str | os.PathLike[str] | None = None,
    bad: Paths = (),
    force: bool = False,
) -> Model:
    """Fit a model to the good images in `data`, or to `features` and perhaps their `bank`.

    The `bad` images are taught as defects.
    """
    path = Path(output)
    rejects = discover_anomalies(bad)
    if features is None:
        if data is None or bank is not None:
            raise PatchcoreError("give --data DIR, or --features DIR with or without --bank FILE")
        from patchcore_cli.training.extract import cached_features  # timm is slow to import.

        with running(config or Config(), progress) as run:
            # Mistakes are named before the long work.
            if Surface not in wanted_checks(run.config) and rejects:
                raise PatchcoreError("--bad needs the check surface; drop checks or -c paper")
            sources = resolve_training_sources(data)
            location = Location(str(get_common_directory(sources).resolve()))
            check_output_model = _prepare_output_check(path, location, rejects, force, run)
            with cached_features(sources, run, apart=[s.path for s in rejects]) as extracted:
                return _save(assemble(extracted, run), rejects, path, check_output_model, run)
    if data is not None:
        raise PatchcoreError("give --data or --features, not both")
    features = features if isinstance(features, Features) else Features.load(Path(features))
    bank = bank if bank is None or isinstance(bank, BankFile) else BankFile.load(Path(bank))
    with running(config or (bank or features.manifest).config, progress) as run:
        location = features.manifest.folder
        check_output_model = _prepare_output_check(path, location, rejects, force, run)
        if bank and bank.features != features.manifest.digest:
            raise PatchcoreError(
                f"the bank was chosen from other features than {features.path}; run subsample again"
            )
        if bank:
            run.config.check_agrees(bank.config, FEATURE_KEYS + BANK_KEYS, "the bank")
        return _save(assemble(features, run, bank), rejects, path, check_output_model, run)


def assemble(
    features: Features, run: Run, file: BankFile | None = None, is_labelled: bool = False
) -> Model:
    """Choose the bank, unless it is given; let each check learn; and calibrate. See `make_bank`."""
    file, screened = (file, None) if file else make_bank(features, run, is_labelled)
    everything = screened or StoredImages.of(features, file.bank, run)
    good = everything.only(set(everything.numbers) - {suspect.image for suspect in file.suspects})
    checks = learn_checks(good)
    held_out = HeldOut.measure(everything, checks)
    calibration = Calibration.of(
        checks,
        held_out,
        good.parts,
        file.suspects,
        file.bank,
        run.config,
        features.manifest.vouched,
    )
    if good.has_pixels and run.config.checks != ("distance",):
        calibration = replace(calibration, camera=Camera.learn(good, calibration.members))
    used = {key.split(".")[0] for key in calibration.held_out.scores}
    settings, manifest = run.config.replace(false_alarm_rate=calibration.rate), features.manifest
    return Model(
        settings.recipe(),
        manifest.folder,
        manifest.images,
        replace(features.extractor, requires_color=_is_color_set(good)),
        file.bank,
        {name: check for name, check in checks.items() if name in used},
        calibration,
        _group_names(calibration.members, manifest.images),
    )


def _is_color_set(images: StoredImages) -> bool:
    """Whether the `images` have color. Grayscale ones must form a product, or be verified."""
    if not images.has_pixels:
        return False
    is_color, is_gray = images.map(
        lambda query: np.array([has_color(query.canvas), is_single_channel(query.canvas)]),
        "Checking channels",
    ).T
    if is_color.mean() <= 0.5:
        return False
    features = images.features
    gray_images = np.array(images.numbers)[is_gray].tolist()
    unverified = sorted(set(gray_images) - set(features.manifest.vouched))
    if unverified and len(gray_images) < FEWEST:
        path = features.manifest.images[unverified[0]].location.find(features.path.parent)
        raise PatchcoreError(
            f"{counted(len(unverified), 'image')} such as {near(path)} lack the color channels of "
            "the others; remove them, or pass them to --keep if grayscale frames are valid"
        )
    return not gray_images


def _group_names(members: np.ndarray, images: Sequence[TrainingImage]) -> tuple[str, ...]:
    """Their folders' names if each has a folder of its own, and otherwise numbers."""
    if len(members) == 1:
        return ()
    folders = np.array([PurePath(image.location.path).parent.name for image in images])
    names = tuple(str(statistics.mode(folders[inside])) for inside in members)
    are_sorted = len(set(names)) == len(names) and all(names)
    return names if are_sorted else tuple(map(str, range(1, len(names) + 1)))


def _save(
    model: Model,
    rejects: Sequence[Sample],
    path: Path,
    check_output_model: Callable[[], None],
    run: Run,
) -> Model:
    def write() -> None:
        taught = updated(model, [], rejects, run.config, run.progress) if rejects else model
        with locked(path):
            check_output_model()  # It may have changed since.
            taught.save(path)

    run.group.broadcast(write)
    return model if run.group.rank else Model.load(path)


def _prepare_output_check(
    path: Path, location: Location, anomalies: Sequence[Sample], force: bool, run: Run
) -> Callable[[], None]:
    """Check the `anomalies` and the output `path` before the fit, and return the latter check."""
    images = survey([sample.path for sample in anomalies], None, run) if anomalies else []
    digests = {image.digest for image in images}
    check = partial(_check_replaceable, path, location, digests, run.config, force)
    check()
    return check


def _check_replaceable(
    path: Path, folder: Location, anomaly_digests: set[str], config: Config, force: bool
) -> None:
    """Without `force`, refuse to overwrite a model that holds anything that this fit lacks."""
    # With --force, the suffix vouches for a model too damaged to say what it is.
    check_output(
        path,
        "model",
        lambda p: (
            container.label_of(p).get("kind") == "model" or (force and p.suffix == ".patchcore")
        ),
    )
    if force or not path.exists():
        return
    try:
        old = Model.load(path)
    except PatchcoreError:
        reason = "cannot be read"
    else:
        threshold = old.calibration.threshold
        if made_relative([old.folder], old.folder) != made_relative([folder], folder):
            reason = f"was fitted from another folder ({old.folder.find()})"
        elif old.labels or not all(update.is_empty for update in old.updates):
            reason = "has been updated or labelled since it was fitted"
        elif lost := [each.name for each in old.rejects if each.digest not in anomaly_digests]:
            reason = (
                f"was taught {counted(len(lost), 'defect')} that --bad lacks, such as {lost[0]}"
            )
        elif threshold.source != "good images" and config.threshold is None:
            reason = f"has the chosen threshold {threshold.value:.4g}, and this fit has none"
        else:
            return
    raise PatchcoreError(
        f"{path} {reason}; choose another name with -o, or replace it with --force"
    )
