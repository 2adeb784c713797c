"""Wrong colours, which the network hardly sees, by comparison with the most similar good images.

`colour` is one that those images show nowhere, and `misplaced colour` one that they show elsewhere.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from operator import add
from typing import Any, Self

import numpy as np

from patchcore_cli.checks.backend import TINY, Array
from patchcore_cli.checks.check import Check, Finding, GoodImages, Query, Scale
from patchcore_cli.checks.planes import filtered, opponents, padded, pooled
from patchcore_cli.checks.references import Rows, dropped, thinned

SAMPLE, KEPT, ALIKE = 512, 128, 8  # Images: chosen from, stored, and compared with.
KEPT_VALUES = 4_000_000
FINE_CELLS = 4096  # Up to this many cells, each has four colours.
PALETTE = 64
SHIFT = 2  # How far a good image may be slid to fit.
WORST = 8
EXPOSURE, CAST = 1.33, 1.07  # The most that is put down to the light.
PLAIN, ERRATIC = 6.0, 20.0  # Changes of light score below the first. Above the second, give up.
WEIGHTS = (0.1 / 3**0.5, 1 / 2**0.5, 1 / 6**0.5)  # Brightness counts for little.


@dataclass(frozen=True, eq=False)
class Colour(Check):
    name = "colour"

    images: np.ndarray
    """(kept,) the numbers of the stored images."""
    grids: np.ndarray
    """(kept, 3, h, w) float16 RGB."""
    palettes: np.ndarray
    """(kept, 3, PALETTE, 1) float16: the most distinct colours of each."""

    @classmethod
    def learn(cls, good: GoodImages) -> Self | None:
        if not good.has_pixels:
            return None
        if np.ptp(good.sample(ALIKE).map(_grid, "Learning colours"), axis=1).max() <= 2:
            return None  # The images are grey.
        return cls(*_references(good.sample(_room(good) * SAMPLE // KEPT), None))

    def updated(self, added: GoodImages) -> Self:
        return type(self)(*_references(added.sample(SAMPLE), (self.images, self.grids)))

    def without(self, images: Collection[int]) -> Self:
        return type(self)(*dropped((self.images, self.grids, self.palettes), images))

    def run(self, query: Query) -> list[Finding]:
        backend, xp, grid = query.backend, query.backend.xp, _grid(query)
        per_cell, extractor = _per_cell(query), query.index.extractor
        seen = extractor.on_grid(query.seen, xp)
        rows, columns = (backend.array(np.arange(side) // per_cell) for side in grid.shape[1:])
        seen = seen[rows][:, columns]
        alike, good = self._most_alike(query, grid * seen)
        gain = _light(grid, good, seen, xp)
        new = _tint(xp.minimum(grid, 255 * gain), xp)
        good, palettes = (
            _tint(xp.clip(c * gain, 0, 255), xp) for c in (good, self.palettes[alike])
        )

        low, high = (filtered(good, 1, extreme, xp) for extreme in (xp.minimum, xp.maximum))
        outside = xp.square(new - xp.clip(new, low, high)).sum(1).reshape(len(alike), -1)
        best = -backend.topk(-outside.T, 2)[0]
        misplaced = xp.exp(xp.log(best + TINY).mean(1) / 2)  # An image that is stored passes.

        colours, known = new.reshape(len(alike), 3, -1), palettes[..., 0].swapaxes(1, 2)
        squares = xp.amin((known * known).sum(2)[..., None] - 2 * known @ colours, 1)
        unknown = xp.sqrt(xp.clip(xp.amin(squares + (colours * colours).sum(1), 0), 0, None))

        def finding(reason: str, gaps: Array) -> Finding:
            gaps = gaps.reshape(seen.shape) * seen
            values = extractor.from_grid(pooled(gaps, per_cell, xp.maximum))
            return Finding.of(reason, backend.topk(gaps.reshape(-1), WORST)[0].mean(), values)

        return [
            finding("colour", unknown),
            replace(finding("misplaced colour", misplaced), is_vague=True),
        ]

    def scale(self, reason: str, scores: np.ndarray) -> Scale | None:
        """Very steady training images must not make a slight change of light a defect."""
        middle, high = np.quantile(scores, [0.5, 0.9]).tolist()
        return Scale(max(PLAIN, 1.5 * high), max(high - middle, 1.0)) if high < ERRATIC else None

    def _most_alike(self, query: Query, grid: Array) -> tuple[Array, Array]:
        """Their places among the stored images, and their grids slid to where they fit best."""
        backend, xp = query.backend, query.backend.xp
        shifts = backend.array(_shifts(*grid.shape[1:]))
        slid = grid.reshape(3, -1)[:, shifts].swapaxes(0, 1).reshape(len(shifts), -1)
        stored = self.grids.reshape(len(self.grids), -1)
        mine, theirs = (xp.sqrt(backend.squares(x) + TINY) for x in (slid, stored))
        likeness = backend.product(slid, stored) / mine[:, None] / theirs
        gaps = query.without(-xp.amax(likeness, 0), self.images)
        alike = backend.topk(-gaps, min(ALIKE, len(stored) - 1))[1]
        back = shifts[len(shifts) - 1 - xp.argmax(likeness, 0)[alike]]
        good = self.grids[alike].reshape(len(alike), 3, -1)
        good = backend.gather(good, xp.broadcast_to(back[:, None], good.shape))
        return alike, good.reshape(len(alike), *grid.shape)


def _references(good: GoodImages, old: Rows | None) -> Rows:
    images = np.array(good.numbers, np.int32)
    grids = good.map(lambda query: _grid(query).half(), "Learning colours")
    if old is not None:
        images, grids = np.append(old[0], images), np.concatenate([old[1], grids])
    keys = grids.reshape(len(grids), -1).astype(np.float32)
    keys /= np.linalg.norm(keys, axis=1, keepdims=True) + TINY
    images, grids = thinned((images, grids), keys, _room(good), grown=old is not None)
    return images, grids, _palettes(grids)


def _room(good: GoodImages) -> int:
    rows, columns = good.index.extractor.framing.grid
    return int(np.clip(KEPT_VALUES // (12 * rows * columns), ALIKE + 1, KEPT))


def _palettes(grids: np.ndarray) -> np.ndarray:
    """The plain greedy loop, on all images at once: so few colours do not repay a call for each."""
    tints = _tint(grids.astype(np.float32), np).reshape(len(grids), 3, -1)
    gaps, chosen = np.full(tints[:, :1].shape, np.inf, np.float32), []
    for _ in range(PALETTE):
        chosen.append(gaps.argmax(2, keepdims=True))
        offsets = tints - np.take_along_axis(tints, chosen[-1], 2)
        gaps = np.minimum(gaps, np.einsum("icn,icn->in", offsets, offsets)[:, None])
    return np.take_along_axis(grids.reshape(tints.shape), np.concatenate(chosen, 2), 2)[..., None]


def _per_cell(query: Query) -> int:
    framing = query.index.extractor.framing
    return 2 if framing.cell % 2 == 0 and framing.grid[0] * framing.grid[1] <= FINE_CELLS else 1


def _grid(query: Query) -> Array:
    """(3, h, w) mean colours, smoothed so that a thin wire's do not depend on where it falls."""
    side = query.index.extractor.framing.cell // _per_cell(query)
    wide = padded(pooled(query.pixels, side, add), 1, query.backend.xp)
    rows = wide[:, :-2] + 2 * wide[:, 1:-1] + wide[:, 2:]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / (16 * side**2)


def _light(grid: Array, good: Array, seen: Array, xp: Any) -> Array:
    """(images, 3, 1, 1): the gains that put the `good` grids in the new image's light."""
    weights = seen * xp.clip((255 - xp.maximum(grid, good)) / 20, 0, 1)  # Glare tells nothing.
    mine, theirs = ((weights * each).sum((2, 3)) + 1 for each in (grid, good))
    exposure = (mine / theirs).mean(1)[:, None]
    cast = xp.clip(mine / theirs / exposure, 1 / CAST, CAST)
    return (cast * xp.clip(exposure, 1 / EXPOSURE, EXPOSURE))[..., None, None]


def _tint(colours: Array, xp: Any) -> Array:
    """Roughly in percent. Shading hardly moves it."""
    return opponents(100 * xp.log(colours + 20), WEIGHTS, xp)


@cache
def _shifts(height: int, width: int) -> np.ndarray:
    """(shifts, height * width): where each place takes its colour from. Reversed, they undo."""
    places = np.pad(np.arange(height * width).reshape(height, width), SHIFT, "edge")
    return np.lib.stride_tricks.sliding_window_view(places, (height, width)).reshape(
        -1, height * width
    )
