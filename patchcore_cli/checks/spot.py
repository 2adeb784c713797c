"""Flaws as small as `min_defect`, which one patch among thousands cannot show.

It measures how far small squares of the canvas stand out from a ring around them, and compares that
with the most that any good image shows near the same place.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Self

import numpy as np

from patchcore_cli.checks.backend import Array
from patchcore_cli.checks.check import Check, Finding, GoodImages, Query, Scale
from patchcore_cli.checks.planes import filtered, opponents, padded, pooled
from patchcore_cli.checks.references import dropped

RING = [(s * y, s * x) for y, x in ((0, 3), (3, 0), (2, 2), (2, -2)) for s in (1, -1)]
MARGIN = 8
FEWEST, SAMPLE, SAMPLE_CELLS = 8, 128, 2_000_000
WEIGHTS = (1 / 3, 1 / 2, 1 / 4)
FAINT = 10  # Contrast that never counts, in about 8-bit levels.
NEARBY = 0.03  # Of the image's side.


@dataclass(frozen=True, eq=False)
class Spot(Check):
    """Its arrays have C kinds of contrast."""

    name = "spot"

    most: np.ndarray
    """(2, C, rows, columns) float16: the most in any good image, and the second most."""
    owners: np.ndarray
    """(C, rows, columns): the image that has the most."""
    images: np.ndarray
    excess: np.ndarray
    """(images, 3, C): how far each went past all the others, at each of the `_reaches`."""
    limit: np.ndarray

    @classmethod
    def learn(cls, good: GoodImages) -> Self | None:
        config, extractor = good.config, good.index.extractor
        is_wanted = config.min_defect or config.checks != "auto"
        if not (is_wanted and good.has_pixels) or extractor.framing.cell % 2:
            return None
        sample = good.sample(int(np.clip(SAMPLE_CELLS // len(extractor.cells), FEWEST, SAMPLE)))
        images, contrasts = np.array(sample.numbers, np.int32), _measure(sample)
        most = _top_two(contrasts)
        past = (own - _reaches(np.where(own == most[0], most[1], most[0])) for own in contrasts)
        excess = np.array([each.max((2, 3)).clip(0) for each in past])
        return cls(most, images[contrasts.argmax(0)], images, excess, _limit(most[0], excess))

    def updated(self, added: GoodImages) -> Self:
        most, owners = self.most, self.owners
        for image in added.numbers:  # One at a time, as each may take many megabytes.
            contrasts = _measure(added.only([image]))
            owners = np.where(contrasts[0] > most[0], np.int32(image), owners)
            most = _top_two(np.concatenate([most, contrasts]))
        return replace(self, most=most, owners=owners, limit=_limit(most[0], self.excess))

    def without(self, images: Collection[int]) -> Self:
        first = np.where(np.isin(self.owners, list(images)), self.most[1], self.most[0])
        kept, excess = dropped((self.images, self.excess), images)
        most = np.stack([first, self.most[1]])
        return replace(self, most=most, images=kept, excess=excess, limit=_limit(first, excess))

    def run(self, query: Query) -> list[Finding]:
        backend, limit = query.backend, self.limit
        if len(query.excluded):
            most = np.where(query.allows(self.owners), *backend.numpy(self.most))
            limit = backend.array(
                _limit(most, backend.numpy(self.excess)[query.allows(self.images)])
            )
        values = query.index.extractor.from_grid(backend.xp.amax(_contrasts(query) / limit, 0))
        return [Finding.of(self.name, values.max(), values)]

    def scale(self, reason: str, scores: np.ndarray) -> Scale:
        """The limit holds what good images showed, unless their pieces lie anywhere."""
        middle, high = np.quantile(scores, [0.5, 0.9]).tolist()
        return Scale(1.2, 0.03) if high < 1.1 else Scale(high + 0.1, max(high - middle, 0.03))


def _top_two(contrasts: np.ndarray) -> np.ndarray:
    return np.sort(contrasts, axis=0)[[-1, -2]]


def _measure(good: GoodImages) -> np.ndarray:
    return good.map(lambda query: _contrasts(query).half(), "Measuring contrast")


def _contrasts(query: Query) -> Array:
    """(C, rows, columns): how far a square stands above and below all of its ring, and its mean.

    That is for brightness and two colour axes, and for squares of 4 and 8 pixels.
    """
    extractor, xp, found = query.index.extractor, query.backend.xp, []
    # The square root evens out a sensor's noise.
    squares = opponents(23 * xp.sqrt(pooled(query.pixels, 2, add) / 4 + 10), WEIGHTS, xp)
    height, width = squares.shape[1:]

    def moved(wide: Array, y: int, x: int) -> Array:
        return wide[:, MARGIN + y : MARGIN + y + height, MARGIN + x : MARGIN + x + width]

    for size, step in ((1, 1), (2, -2)):
        wide = padded(squares, MARGIN, xp)
        squares = reduce(add, [moved(wide, y, x) for y in (0, step) for x in (0, step)]) / 4
        wide = padded(squares, MARGIN, xp)
        ring = [moved(wide, size * y, size * x) for y, x in RING]
        above = squares - reduce(add, ring) / len(ring)
        peaks = squares - reduce(xp.maximum, ring), reduce(xp.minimum, ring) - squares
        found += [
            pooled(c, extractor.framing.cell // 2, xp.maximum) for c in (*peaks, above, -above)
        ]
    return xp.clip(xp.concatenate(found), 0, None) * extractor.on_grid(query.seen, xp)


def _reaches(most: np.ndarray) -> np.ndarray:
    """(3, C, rows, columns): the most within one cell, nearby, and anywhere."""
    most, nearby = most.astype(np.float32), max(1, round(NEARBY * most[0].size ** 0.5))
    anywhere = np.broadcast_to(most.max((1, 2), keepdims=True), most.shape)
    return np.stack([*(filtered(most, radius, np.maximum, np) for radius in (1, nearby)), anywhere])


def _limit(most: np.ndarray, excess: np.ndarray) -> np.ndarray:
    slack = 2 * excess.sum(0) / max(1, len(excess))
    return (_reaches(most) + slack[..., None, None]).min(0) + FAINT
