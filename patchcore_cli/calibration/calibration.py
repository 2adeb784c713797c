"""From the checks' findings to a score, and the threshold on it."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import msgspec
import numpy as np

from patchcore_cli.calibration import threshold as statistics
from patchcore_cli.calibration.camera import Camera, poorness
from patchcore_cli.calibration.groups import Groups
from patchcore_cli.calibration.held_out import HeldOut
from patchcore_cli.calibration.scales import UNIT, Scales
from patchcore_cli.calibration.suspects import Suspect, limit_for
from patchcore_cli.checks.backend import TINY, Array
from patchcore_cli.checks.bank import Bank
from patchcore_cli.checks.check import Check, Finding, Query
from patchcore_cli.config import Config

log = logging.getLogger(__name__)

DEFAULT_RATE = 0.02
BLIND = 2.0  # A threshold above this was probably chosen for a model on another scale.
SAMPLE = 384  # Images whose oddest patches are stored.


class Threshold(msgspec.Struct, frozen=True):
    value: float
    source: Literal["good images", "user", "labelled defects"]
    chosen_on: tuple[str, ...] = ()
    """Digests of the labelled images that chose it, on which figures are in-sample."""


@dataclass(frozen=True, eq=False)
class Judgement:
    score: Array
    map: Callable[[float], Array]
    """See `Finding`. Its peak is at least the score."""
    group: Array
    findings: Mapping[str, Finding]
    shortfalls: Array = None
    """See `Camera.shortfalls`."""
    is_too_poor: Array = False


@dataclass(frozen=True, eq=False)
class Calibration:
    held_out: HeldOut
    parts: np.ndarray
    """(images,) int32: the number of the first image that shows the same part."""
    suspects: tuple[Suspect, ...]
    groups: Groups
    scales: tuple[Scales, ...]
    """For each group."""
    counted: np.ndarray
    """(images,) float32: the scores that the threshold rests on, or NaN."""
    rate: float
    threshold: Threshold
    fitted_images: int
    fitted_level: float
    """The threshold before any update or teaching."""
    camera: Camera | None = None

    @classmethod
    def of(
        cls,
        checks: Mapping[str, Check],
        held_out: HeldOut,
        parts: np.ndarray,
        suspects: tuple[Suspect, ...],
        bank: Bank,
        config: Config,
        vouched: Collection[int] = (),
    ) -> "Calibration":
        """A model keeps all but `config`, so a saved one can be calibrated again."""
        kept = ~np.isin(range(len(parts)), [suspect.image for suspect in suspects])
        groups = Groups.one(held_out.summaries)
        if list(checks) != ["distance"]:
            groups = Groups.find(held_out.summaries, statistics.one_each(parts, kept), bank)
        members = groups.of_each(held_out.summaries) == np.arange(groups.count)[:, None]
        scales = [Scales.of(checks, held_out.scores, parts, kept & each) for each in members]
        counted = np.full(len(parts), np.nan, np.float32)
        for own, inside in zip(scales, members, strict=True):
            # A lone image that the user vouched for has nothing like it, but new ones have it.
            is_odd = own.standing(held_out.scores) > limit_for(len(set(parts[inside])))
            inside = inside & kept & ~(is_odd & np.isin(parts, parts[list(vouched)]))
            counted[inside] = own.score(held_out.scores)[inside]
        used = {
            key: v for key, v in held_out.scores.items() if any(key in s.findings for s in scales)
        }
        rate = config.false_alarm_rate or DEFAULT_RATE
        held_out, given = replace(held_out, scores=used), Threshold(config.threshold or 0.0, "user")
        made = cls(
            held_out, parts, suspects, groups, tuple(scales), counted, rate, given, len(parts), 0.0
        )
        made = made._levelled()._sampled(SAMPLE)
        threshold = made.compute_threshold(rate) if config.threshold is None else given
        return replace(made, threshold=threshold, fitted_level=threshold.value)

    @property
    def distinct(self) -> int:
        return len(statistics.distinct_scores(self.counted, self.parts))

    @property
    def lowest_rate(self) -> float:
        return statistics.supported_rate(self.distinct)

    @property
    def reasons(self) -> list[str]:
        return sorted({key.split(".")[1] for key in self.held_out.scores})

    @property
    def members(self) -> np.ndarray:
        """(groups, images) bool."""
        return self.groups.of_each(self.held_out.summaries) == np.arange(len(self.scales))[:, None]

    def judge(self, query: Query, findings: Mapping[str, Finding], threshold: float) -> Judgement:
        """A frame that is too poor to show a defect scores above `threshold` all over."""
        judged, xp = self._joined(query, findings), query.backend.xp
        if self.camera is None:
            return judged
        shortfalls = self.camera.shortfalls(query, judged.group)
        floor = max(threshold, TINY) * poorness(shortfalls, query, judged.score > threshold)
        return Judgement(
            xp.maximum(judged.score, floor),
            lambda level: xp.maximum(judged.map(level), floor),
            judged.group,
            findings,
            shortfalls,
            floor > 0,
        )

    def _joined(self, query: Query, findings: Mapping[str, Finding]) -> Judgement:
        xp, first = query.backend.xp, self.scales[0]
        if first.is_distance:
            (only,) = findings.values()
            return Judgement(only.score, only.map, 0, findings)
        # The score goes in front of the map, as both are joined alike.
        values = {k: xp.concatenate([f.score[None], f.map(0)]) for k, f in findings.items()}
        joined, group = first.score(values, xp), 0
        if len(self.scales) > 1:
            found = query.backend.load(self.groups).of(query.summary(), xp)
            joined, group = xp.stack([s.score(values, xp) for s in self.scales])[found][0], found
        score, cells = joined[0], joined[1:]
        cells = cells * xp.clip(score / (cells.max() + TINY), 1, None)
        return Judgement(score, lambda _: cells, group, findings)

    def scores_of(self, scores: Mapping[str, np.ndarray], summaries: np.ndarray) -> np.ndarray:
        """Of many images, from their findings' `scores`."""
        each = np.stack([scales.score(scores) for scales in self.scales])
        return each[self.groups.of_each(summaries), np.arange(len(summaries))]

    def compute_threshold(self, rate: float) -> Threshold:
        """The threshold for a false alarm `rate`, after any updates. Non-increasing in `rate`.

        Images that an update added are often false alarms, selected for their high scores. They
        may restore what the threshold has lost since the fit, but cannot raise it further, or each
        update would reduce the sensitivity to other defects.
        """

        def estimate_value(rate: float, image_count: int | None) -> float:
            levels, sizes = self._levels(rate, image_count)
            return float(np.average(levels, weights=sizes))

        headroom = max(0.0, self.fitted_level - estimate_value(self.rate, self.fitted_images))
        ceiling = estimate_value(rate, self.fitted_images) + headroom
        return Threshold(min(ceiling, estimate_value(rate, None)), "good images")

    def threshold_for(self, config: Config) -> Threshold:
        """A threshold that was chosen, now or earlier, beats a false alarm rate."""
        rate, given = config.false_alarm_rate, config.threshold
        threshold = self.threshold if given is None else Threshold(given, "user")
        if (
            threshold.source == "user"
            and not self.scales[0].is_distance
            and threshold.value > BLIND
        ):
            log.warning(
                "the threshold %.4g passes all but gross defects, as a usual good part scores 1 "
                "here; drop it, or choose one with evaluate --set-threshold",
                threshold.value,
            )
        if rate is not None and threshold.source != "good images":
            log.warning(
                "the false alarm rate is not used: the threshold %.4g comes from the %s; "
                "fit again with --force and without it to use the rate",
                *(threshold.value, threshold.source),
            )
        elif rate is not None and rate != self.rate:
            # The stored threshold is a bound, because an earlier release may have estimated it.
            bound = min if rate > self.rate else max
            value = bound(threshold.value, self.compute_threshold(rate).value)
            return Threshold(value, "good images")
        return threshold

    def extended(self, added: HeldOut, parts: np.ndarray) -> "Calibration":
        """With more good images, and the same threshold. `parts` covers the old ones too."""
        counted = np.append(self.counted, self.scores_of(added.scores, added.summaries))
        grown = replace(self, held_out=self.held_out.followed_by(added), parts=parts)
        return replace(grown, counted=counted)._sampled(3 * SAMPLE // 2)

    def rescored(self, scores: Mapping[str, np.ndarray]) -> "Calibration":
        """With new held-out `scores` for some findings, and the threshold that follows."""
        held_out = replace(self.held_out, scores=self.held_out.scores | dict(scores))
        counted = self.scores_of(held_out.scores, held_out.summaries) + 0 * self.counted
        made = replace(self, held_out=held_out, counted=counted)
        if self.threshold.source != "good images":
            return made
        made = made._levelled()
        return replace(made, threshold=made.compute_threshold(self.rate))

    def without(self, images: Collection[int]) -> "Calibration":
        """Those training images have turned out to be defective."""
        aside = {suspect.image for suspect in self.suspects}
        suspects = (*self.suspects, *(Suspect(i, 1.0) for i in images if i not in aside))
        counted = np.where(np.isin(range(len(self.parts)), list(images)), np.nan, self.counted)
        held_out = self.held_out.sampling(set(self.held_out.sample.tolist()) - set(images))
        return replace(self, held_out=held_out, suspects=suspects, counted=counted)

    def _levels(self, rate: float, images: int | None = None) -> tuple[list[float], list[int]]:
        """Each group's own threshold, and the number of parts that it rests on."""
        each = [np.where(inside, self.counted, np.nan)[:images] for inside in self.members]
        scores = [statistics.distinct_scores(own, self.parts[:images]) for own in each]
        levels = [
            scales.threshold(own, rate) for scales, own in zip(self.scales, scores, strict=True)
        ]
        return levels, list(map(len, scores))

    def _levelled(self) -> "Calibration":
        """With each group's scale stretched until its threshold is the largest group's."""
        if len(self.scales) == 1:
            return self
        levels = np.maximum(self._levels(self.rate, self.fitted_images)[0], 1 + UNIT).tolist()
        scales = (
            Scales(each.findings, each.stretch * (levels[0] - 1) / (level - 1))
            for each, level in zip(self.scales, levels, strict=True)
        )
        made = replace(self, scales=tuple(scales))
        scores = made.scores_of(self.held_out.scores, self.held_out.summaries)
        return replace(made, counted=scores + 0 * self.counted)

    def _sampled(self, count: int) -> "Calibration":
        """With the oddest patches of at most `count` parts, of which small groups keep theirs."""
        usable = np.isfinite(self.counted) & np.isin(range(len(self.parts)), self.held_out.sample)
        each = [statistics.one_each(self.parts, usable & inside) for inside in self.members]
        order = [image for own in each for image in np.random.default_rng(0).permutation(own)]
        turns = np.concatenate([np.arange(len(own)) for own in each])
        chosen = np.array(order)[np.argsort(turns, kind="stable")[:count]]
        return replace(self, held_out=self.held_out.sampling(chosen))
