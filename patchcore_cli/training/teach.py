"""Teaching a model defects, and setting its threshold again after any change."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np

from patchcore_cli.calibration.held_out import SURFACE
from patchcore_cli.calibration.weights import favouring
from patchcore_cli.checks.check import Query, loaded
from patchcore_cli.checks.ridge import EXAMPLES, KernelRidge, boosted
from patchcore_cli.checks.search import Index
from patchcore_cli.checks.surface import Surface
from patchcore_cli.errors import ImageError, PatchcoreError
from patchcore_cli.features.extractor import Embedding, Extractor, stretch
from patchcore_cli.features.runtime import embedder
from patchcore_cli.images.decode import read_mask
from patchcore_cli.parallel import ThreadBudget, ordered_map
from patchcore_cli.progress import track
from patchcore_cli.store.model import Model
from patchcore_cli.store.taught import Reject, Taught
from patchcore_cli.text import near
from patchcore_cli.training.run import Run
from patchcore_cli.training.survey import Photo

log = logging.getLogger(__name__)

MOST_REJECTS, MOST_BYTES = 1000, 2**30
NEW = -1.0  # For a reject's `score_before`, until that is measured.


@dataclass(frozen=True, eq=False)
class _Measured:
    """The taught images as the checks see them, whatever was taught."""

    scores: dict[str, np.ndarray]
    summaries: np.ndarray
    values: np.ndarray
    """(rejects, n): of the oddest patches, in falling order."""
    residuals: np.ndarray
    examples: np.ndarray
    """(rejects, EXAMPLES, d): the residuals of the oddest patches within the mask."""


def can_teach(model: Model) -> bool:
    return Surface.name in model.checks


def with_rejects(
    model: Model, photos: Sequence[Photo], masks: Mapping[Path, Path | None], run: Run
) -> Model:
    """The model holds them, and has forgotten any that it took for good. `recalibrated` follows."""
    if not can_teach(model):
        raise PatchcoreError(
            "this model lacks the check surface, which teaching needs; fit it again with this "
            "version, from three or more parts and without -c paper: patchcore fit --data GOOD "
            "--bad REJECTS --force"
        )
    extractor, count = model.extractor, len(photos) + len(model.rejects)
    if count > (
        most := min(MOST_REJECTS, MOST_BYTES // (3 * int(np.prod(extractor.framing.canvas))))
    ):
        raise PatchcoreError(f"this model holds at most {most:,} defects; teach a few of each kind")

    def prepared(photo: Photo) -> tuple[np.ndarray, np.ndarray]:
        try:
            extractor.framing.check_size(photo.size)
            cells = _masked_cells(photo, masks.get(photo.path), extractor)
            return extractor.prepare(photo.read()), cells
        except ImageError as error:
            raise PatchcoreError(f"{photo.path}: {error}") from error

    names = ("/".join(Path(photo.location.path).parts[-2:]) for photo in photos)
    rejects = tuple(Reject(n, photo.digest, NEW) for n, photo in zip(names, photos, strict=True))
    arrays = zip(*ordered_map(prepared, photos, run.threads), strict=True)
    taught = Taught(rejects, *map(np.array, arrays))
    taught = model.taught.followed_by(taught) if model.taught else taught
    return _unlearned(replace(model, taught=taught), {photo.digest for photo in photos})


def embed_rejects(model: Model, run: Run) -> list[Embedding]:
    if model.taught is None:
        return []
    extractor, canvases = model.extractor, model.taught.canvases
    embed = embedder(extractor, run.backend.device, ThreadBudget(run.threads, len(canvases)))
    embedded = ordered_map(lambda canvas: extractor.embedding(canvas, embed), canvases, run.threads)
    return list(track(embedded, len(canvases), "Looking at the defects", run.progress))


def recalibrated(model: Model, rejects: Sequence[Embedding], run: Run) -> Model:
    """Scores the stored good patches against the present bank, and learns the `rejects` anew."""
    calibration, surface = model.calibration, model.checks.get(Surface.name)
    if not isinstance(surface, Surface):
        return replace(model, calibration=calibration.rescored({}))
    index, held_out = Index(model.bank, model.extractor, run.backend), calibration.held_out
    values, left = held_out.measure_oddest(surface, index, calibration.parts)
    scores, checks = held_out.scores[SURFACE].copy(), model.checks | {"surface": surface.untaught()}

    def top(values: np.ndarray) -> np.ndarray:
        return np.sort(values)[:, -surface.top_patches :].mean(1)

    if model.taught is None:
        scores[held_out.sample] = top(values)
        calibration = calibration.rescored({SURFACE: scores})
        return replace(model, checks=checks, calibration=calibration)

    bad = _measure(replace(model, checks=checks), rejects, index, run)
    owners, bad_owners = calibration.parts[held_out.sample], -1 - np.arange(len(rejects))
    ridge = KernelRidge(left[:, :EXAMPLES], bad.examples, owners, bad_owners)
    scores[:] = np.nan  # What teaching does to the images outside the sample is not known.
    scores[held_out.sample] = top(boosted(values, ridge.held_out(left, owners)))
    seen = np.array(list(map(ridge.likeness, bad.residuals)))
    unseen, now = (
        bad.scores | {SURFACE: top(boosted(bad.values, alike))}
        for alike in (ridge.held_out(bad.residuals, bad_owners), seen)
    )
    changed = favouring(calibration, {SURFACE: scores}, unseen, bad.summaries)
    before, left_out, after = (
        (each.scores_of(found, bad.summaries) / max(each.threshold.value, 1e-9)).tolist()
        for each, found in ((calibration, bad.scores), (changed, unseen), (changed, now))
    )
    records = tuple(
        msgspec.structs.replace(
            reject,
            score_before=before[at] if reject.score_before == NEW else reject.score_before,
            score_left_out=left_out[at],
            score=after[at],
        )
        for at, reject in enumerate(model.rejects)
    )
    learned = replace(surface, directions=ridge.directions.astype("f2"), weights=ridge.weights)
    return replace(
        model,
        checks=checks | {"surface": learned},
        calibration=changed,
        taught=replace(model.taught, rejects=records),
    )


def name_the_indistinct(model: Model, photos: Sequence[Photo]) -> None:
    """Of the `photos` that were just taught."""
    calibration, rejects = model.calibration, {each.digest: each for each in model.rejects}
    usual = np.nanquantile(calibration.counted, 0.75) / max(calibration.threshold.value, 1e-9)
    for photo in photos:
        reject, path = rejects[photo.digest], near(photo.location.path)
        if reject.score <= 1:
            log.warning(
                "cannot tell %s from the good parts, so it still passes; light the defect so that "
                "it shows, or fit with --min-defect if it is small",
                path,
            )
        elif reject.score_left_out <= usual:
            log.warning(
                "cannot tell %s from the good parts by the other defects, so only photos very like "
                "it are flagged; check that it is defective, and teach more of its kind",
                path,
            )


def _measure(model: Model, rejects: Sequence[Embedding], index: Index, run: Run) -> _Measured:
    assert model.taught is not None
    backend, masks = run.backend, model.taught.masks
    surface, run_checks = backend.load(model.checks["surface"]), loaded(model.checks, index)
    assert isinstance(surface, Surface)

    def work(at: int) -> tuple[Any, ...]:
        with backend.threads(1):
            query = Query(index, rejects[at])
            findings = run_checks(query)
            values = backend.numpy(findings[SURFACE].map(0))
            oddest = np.argsort(-values, kind="stable")[: surface.candidates]
            inside = np.argsort(-values * masks[at], kind="stable")[: masks[at].sum()]
            chosen = backend.array(np.append(oddest, np.resize(inside, EXAMPLES)))
            left = surface.measure(query.patches[chosen], index, query.part, query.excluded)[1]
            scores = {key: float(finding.score) for key, finding in findings.items()}
            residuals = np.split(backend.numpy(left), [len(oddest)])
            return scores, backend.numpy(query.summary()), values[oddest], *residuals

    scores, *arrays = zip(*ordered_map(work, range(len(rejects)), run.threads), strict=True)
    columns = {key: np.array([each[key] for each in scores]) for key in scores[0]}
    return _Measured(columns, *map(np.array, arrays))


def _masked_cells(photo: Photo, mask_path: Path | None, extractor: Extractor) -> np.ndarray:
    """(cells,) bool: those that the photo's mask touches, or all."""
    framing, everywhere = extractor.framing, np.ones(len(extractor.cells), bool)
    if mask_path is None:
        return everywhere
    x0, y0, x1, y1 = map(round, framing.view(photo.size))
    mask = stretch(read_mask(mask_path), photo.size)[y0:y1, x0:x1].astype(np.float32)
    cells = (
        extractor.from_grid(cv2.resize(mask, framing.grid[::-1], None, 0, 0, cv2.INTER_AREA)) > 0
    )
    if not cells.any():
        log.warning(
            "%s marks nothing that is inspected, and is not used; paint the defect white", mask_path
        )
    return cells if cells.any() else everywhere


def _unlearned(model: Model, digests: set[str]) -> Model:
    """Without the training images that show the same parts as those files."""
    parts = {image.part for image in model.images if image.digest in digests}
    images = [number for number, image in enumerate(model.images) if image.part in parts]
    if not images:
        return model
    if len({image.part for image in model.images} - parts) < 3:
        raise PatchcoreError("the model was fitted on these images, and has too few others")
    kept = ~np.isin(model.bank.sources[:, 0], images)
    bank = replace(model.bank, rows=model.bank.rows[kept], sources=model.bank.sources[kept])
    checks = {name: check.without(images) for name, check in model.checks.items()}
    surface = checks["surface"]
    assert isinstance(surface, Surface)
    checks["surface"] = replace(surface, leeway=surface.leeway[kept])
    for image in set(images) - {suspect.image for suspect in model.calibration.suspects}:
        log.info("set aside %s, which had been learned as good", near(model.path_of(image)))
    return replace(model, bank=bank, checks=checks, calibration=model.calibration.without(images))
