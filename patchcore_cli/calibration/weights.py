"""Giving more say to the checks that see the taught defects."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from patchcore_cli.calibration.calibration import Calibration
from patchcore_cli.calibration.scales import UNIT, Scales

CONCESSIONS = (1.0, 2.0)  # What may be taken off a finding's handicap.
WORTHWHILE = 0.4  # Of one more defect caught.


def favouring(
    calibration: Calibration,
    good: Mapping[str, np.ndarray],
    bad: Mapping[str, np.ndarray],
    summaries: np.ndarray,
) -> Calibration:
    """`Calibration.rescored`, with the handicaps that catch the most of the held-out `bad`."""

    def caught(candidate: Calibration) -> float:
        """Smoothly counted, as a defect near the threshold stands for others on both sides."""
        margins = (candidate.scores_of(bad, summaries) - candidate.threshold.value) / UNIT
        return float((1 + np.tanh(margins)).sum() / 2)

    best = calibration.rescored(good)
    if calibration.threshold.source != "good images":
        return best  # It cannot rise to meet the false alarms that a lower handicap brings.
    for key in calibration.held_out.scores:
        eased = (tuple(_eased(each, key, by) for each in best.scales) for by in CONCESSIONS)
        candidates = [replace(best, scales=each).rescored({}) for each in eased]
        if caught(candidate := max(candidates, key=caught)) > caught(best) + WORTHWHILE:
            best = candidate
    return best


def _eased(scales: Scales, key: str, by: float) -> Scales:
    scale = scales.findings.get(key)
    return scales.handicapped({key: max(0.0, scale.handicap - by)} if scale else {})
