"""Adding good images to a model."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from patchcore_cli.cache import cache_folder
from patchcore_cli.calibration.calibration import Calibration
from patchcore_cli.calibration.camera import poorness
from patchcore_cli.calibration.held_out import HeldOut
from patchcore_cli.checks.bank import Bank
from patchcore_cli.checks.check import Check, Query, loaded
from patchcore_cli.checks.surface import Surface
from patchcore_cli.coreset import greedy
from patchcore_cli.errors import ImageError, PatchcoreError, UpdateLimitError
from patchcore_cli.features.extractor import Embedding
from patchcore_cli.parallel import ordered_map
from patchcore_cli.store.features import Features, Manifest, Views
from patchcore_cli.store.model import Model
from patchcore_cli.store.records import TrainingImage
from patchcore_cli.text import counted, near
from patchcore_cli.training.embed import plan_shards, write_shards
from patchcore_cli.training.good_images import StoredImages
from patchcore_cli.training.run import Run
from patchcore_cli.training.survey import Photo, parts_of
from patchcore_cli.training.teach import recalibrated

log = logging.getLogger(__name__)

FAR = 1.3  # Times the threshold. A false alarm is nearly always closer to it than this.
COVER = 0.9  # An added patch that scores above this share of the threshold needs a row near it.
CLEARLY = 0.99  # Features are rounded here, and will not be when the image is scored.
GROWTH = 1.5  # Updates may grow the bank to this many times its ceiling.
ROUNDS = 3
BATCH_PATCHES = 2**16


def with_good_images(
    old: Model, photos: Sequence[Photo], rejects: Sequence[Embedding], run: Run, force: bool
) -> Model:
    """`rejects` are the taught images. Adding an image that was set aside vouches for it."""
    for photo in photos:
        try:
            old.extractor.framing.check_size(photo.size)
        except ImageError as error:
            raise PatchcoreError(f"{photo.path}: {error}") from error
    with TemporaryDirectory(dir=cache_folder()) as folder:
        features = _extract(photos, old, Path(folder), run)
        added = StoredImages.of(features, old.bank, run)
        _vet(old, photos, added, force)
        return _grown(old, added, rejects)


def _extract(photos: Sequence[Photo], model: Model, folder: Path, run: Run) -> Features:
    """The manifest lists the model's images too, but only the new ones have shards."""
    first, extractor = len(model.images), model.extractor
    images = model.images + tuple(
        TrainingImage(photo.location, photo.digest, first + part, vouched=True)
        for photo, part in zip(photos, parts_of(photos, run.threads), strict=True)
    )
    numbered = dict(enumerate(photos, first))
    shards = plan_shards(numbered, extractor, None, "")
    views = (1,) * len(images)
    manifest = Manifest(model.settings, model.folder, images, "", views, True, shards, "")
    features = Features(folder, manifest, extractor)
    write_shards(features, numbered, None, run)
    return features


def _vet(model: Model, photos: Sequence[Photo], added: StoredImages, force: bool) -> None:
    """Beside the fitted images alone, so that a series of small steps cannot lead to a defect."""
    calibration = model.calibration

    def scores_by(checks: dict[str, Check], images: StoredImages) -> np.ndarray:
        held_out = HeldOut.measure(images, checks)
        return calibration.scores_of(held_out.scores, held_out.summaries)

    now = fitted = scores_by(model.checks, added)
    later, level = range(calibration.fitted_images, len(model.images)), calibration.threshold.value
    if not force:
        if later or model.taught:
            fitted = scores_by(_untaught(model), added.excluding(later))
        far = np.flatnonzero(fitted > FAR * calibration.fitted_level).tolist()
        for at in far:
            log.warning(
                "%s: scores %.4g beside the fitted images, far above the threshold %.4g",
                *(photos[at].path, fitted[at], calibration.fitted_level),
            )
        for at in (poor := _too_poor(calibration, added)):
            log.warning(
                "%s: is too blurred, dark, bright or blank to show a defect", photos[at].path
            )
        if far or poor:
            paths = [photos[index].path for index in sorted({*far, *poor})]
            raise UpdateLimitError(
                f"the update limit is exceeded by {len(paths)} of {counted(len(photos), 'image')}, "
                "and each looks defective; pass --force to add them as good",
                paths,
            )
    for at in np.flatnonzero(now > level).tolist():
        log.warning("learning %s as good, though it was flagged (%.4g)", photos[at].path, now[at])


def _too_poor(calibration: Calibration, added: StoredImages) -> list[int]:
    if (camera := calibration.camera) is None:
        return []
    groups = calibration.groups

    def measure(query: Query) -> Tensor:
        (group,) = groups.of_each(query.backend.numpy(query.summary())[None])
        return poorness(camera.shortfalls(query, group), query)

    return np.flatnonzero(added.map(measure, "Measuring the camera")).tolist()


def _untaught(model: Model) -> dict[str, Check]:
    return {k: c.untaught() if isinstance(c, Surface) else c for k, c in model.checks.items()}


def _grown(old: Model, added: StoredImages, rejects: Sequence[Embedding]) -> Model:
    """With the bank and the checks grown until the new images pass."""
    features, run = added.features, added.run
    images, bank = features.manifest.images, old.bank
    unread, calibration = features.read(features.manifest.shards), old.calibration
    # The threshold is a distance only where that is the one check.
    level = calibration.threshold.value if calibration.scales[0].is_distance else np.inf
    while batch := list(islice(unread, max(1, BATCH_PATCHES // len(old.extractor.cells)))):
        bank = _resume(bank, batch, old, COVER * level, run)
    vouched = {image.digest for image in images[len(old.images) :]}
    suspects = tuple(s for s in calibration.suspects if images[s.image].digest not in vouched)
    for turn in range(ROUNDS):
        added = added.with_bank(bank)
        checks = {name: check.updated(added) for name, check in _untaught(old).items()}
        if turn == 0:
            held_out, camera = HeldOut.measure(added, checks), calibration.camera
            camera = camera and camera.updated(
                added, calibration.groups.of_each(held_out.summaries)
            )
            extended = calibration.extended(held_out, added.parts)
            calibration = replace(extended, suspects=suspects, camera=camera)
        grown = replace(old, images=images, bank=bank, checks=checks, calibration=calibration)
        grown = recalibrated(grown, rejects, run)
        if not (flagged := list(_still_flagged(grown, added))):
            break
        rows, sources = zip(*flagged, strict=True)
        bank = _with_rows(bank, torch.cat(rows), np.vstack(sources), old, run, keep_them=True)
    for _, places in flagged:
        log.warning("%s may still be flagged; add more like it", near(grown.path_of(places[0, 0])))
    return grown


def _still_flagged(model: Model, added: StoredImages) -> Iterator[tuple[Tensor, np.ndarray]]:
    """For each added image that does not clearly pass, its oddest patches and their sources."""
    run_checks, level = loaded(model.checks, added.index), model.calibration.threshold.value

    def oddest(image: int) -> tuple[Tensor, np.ndarray] | None:
        with added.run.backend.threads(1):
            query = Query(added.index, added.projected.view(image))
            judged = model.calibration.judge(query, run_checks(query), level)
            if judged.score <= CLEARLY * level:
                return None
            odd = np.flatnonzero(query.backend.numpy(judged.map(COVER * level)) >= COVER * level)
            return query.patches[odd], _sources(image + 0 * odd, model.extractor.cells[odd])

    return filter(None, ordered_map(oddest, added.numbers, added.run.threads))


def _resume(bank: Bank, batch: Sequence[Views], model: Model, cover: float, run: Run) -> Bank:
    """Carry the greedy choice on over the patches of some consecutive images."""
    backend, cells = run.backend, model.extractor.cells
    points = backend.load(bank.projection).apply(np.vstack([v.flat for v in batch]), backend)
    given, until = backend.array(bank.rows), min(bank.radius, cover)
    chosen = greedy.select(points, len(points), given=given, until=until)
    image, cell = np.divmod(chosen.rows, len(cells))
    bank = replace(bank, patches=bank.patches + len(points), radius=max(bank.radius, chosen.radius))
    return _with_rows(
        bank, points[chosen.rows], _sources(batch[0].image + image, cells[cell]), model, run
    )


def _with_rows(
    bank: Bank, more: Tensor, origins: np.ndarray, model: Model, run: Run, keep_them: bool = False
) -> Bank:
    """Past its ceiling, the bank is thinned."""
    rows = torch.cat([run.backend.array(bank.rows), more])
    sources = np.vstack([bank.sources, origins])
    fitted = len(model.bank.rows) - sum(update.rows_added for update in model.updates)
    ceiling, radius = int(GROWTH * max(fitted, run.config.size or run.config.max_size)), bank.radius
    if len(rows) > ceiling:
        sure = np.arange(len(bank.rows), len(rows))[: ceiling // 2 * keep_them]
        given = rows[sure] if len(sure) else None
        kept = greedy.select(
            rows, ceiling - len(sure), run.config.seed, given, progress=run.progress
        )
        order = np.append(sure, kept.rows)
        rows, sources, radius = rows[order], sources[order], max(radius, kept.radius)
    return replace(bank, rows=rows.half().cpu().numpy(), sources=sources, radius=radius)


def _sources(images: np.ndarray, cells: np.ndarray) -> np.ndarray:
    return np.stack([images, 0 * images, cells], 1).astype(np.int32)
