"""How well a model does on labelled images."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from patchcore_cli.analysis import metrics
from patchcore_cli.analysis.overlap import TrainingSet
from patchcore_cli.calibration.calibration import Threshold
from patchcore_cli.calibration.threshold import from_labelled_scores
from patchcore_cli.data.discovery import Sample
from patchcore_cli.detector import Detector, Inspection
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.features.extractor import stretch
from patchcore_cli.images.decode import file_digest, read_bytes, read_mask
from patchcore_cli.images.video import with_addresses
from patchcore_cli.progress import Progress, silent, track
from patchcore_cli.store.model import Model
from patchcore_cli.store.revisions import revise_model
from patchcore_cli.text import counted

log = logging.getLogger(__name__)

WORST = 5
RATES = (0, 0.01, 0.02, 0.05, 0.1)


@dataclass(frozen=True)
class Scored:
    """The scores of a test set, from which figures follow for any threshold."""

    samples: Sequence[Sample]
    scores: np.ndarray
    pixel_auroc: float | None = None
    aupro: float | None = None
    errors: int = 0
    """Images that could not be judged, and are not among the samples."""
    trained_on: int = 0
    """Images that the model was fitted on or taught, or copies of them. Nor are these."""

    def split(self) -> tuple[np.ndarray, np.ndarray]:
        """The good images' scores, and the defective ones'."""
        is_good = np.array([sample.label.is_normal for sample in self.samples], bool)
        return self.scores[is_good], self.scores[~is_good]

    def both_kinds(self, purpose: str) -> tuple[np.ndarray, np.ndarray]:
        good, bad = self.split()
        if self.trained_on and not len(good):
            raise PatchcoreError(
                f"the model was fitted on all these good images; {purpose} needs new ones"
            )
        if not (len(good) and len(bad)):
            raise PatchcoreError(f"{purpose} needs both good and defective images; give both")
        return good, bad


@dataclass(frozen=True)
class Mistake:
    path: str
    score: float


@dataclass(frozen=True)
class Tradeoff:
    threshold: float
    missed: int
    false_alarms: int


@dataclass(frozen=True)
class Evaluation:
    """A figure is None if the images that it needs are lacking."""

    image_auroc: float | None
    average_precision: float | None
    pixel_auroc: float | None
    aupro: float | None
    threshold: float
    in_sample: bool
    """Whether some of these images chose the threshold, which flatters the figures at it."""
    good: int
    defective: int
    errors: int
    trained_on: int
    false_alarms: int
    caught: int
    false_alarm_rate: float | None
    recall: float | None
    recall_by_type: dict[str, float]
    worst_false_alarms: list[Mistake]
    worst_misses: list[Mistake]
    thresholds: list[Tradeoff]


def score_samples(
    detector: Detector, samples: Sequence[Sample], progress: Progress = silent
) -> Scored:
    samples = [
        replace(sample, path=path)
        for sample in samples
        for path in with_addresses([sample.path], detector.every)
    ]
    bad = [sample for sample in samples if not sample.label.is_normal]
    masks = {str(sample.path): sample.mask for sample in bad if sample.mask}
    if 0 < len(masks) < len(bad):
        log.warning(
            "no pixel figures: %d defective images have no mask",
            len(bad) - len(masks),
        )
        masks = {}
    scale = detector.model.calibration.threshold.value or 1.0

    training = TrainingSet(detector.model)
    good = {str(sample.path) for sample in samples if sample.label.is_normal}

    def count_pixels(inspection: Inspection) -> np.ndarray | int | None:
        """None for an image that is left out."""
        if training.holds(inspection, inspection.result.path in good):
            return None
        if not masks:
            return 0
        mask = masks.get(str(inspection.result.path))
        truth = stretch(read_mask(mask) if mask else np.zeros((1, 1), bool), inspection.map.size)
        return metrics.pixel_counts(inspection.map.heatmap(), truth, scale)

    counts, judged, scores, errors = np.zeros((3, metrics.BINS)), [], [], 0
    results = detector.inspect_many([sample.path for sample in samples], count_pixels)
    tracked = track(results, len(samples), "Scoring test images", progress)
    for sample, (result, pixels) in zip(samples, tracked, strict=True):
        if result.score is None:
            log.error("%s: %s", result.path, result.error)
            errors += 1
        elif pixels is not None:
            judged.append(sample)
            scores.append(result.score)
            counts += pixels
    if trained_on := len(samples) - len(judged) - errors:
        log.warning("left out %s that the model has learned", counted(trained_on, "image"))
    if not judged:
        raise PatchcoreError("no test image is left to measure on; give usable, new ones")
    auroc, aupro = metrics.pixel_metrics(counts) if counts[:2].any(axis=1).all() else (None, None)
    return Scored(judged, np.array(scores), auroc, aupro, errors, trained_on)


def summarise(scored: Scored, threshold: Threshold) -> Evaluation:
    (good, bad), level = scored.split(), threshold.value
    counts = metrics.Counts.of(good, bad) if len(good) and len(bad) else None
    is_normal = np.array([sample.label.is_normal for sample in scored.samples], bool)
    defect_types = np.array([s.label.defect_type or s.label.text for s in scored.samples])
    flagged, order = scored.scores > level, np.argsort(scored.scores, kind="stable")

    def worst(wrong: np.ndarray, order: np.ndarray) -> list[Mistake]:
        return [
            Mistake(str(scored.samples[i].path), float(scored.scores[i]))
            for i in order[wrong[order]][:WORST]
        ]

    return Evaluation(
        image_auroc=counts.area() if counts else None,
        average_precision=counts.average_precision() if counts else None,
        pixel_auroc=scored.pixel_auroc,
        aupro=scored.aupro,
        threshold=level,
        in_sample=bool(threshold.chosen_on and set(threshold.chosen_on) & set(_digests(scored))),
        good=len(good),
        defective=len(bad),
        errors=scored.errors,
        trained_on=scored.trained_on,
        false_alarms=int((good > level).sum()),
        caught=int((bad > level).sum()),
        false_alarm_rate=float((good > level).mean()) if len(good) else None,
        recall=float((bad > level).mean()) if len(bad) else None,
        recall_by_type={
            str(name): float(flagged[defect_types == name].mean())
            for name in np.unique(defect_types[~is_normal])
        },
        worst_false_alarms=worst(flagged & is_normal, order[::-1]),
        worst_misses=worst(~flagged & ~is_normal, order),
        thresholds=_tradeoffs(good, bad, level),
    )


def _tradeoffs(good: np.ndarray, bad: np.ndarray, level: float) -> list[Tradeoff]:
    """At the present threshold, at some false alarm rates, and where no defect is missed."""
    at_rates = (np.quantile(good, 1 - rate, method="higher") for rate in RATES if len(good))
    # Rounded so that each can be typed as it is printed, and has the same effect.
    levels = [np.ceil(1000 * each) / 1000 for each in at_rates]
    levels += [np.floor(1000 * bad.min() - 1e-6).clip(0) / 1000] if len(bad) else []
    rows = {}
    for each in map(float, (*levels, level)):
        errors = int((bad <= each).sum()), int((good > each).sum())
        rows[errors] = Tradeoff(each, *errors)
    return sorted(rows.values(), key=lambda row: row.threshold)


def store_threshold(path: Path, scored_with: Model, scored: Scored) -> Threshold:
    """Choose the threshold from the labelled scores, and keep it in the model at `path`."""
    threshold = Threshold(
        from_labelled_scores(*scored.both_kinds("--set-threshold")),
        "labelled defects",
        _digests(scored),
    )

    def set_threshold(model: Model) -> Model:
        scored_with.check_current(path)
        return model.with_threshold(threshold)

    revise_model(path, set_threshold)
    return threshold


def _digests(scored: Scored) -> tuple[str, ...]:
    return tuple(file_digest(read_bytes(sample.path)) for sample in scored.samples)
