"""The numbers behind the report's charts."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

BARS, PERIODS = 40, 24
SHORTEST = 60  # Seconds. Files that all date from within this were copied, not taken, then.


@dataclass(frozen=True)
class Histogram:
    """One edge lies on the threshold, so that no bar mixes the verdicts."""

    edges: np.ndarray
    line: float
    """Where the threshold is, in percent of the width."""

    @classmethod
    def of(cls, scores: Sequence[float], threshold: float) -> "Histogram":
        low, high = 0.97 * min([threshold, *scores]), 1.03 * max([threshold, *scores]) + 1e-9
        step = (high - low) / BARS
        steps = np.arange(
            np.floor((low - threshold) / step), np.ceil((high - threshold) / step) + 1
        )
        return cls(threshold + step * steps, -100 * steps[0] / (len(steps) - 1))

    def bar_of(self, score: float) -> int:
        return max(0, int(self.edges.searchsorted(score)) - 1)


@dataclass(frozen=True)
class Period:
    start: str
    count: int
    passed: int


@dataclass(frozen=True)
class Periods:
    by: str
    bars: list[Period]
    first: str = ""
    last: str = ""

    @classmethod
    def of(cls, times: Sequence[float], passed: Sequence[bool]) -> "Periods":
        """The images are in the order given."""
        if not times:
            return cls("", [])
        is_timed = max(times) - min(times) >= SHORTEST
        places = np.array(times) if is_timed else np.arange(1, len(times) + 1)

        def name(place: float) -> str:
            return (
                f"{datetime.fromtimestamp(place):%Y-%m-%d %H:%M}"
                if is_timed
                else f"image {place:.0f}"
            )

        counts, edges = np.histogram(places, int(np.clip(len(times) // 5, 1, PERIODS)))
        passes = np.histogram(places[np.array(passed)], edges)[0].tolist()
        bars = list(map(Period, map(name, edges), counts.tolist(), passes))
        by = "by the files' times" if is_timed else "in the order given"
        return cls(by, bars, name(places.min()), name(places.max()))
