"""The nearest bank rows of one image's patches. All that a search gives out is exact."""

from itertools import pairwise

import numpy as np

from patchcore_cli.checks.backend import Array, Backend, Searcher
from patchcore_cli.checks.bank import Bank
from patchcore_cli.features.extractor import Extractor

BLOCK_ENDS = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)
SPARE_CANDIDATES = 16
LEADING = 24  # Columns, which are the main axes.
WIDE = 1024  # From this many columns on, searching the leading ones first costs little.


class Index:
    """A bank on a backend."""

    def __init__(self, bank: Bank, extractor: Extractor, backend: Backend) -> None:
        self.bank, self.extractor, self.backend = bank, extractor, backend
        self.projection = backend.load(bank.projection)
        self.rows = backend.array(bank.rows)
        self._leading: dict[int, tuple[Array, Array]] = {}
        self._searchers: dict[int, Searcher] = {}

    @property
    def is_rough(self) -> bool:
        """Features that were computed in bfloat16 may be searched in it."""
        return self.extractor.architecture.precision == "bfloat16"

    def leading(self, columns: int, excluded: np.ndarray) -> tuple[Array, Array]:
        """The rows' first columns, and their norms: infinite for those of `excluded` images."""
        if columns not in self._leading:
            rows = self._first(columns)
            self._leading[columns] = rows, self.backend.squares(rows)
        rows, norms = self._leading[columns]
        return rows, self.backend.barring(norms, self._rows_of(excluded))

    def neighbours(self, queries: Array, excluded: np.ndarray, count: int) -> Array:
        """(queries, count): the nearest rows, by as many columns as the queries have."""
        if (columns := queries.shape[1]) not in self._searchers:
            self._searchers[columns] = self.backend.searcher(self._first(columns), self.is_rough)
        return self._searchers[columns](queries, self._rows_of(excluded), count)

    def _first(self, columns: int) -> Array:
        if columns >= self.rows.shape[1]:
            return self.rows
        return self.backend.array(np.ascontiguousarray(self.bank.rows[:, :columns]))

    def _rows_of(self, images: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(self.bank.sources[:, 0], images))


class Search:
    """Brute force. An `ignored` patch has a distance of 0."""

    def __init__(self, index: Index, patches: Array, ignored: Array, excluded: np.ndarray) -> None:
        self._backend = backend = index.backend
        squares, self._rows = backend.nearest(patches, *index.leading(patches.shape[1], excluded))
        self._distances = backend.xp.where(ignored, 0, backend.xp.sqrt(squares))

    def farthest(self, count: int) -> tuple[Array, Array]:
        """The distances of the `count` farthest patches, in falling order, and their numbers."""
        return self._backend.topk(self._distances, count)

    def distances(self, level: float) -> Array:
        """(cells,). One may be left at 0 if neither it nor a neighbour is above `level`."""
        return self._distances

    def rows(self, patches: Array) -> Array:
        """The number of each one's nearest row."""
        return self._rows[patches]


class PrunedSearch(Search):
    """The same answers, without comparing every patch with every row.

    A patch's distance to part of the bank is an upper bound on its distance to all of it. So a
    patch leaves the search as soon as its bound falls below what was asked for.
    """

    def __init__(self, index: Index, patches: Array, ignored: Array, excluded: np.ndarray) -> None:
        self._index, self._backend = index, index.backend
        self._patches, self._norms = patches, index.leading(patches.shape[1], excluded)[1]
        size, ignored = len(index.rows), np.asarray(ignored)
        ends = sorted({max(min(256, size), round(size * end)) for end in BLOCK_ENDS})
        # From the back: greedy picks the outliers first, and few patches are near those.
        self._blocks = [slice(size - b, size - a) for a, b in pairwise([0, *ends])]
        self._searched = np.where(ignored, len(self._blocks), 0)  # Blocks, for each patch.
        self._bounds = np.where(ignored, 0, np.inf).astype(np.float32)  # Squared.
        self._rows = np.zeros(len(ignored), np.int64)
        if index.rows.shape[1] < WIDE:
            self._search_block(np.flatnonzero(~ignored), 0)
        elif not ignored.all():
            self._search_leading_columns(np.flatnonzero(~ignored), excluded)

    def farthest(self, count: int) -> tuple[Array, Array]:
        # The likeliest patches go first, to show how far the farthest are at the least.
        candidates = np.argsort(-self._bounds)[: count + SPARE_CANDIDATES]
        self._refine(candidates)
        self._refine_above(np.sort(self._bounds[candidates])[-count:][0])
        return self._backend.topk(self._backend.array(np.sqrt(self._bounds)), count)

    def distances(self, level: float) -> Array:
        self._refine_above(max(level, 0) ** 2)
        wanted = self._index.extractor.with_neighbours(np.sqrt(self._bounds) > level)
        self._refine(np.flatnonzero(wanted))
        return self._backend.array(np.where(wanted, np.sqrt(self._bounds), 0))

    def rows(self, patches: Array) -> Array:
        self._refine(np.asarray(patches))
        return self._backend.array(self._rows[np.asarray(patches)])

    def _refine(self, patches: np.ndarray) -> None:
        for block in range(len(self._blocks)):
            self._search_block(patches, block)

    def _refine_above(self, square: float) -> None:
        for block in range(len(self._blocks)):
            self._search_block(np.flatnonzero(self._bounds >= square), block)

    def _search_block(self, patches: np.ndarray, block: int) -> None:
        patches, span = patches[self._searched[patches] == block], self._blocks[block]
        if len(patches):
            found = self._backend.nearest(
                self._patches[patches], self._index.rows[span], self._norms[span]
            )
            squares, rows = map(np.asarray, found)
            closer = squares < self._bounds[patches]
            self._bounds[patches[closer]] = np.maximum(squares[closer], 0)
            self._rows[patches[closer]] = rows[closer] + span.start
            self._searched[patches] += 1

    def _search_leading_columns(self, patches: np.ndarray, excluded: np.ndarray) -> None:
        vectors, xp = self._patches[patches], self._backend.xp
        leading = self._index.leading(LEADING, excluded)
        rough, rows = self._backend.nearest(vectors[:, :LEADING], *leading)
        squares = xp.square(vectors - self._index.rows[rows]).sum(1)
        self._bounds[patches] = np.asarray(xp.where(xp.isinf(rough), rough, squares))
        self._rows[patches] = np.asarray(rows)
