"""Pieces that are missing, swapped or misplaced, by comparison with the most similar good images.

It works on coarse cells. `layout` matches each with the cells around the same place in those
images. `missing` turns the search round: it looks for each of their cells anywhere in the new one.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from operator import add
from typing import Self

import cv2
import numpy as np

from patchcore_cli.checks.backend import TINY, Array, Backend
from patchcore_cli.checks.check import Check, Finding, GoodImages, Query, Scale
from patchcore_cli.checks.planes import pooled
from patchcore_cli.checks.references import Rows, dropped, thinned
from patchcore_cli.checks.residuals import (
    MIX,
    learn_whiteners,
    squared_gaps,
    unexplained,
    whitener_for,
)

COLUMNS, OUTLINE_COLUMNS = 256, 64
MOST_CELLS = 160
SAMPLE, KEPT, ALIKE = 1024, 256, 8  # Images: chosen from, stored, and compared with.
WORST = 2  # Cells that make the score.
FIXTURE = 0.5  # Parts sit in one if their place explains this share of the cells' variance.


@dataclass(frozen=True, eq=False)
class Layout(Check):
    name = "layout"

    images: np.ndarray
    """(kept,) the numbers of the stored images."""
    cells: np.ndarray
    """(kept, cells, COLUMNS) float16."""
    keys: np.ndarray
    """(kept, K): each image as a whole."""
    tint: float
    fixed: float
    """The share of the cells' variance that their place explains."""
    whiteners: np.ndarray
    learned_from: tuple[int, ...]

    @classmethod
    def learn(cls, good: GoodImages) -> Self | None:
        if not good.has_pixels:
            return None
        images, cells, outlines, tints = _describe(good.sample(SAMPLE))
        by_place, overall = (cells.var(axis, np.float32).mean() for axis in (0, (0, 1)))
        fixed = 1 - float(by_place / (overall + 1e-12))
        # In a fixture, colour helps to tell which variant a part is. Elsewhere it misleads.
        tint = _spacing(outlines) / (_spacing(tints) + 1e-3) * (fixed > FIXTURE)
        keys = np.hstack([outlines, tint * tints])
        images, cells, keys = thinned((images, cells, keys), keys, KEPT)
        check = cls(images, cells, keys, tint, fixed, np.empty(0), ())
        ready = good.index.backend.load(check)
        whiteners, parts = learn_whiteners(
            good,
            KEPT // 2,
            lambda query: ready._match(query, _windows(query))[0],
            "Learning the layout",
        )
        return replace(check, whiteners=whiteners, learned_from=parts)

    def updated(self, added: GoodImages) -> Self:
        images, cells, outlines, tints = _describe(added.sample(SAMPLE))
        new = images, cells, np.hstack([outlines, self.tint * tints])
        rows = [
            np.concatenate(p) for p in zip((self.images, self.cells, self.keys), new, strict=True)
        ]
        images, cells, keys = thinned(rows, rows[2], KEPT, grown=True)
        return replace(self, images=images, cells=cells, keys=keys)

    def without(self, images: Collection[int]) -> Self:
        rows = dropped((self.images, self.cells, self.keys), images)
        return replace(self, images=rows[0], cells=rows[1], keys=rows[2])

    def run(self, query: Query) -> list[Finding]:
        backend, xp, windows = query.backend, query.backend.xp, _windows(query)
        whitener = whitener_for(query.part, self.whiteners, self.learned_from)
        left, alike = self._match(query, windows)
        misplaced = backend.lengths(backend.product(left, whitener))
        theirs, mine = (
            backend.product(x.reshape(-1, x.shape[2]), whitener) for x in (alike, windows)
        )
        gaps = backend.product(-2 * mine, theirs)
        gaps += backend.squares(mine)[:, None]
        squares = xp.clip(xp.amin(gaps, 0) + backend.squares(theirs), 0, None)
        lacking = xp.sqrt(squares).reshape(len(alike), -1)

        def agreed(values: Array) -> Array:
            """Of the like images, the half that agree best: one may have a flaw of its own."""
            least = -backend.topk(-values, (len(alike) + 1) // 2)[0]
            return xp.exp(xp.log(least + TINY).mean(-1))  # An image that is stored passes.

        shape = windows[::2, ::2].shape[:2]
        missing = agreed(backend.topk(lacking, WORST)[0].mean(1))
        return [
            Finding.of(
                "layout",
                backend.topk(misplaced, WORST)[0].mean(),
                _enlarged(misplaced, shape, query),
            ),
            Finding.of("missing", missing, _enlarged(agreed(lacking.T), shape, query)),
        ]

    def scale(self, reason: str, scores: np.ndarray) -> Scale:
        """Where the parts sit in a fixture, the place says as much as the surface does."""
        share = float(np.clip(self.fixed - 0.1, 0.2, 0.5))
        return Scale.of(scores, share / (1 - share) if reason == "layout" else 0)

    def _match(self, query: Query, windows: Array) -> tuple[Array, Array]:
        """The cells' residuals, and the (ALIKE, cells, COLUMNS) cells of the like images."""
        backend, grid = query.backend, windows[::2, ::2]
        cells = grid.reshape(-1, grid.shape[2])
        outline, tint = _as_a_whole(query, grid)
        gaps = backend.xp.square(
            self.keys - backend.xp.concatenate([outline, self.tint * tint])
        ).sum(1)
        count = min(ALIKE, len(self.images) - 1)
        alike = self.cells[backend.topk(-query.without(gaps, self.images), count)[1]]
        rows = alike.reshape(-1, cells.shape[1])
        around, outside = map(backend.array, _around(*grid.shape[:2], count))
        gaps = backend.gather(squared_gaps(cells, rows, backend), around) + outside
        best = backend.gather(around, backend.topk(-gaps, MIX)[1])
        return unexplained(cells, backend.take(rows, best), backend)[0], alike


def _describe(good: GoodImages) -> Rows:
    def describe(query: Query) -> tuple[Array, ...]:
        grid = _windows(query)[::2, ::2]
        return grid.reshape(-1, grid.shape[2]).half(), *_as_a_whole(query, grid)

    return (np.array(good.numbers, np.int32), *good.map_arrays(describe, "Learning the layout"))


def _windows(query: Query) -> Array:
    """(rows, columns, COLUMNS): means over windows half a window apart. Every other is a cell."""
    extractor, backend = query.index.extractor, query.backend
    grid = extractor.on_grid(query.patches[:, :COLUMNS] * query.seen[:, None], backend.xp)
    shrink = max(2, math.sqrt(grid.shape[0] * grid.shape[1] / MOST_CELLS))
    halves = _resized(grid, [2 * math.ceil(side / shrink) for side in grid.shape[:2]], backend)
    strips = halves[1:] + halves[:-1]
    return (strips[:, 1:] + strips[:, :-1]) / 4


def _as_a_whole(query: Query, grid: Array) -> tuple[Array, Array]:
    """A very coarse outline of the cells, and as coarse a grid of colours at unit length."""
    backend, shape = query.backend, [max(1, side // 3) for side in grid.shape[:2]]
    outline = _resized(grid[..., :OUTLINE_COLUMNS], shape, backend).reshape(-1)
    cell, xp = query.index.extractor.framing.cell, backend.xp
    tint = _resized(xp.moveaxis(pooled(query.pixels, cell, add), 0, 2), shape, backend).reshape(-1)
    return outline, tint / (xp.sqrt((tint * tint).sum()) + TINY)


def _spacing(points: np.ndarray) -> float:
    """The usual distance from an image to the last of those like it."""
    centred = points - points.mean(0)
    gaps = np.sort(squared_gaps(centred, centred, Backend()), axis=1)[:, : ALIKE + 1]
    return float(np.sqrt(np.median(gaps[:, -1])))


def _enlarged(values: Array, shape: tuple[int, int], query: Query) -> Array:
    extractor = query.index.extractor
    grid = _resized(values.reshape(*shape, 1), extractor.framing.grid, query.backend)
    return extractor.from_grid(grid[..., 0])


def _resized(grid: Array, shape: tuple[int, int] | list[int], backend: Backend) -> Array:
    """(rows, columns, n) to `shape`."""
    for side in shape:
        if side != len(grid):
            matrix = backend.array(_resizing_matrix(len(grid), side))
            grid = backend.xp.einsum("ab,bcd->acd", matrix, grid)
        grid = grid.swapaxes(0, 1)
    return grid


@cache
def _resizing_matrix(old: int, new: int) -> np.ndarray:
    method = cv2.INTER_AREA if new < old else cv2.INTER_LINEAR
    return cv2.resize(np.eye(old, dtype=np.float32), (old, new), interpolation=method)


@cache
def _around(rows: int, columns: int, images: int) -> tuple[np.ndarray, np.ndarray]:
    """(cells, images * 9): the cells that touch each, and a huge value for any past the edge."""
    numbers = np.pad(np.arange(rows * columns).reshape(rows, columns), 1, constant_values=-1)
    near = np.lib.stride_tricks.sliding_window_view(numbers, (3, 3)).reshape(-1, 9)
    places = np.hstack([near.clip(0) + image * rows * columns for image in range(images)])
    return places, np.tile((near < 0) * np.float32(1e9), images)
