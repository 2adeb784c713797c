"""PatchCore's own check: how far the oddest patches are from any good patch."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from patchcore_cli.checks.backend import Array
from patchcore_cli.checks.check import Check, Finding, GoodImages, Query, Scale

NEIGHBOURS = 9


@dataclass(frozen=True, eq=False)
class Distance(Check):
    name = "distance"

    top_patches: int
    reweight: bool

    @classmethod
    def learn(cls, good: GoodImages) -> Self:
        return cls(good.config.top_patches, good.config.reweight)

    def run(self, query: Query) -> list[Finding]:
        distances, patches = query.search.farthest(self.top_patches)
        weight = _weight(query, patches[:1]) if self.reweight else 1
        return [Finding(self.name, weight * distances.mean(), query.search.distances)]

    def scale(self, reason: str, scores: np.ndarray) -> Scale:
        return Scale.of(scores, share=1)


def _weight(query: Query, worst: Array) -> Array:
    """Eq. 7 of the paper: less where the nearest row m* has close neighbours of its own."""
    xp, rows = query.backend.xp, query.index.rows
    gaps = xp.square(rows - rows[query.search.rows(worst)]).sum(1)
    around = rows[query.backend.topk(-gaps, NEIGHBOURS)[1]]
    distances = xp.sqrt(xp.square(around - query.patches[worst]).sum(1))
    powers = xp.exp(distances - distances.max())  # Shifted, or it overflows to NaN.
    return 1 - powers[0] / powers.sum() if len(around) > 1 else 1
