"""Step two: from features, or a plain matrix, to a memory bank."""

import io
import logging
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from patchcore_cli.calibration.groups import FEWEST
from patchcore_cli.calibration.marks import Marks
from patchcore_cli.calibration.suspects import screen
from patchcore_cli.config import FEATURE_KEYS, Config
from patchcore_cli.coreset import samplers
from patchcore_cli.coreset.matrix import Matrix
from patchcore_cli.coreset.points import centred, check_points, sketch_matrix
from patchcore_cli.errors import PatchcoreError, first_line
from patchcore_cli.files import check_output, open_regular, signature, write_atomically
from patchcore_cli.progress import Progress, silent
from patchcore_cli.store import container
from patchcore_cli.store.bank import BankFile
from patchcore_cli.store.features import Features
from patchcore_cli.store.locations import Location
from patchcore_cli.text import near
from patchcore_cli.training.choose import choose_bank, learn_projection
from patchcore_cli.training.good_images import StoredImages
from patchcore_cli.training.run import Run, running
from patchcore_cli.training.subdirectories import find_anomalous_subdirectory

log = logging.getLogger(__name__)

MOST_SUSPECTS = 1 / 3
MARK = signature("rows").encode()  # After the array, where numpy does not look.


def subsample(
    features: Features | str | os.PathLike[str] = "features",
    output: str | os.PathLike[str] = "bank.safetensors",
    config: Config | None = None,
    progress: Progress = silent,
) -> BankFile:
    """Choose a bank from `features` and write it. `config` defaults to their own."""
    check_output(Path(output), "bank", lambda path: container.label_of(path).get("kind") == "bank")
    features = features if isinstance(features, Features) else Features.load(Path(features))
    with running(config or features.manifest.config, progress) as run:
        file = make_bank(features, run)[0]
        run.group.broadcast(lambda: container.save(Path(output), "bank", file))
    return file


def make_bank(
    features: Features, run: Run, is_labelled: bool = False
) -> tuple[BankFile, StoredImages]:
    """The bank, and the images in its space.

    `is_labelled` says that every image is labelled as normal, whatever its directory.
    """
    config, manifest = run.config, features.manifest
    config.check_agrees(manifest.config, FEATURE_KEYS, f"the features in {features.path}")
    features.extractor.check_roi(config.roi)
    total = int(features.patches.sum())
    samplers.check_feasible(config, total, samplers.bank_size(config, total), run.group)
    projection = run.group.broadcast(lambda: learn_projection(features, config))
    bank = choose_bank(features, projection, run)
    good = StoredImages.of(features, bank, run)
    is_screened = config.screen and len({image.part for image in manifest.images}) >= FEWEST
    found = screen(good, manifest.vouched) if is_screened else None
    aside = [suspect.image for suspect in found.suspects] if found else []
    if not is_labelled:
        _check_subdirectories(good, aside)
    if found is None:
        return BankFile(config.recipe(), manifest.digest, (), bank), good

    def path_of(image: int) -> str:
        return near(manifest.images[image].location.find(features.path.parent))

    marks = Marks.find(good, found)
    shares = len(aside) / len(good.parts), len(set(good.parts[aside])) / len(set(good.parts))
    if min(shares) > MOST_SUSPECTS:
        raise PatchcoreError(
            f"{len(aside)} of {len(good.parts)} images differ plainly from the rest, such as "
            f"{', '.join(map(path_of, aside[:3]))}. That is too many to set aside on trust; see "
            "them with patchcore audit, then remove them or vouch for them with --keep"
        )
    for image in aside:
        log.warning("set aside %s: it looks defective", path_of(image))
    if aside:
        bank = choose_bank(features, projection, run, set(aside))
    if marks.images:
        bank = marks.removed_from(bank)
        log.warning(
            "did not learn a mark that few images have, as it may be a defect; if it is harmless, "
            "vouch for them with --keep: %s",
            ", ".join(map(path_of, marks.images)),
        )
    return BankFile(config.recipe(), manifest.digest, found.suspects, bank), good.with_bank(bank)


def _check_subdirectories(images: StoredImages, outliers: Sequence[int]) -> None:
    features = images.features
    locations = [image.location for image in features.manifest.images]
    paths = [location.path for location in locations]
    if pair := find_anomalous_subdirectory(images, paths, features.manifest.vouched, outliers):
        suspect, reference = (
            near(
                Location(str(each.path), locations[each.images[0]].root).find(features.path.parent)
            )
            for each in pair
        )
        raise PatchcoreError(
            f"the {len(pair[0].images):,} images in {suspect} differ from those in {reference} as "
            "defective parts do. If they are defective, leave them out of --data or give them to "
            f"--bad; if they are good, pass --keep {shlex.quote(suspect)}"
        )


def subsample_matrix(
    path: Path, output: Path, config: Config, progress: Progress = silent
) -> samplers.Sample:
    """Choose rows of the matrix in a .npy file, and write their numbers in the order chosen."""
    check_output(
        output,
        "list of row numbers",
        lambda old: old.stat().st_size < 2**24 and old.read_bytes().endswith(MARK),
    )
    with running(config, progress) as run:
        points = load_matrix(path, run)
        size = samplers.bank_size(config, run.group.all_reduce(len(points), sum))
        chosen = samplers.sample(points, size, config, run.group, run.progress)
        buffer = io.BytesIO()
        np.save(buffer, chosen.rows)
        run.group.broadcast(lambda: write_atomically(output, buffer.getvalue() + MARK))
    return chosen


def load_matrix(path: Path, run: Run) -> Matrix:
    """This rank's rows, ready to choose from."""
    try:
        open_regular(path).close()
        matrix = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise PatchcoreError(f"cannot read {path} as a .npy matrix: {first_line(error)}") from error
    if matrix.dtype.kind not in "biuf":
        raise PatchcoreError(f"{path} holds {matrix.dtype} values; give a matrix of real numbers")
    check_points(matrix, run.config.size or 1)
    return centred(
        matrix, run.backend.device, sketch_matrix(matrix.shape[1], run.config.seed), run.group
    )
