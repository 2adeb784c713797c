"""Changing a model, without the images or features that it was fitted from."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

from patchcore_cli.config import Config
from patchcore_cli.coreset.process_group import ONE_PROCESS
from patchcore_cli.data.discovery import Sample, discover_anomalies
from patchcore_cli.data.training_set import discover_added_images
from patchcore_cli.errors import PatchcoreError, UpdateLimitError
from patchcore_cli.images.find import Paths
from patchcore_cli.progress import Progress, silent
from patchcore_cli.store.model import Model
from patchcore_cli.store.revisions import revise_model
from patchcore_cli.training import teach
from patchcore_cli.training.grow import with_good_images
from patchcore_cli.training.run import Run, running
from patchcore_cli.training.survey import Photo, survey

log = logging.getLogger(__name__)


def update(
    images: Iterable[str | os.PathLike[str]] = (),
    model: str | os.PathLike[str] = "model.patchcore",
    config: Config | None = None,
    progress: Progress = silent,
    *,
    bad: Paths = (),
    force: bool = False,
) -> Model:
    """Add good `images` and folders to the model file, and teach it the `bad` ones.

    Of `config`, only the run's settings count.
    """
    sources = [images] if isinstance(images, str | os.PathLike) else list(images)
    good = discover_added_images(list(map(Path, sources)), force)
    rejects = discover_anomalies(bad)
    return revise_model(
        Path(model), lambda old: updated(old, good, rejects, config, progress, force)
    )


def updated(
    model: Model,
    good: Sequence[Path],
    bad: Sequence[Sample],
    config: Config | None,
    progress: Progress,
    force: bool = False,
) -> Model:
    """The same model if it knows all the images already."""
    given = (config or Config()).pick(("skip_bad", "every", "device", "threads"))
    with running(model.config.replace(**given), progress, ONE_PROCESS) as run:
        masks = {sample.path: sample.mask for sample in bad}
        goods = _surveyed(good, model, run)
        bads = _surveyed(list(masks), model, run)
        if both := goods.keys() & bads.keys():
            raise PatchcoreError(
                f"{bads[min(both)].path} is given as good and as defective; give it as one"
            )
        known = {image.digest for image in compress(model.images, model.learned)}
        taught = model.anomaly_digests
        new_good = [photo for digest, photo in goods.items() if digest not in known]
        new_bad = [photo for digest, photo in bads.items() if digest not in taught]
        if repeats := len(goods) + len(bads) - len(new_good) - len(new_bad):
            log.info("in the model already: %d of the images", repeats)
        if model.taught and (recanted := goods.keys() & taught):
            if not force:
                for digest in sorted(recanted):
                    log.warning("%s: is stored as a defect", goods[digest].path)
                raise UpdateLimitError(
                    f"{goods[min(recanted)].path} was taught as a defect; "
                    "if it is good, add it with --force",
                    [goods[digest].path for digest in recanted],
                )
            model = replace(model, taught=model.taught.without(recanted))
        if not (new_good or new_bad):
            return model
        model = teach.with_rejects(model, new_bad, masks, run) if new_bad else model
        rejects = teach.embed_rejects(model, run)
        model = teach.recalibrated(model, rejects, run) if new_bad else model
        teach.name_the_indistinct(model, new_bad)
        if new_good:
            before, model = model, with_good_images(model, new_good, rejects, run, force)
            _guard_rejects(before, model, new_good, force)
        return model


def _surveyed(paths: Sequence[Path], model: Model, run: Run) -> dict[str, Photo]:
    photos = survey(paths, model.extractor.roi, run) if paths else []
    return {photo.digest: photo for photo in photos}


def _guard_rejects(before: Model, after: Model, added: Sequence[Photo], force: bool) -> None:
    pairs = zip(before.rejects, after.rejects, strict=True)
    passing = [new.name for old, new in pairs if old.score > 1 >= new.score]
    for name in passing:
        log.warning("the taught defect %s passes with these images learned", name)
    if passing and not force:
        raise UpdateLimitError(
            "these images would hide a known defect; check that they are good, and if so add them "
            "with --force",
            [photo.path for photo in added],
        )
