"""One scale for all the checks, within one group of parts."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import msgspec
import numpy as np

from patchcore_cli.calibration.held_out import SURFACE
from patchcore_cli.calibration.threshold import distinct_scores, estimate_threshold
from patchcore_cli.checks.backend import Array
from patchcore_cli.checks.check import LEAST_UNIT, Check, Finding, Scale

UNIT = 0.1  # A usual good image scores 1, and one in ten scores about this much more.
DISTANCE = "distance.distance"


class Scales(msgspec.Struct, frozen=True):
    findings: dict[str, Scale]
    """For the kinds of finding that count."""
    stretch: float = 1.0
    """Brings this group's own threshold to the model's."""

    @classmethod
    def of(
        cls,
        checks: Mapping[str, Check],
        scores: Mapping[str, np.ndarray],
        parts: np.ndarray,
        members: np.ndarray,
    ) -> "Scales":
        """From the held-out `scores` of the images for which `members` is true."""
        findings = {}
        for key, each in scores.items():
            check, reason = key.split(".")
            usual = distinct_scores(np.where(members, each, np.nan), parts)
            if scale := checks[check].scale(reason, usual) if len(usual) else Scale(0.0, 1.0, 1.0):
                findings[key] = scale
        return cls(findings)

    def handicapped(self, handicaps: Mapping[str, float]) -> "Scales":
        findings = {
            key: msgspec.structs.replace(scale, handicap=handicaps.get(key, scale.handicap))
            for key, scale in self.findings.items()
        }
        return Scales(findings, self.stretch)

    @property
    def is_distance(self) -> bool:
        """The paper's score, which keeps its own scale."""
        return list(self.findings) == [DISTANCE]

    def standing(self, values: Mapping[str, Array], xp: Any = np) -> Array:
        """The weighted mean of the findings, or any one less its handicap if that is higher.

        The mean evens out their noise, and the rest catches what only one of them sees.
        """
        pairs = [(scale, scale.apply(values[key])) for key, scale in self.findings.items()]
        mean = sum(s.share * z for s, z in pairs if s.share) / sum(s.share for s, _ in pairs)
        return reduce(xp.maximum, (z - s.handicap for s, z in pairs), mean)

    def score(self, values: Mapping[str, Array], xp: Any = np) -> Array:
        if self.is_distance:
            return values[DISTANCE]
        return xp.clip(1 + UNIT * self.stretch * self.standing(values, xp), 0, None)

    def threshold(self, scores: np.ndarray, rate: float) -> float:
        """From sorted held-out `scores` on this scale."""
        unit = (
            LEAST_UNIT * self.findings[DISTANCE].zero if self.is_distance else UNIT * self.stretch
        )
        return estimate_threshold(scores, rate, unit)

    def looseness(self, threshold: float) -> float:
        """How many times a usual good image's oddness a patch must have, to flag an image."""
        scale = self.findings.get(SURFACE) or self.findings[DISTANCE]
        level = scale.zero + scale.unit * (threshold - 1) / UNIT / self.stretch
        return (threshold if self.is_distance else level) / scale.zero if scale.zero else 1.0

    def reason(self, findings: Mapping[str, Finding], threshold: float) -> str:
        """The finding that did most to flag the image."""

        def rank(key: str) -> tuple[bool, float]:
            scale, finding = self.findings[key], findings[key]
            standing = scale.apply(float(finding.score)) - (0 if scale.share else scale.handicap)
            return 1 + UNIT * self.stretch * standing > threshold and not finding.is_vague, standing

        return findings[max(self.findings, key=rank)].reason
