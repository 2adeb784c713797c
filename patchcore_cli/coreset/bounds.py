"""Each point's squared distance to the centres that greedy k-center has chosen so far."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from patchcore_cli.coreset.distances import partial_squares
from patchcore_cli.coreset.matrix import Matrix, blocks_of, in_memory

BLOCK = 2**19  # Distances held at once on a CPU.
BATCH = 2**18  # Points that are refined together.
FIRST_REACH = 4096
TAKEN = -torch.inf


@dataclass(frozen=True)
class Candidates:
    """Points whose distances are up to date, and a bound on the distances of all the others."""

    rows: Tensor
    points: Tensor
    gains: Tensor
    rest: float

    def to(self, device: torch.device | str) -> "Candidates":
        return Candidates(
            self.rows.to(device), self.points.to(device), self.gains.to(device), self.rest
        )


class Bounds:
    """Always exact, for a GPU, which updates every point faster than it can tell which to skip."""

    def __init__(self, points: Matrix, first_row: int) -> None:
        self.points = points
        self.first_row = first_row
        lengths = [torch.linalg.vector_norm(block, dim=1) for block in blocks_of(points, BATCH)]
        self.norms = torch.cat([points[:0].sum(1), *lengths]).square_()  # A rank may have none.
        self.bounds = torch.full_like(self.norms, torch.finfo(points.dtype).max)
        self.left = len(points)

    def start_at(self, row: int) -> None:
        if 0 <= row - self.first_row < len(self.points):
            self.bounds[row - self.first_row] = torch.inf

    def add(self, centres: Tensor) -> None:
        norms = centres.square().sum(1)
        for start in range(0, len(self.points), BATCH):
            rows = slice(start, start + BATCH)
            blocks = partial_squares(self.points[rows], centres, norms)
            squares = torch.cat([block.amin(1) for block in blocks]).add_(self.norms[rows])
            self.bounds[rows].clamp_max_(squares.clamp_min_(0))

    def accept(self, picks: Candidates) -> None:
        self.add(picks.points)
        rows = picks.rows - self.first_row
        mine = rows[(rows >= 0) & (rows < len(self.points))]
        self.bounds.index_fill_(0, mine, TAKEN)
        self.left -= len(mine)

    def farthest(self, count: int) -> Candidates:
        gains, rows = self.bounds.topk(min(count, self.left))
        rest = float(gains[-1]) if self.left > count else 0.0
        return Candidates(rows + self.first_row, self.points[rows], gains, rest)


class LazyBounds(Bounds):
    """Upper bounds that are tightened only on demand, for a CPU."""

    def __init__(self, points: Matrix, first_row: int) -> None:
        super().__init__(points, first_row)
        self.rounds: list[tuple[Tensor, Tensor]] = []  # Centres and their squared norms.
        self.seen = torch.zeros(len(points), dtype=torch.int32)
        self.reach = FIRST_REACH

    def add(self, centres: Tensor) -> None:
        self.rounds.append((centres, centres.square().sum(1)))

    def farthest(self, count: int) -> Candidates:
        """The `count` farthest points. Looks deeper until that many outlast refining."""
        total = len(self.points)
        reach = max(self.reach * 2 // 3, 2 * count)
        while True:
            level = 0.0
            if reach < total:
                level = max(float(np.partition(self.bounds.numpy(), -reach)[-reach]), 0.0)
            for batch in (self.bounds >= level).nonzero()[:, 0].split(BATCH):
                self._refine(batch, level)
            rows = (self.bounds >= level).nonzero()[:, 0]
            if len(rows) >= count or reach >= total:
                break
            reach = reach * 3 // 2
        self.reach = reach
        gains, best = self.bounds[rows].topk(min(count, len(rows)))
        rest = float(gains[-1]) if len(rows) > count else level
        return Candidates(rows[best] + self.first_row, self.points[rows[best]], gains, rest)

    def _refine(self, rows: Tensor, level: float) -> None:
        """Apply the rounds that `rows` have missed, dropping each once it is below `level`."""
        seen, order = self.seen[rows].sort(stable=True)
        rows = rows[order][seen < len(self.rounds)]
        norms, bounds, seen = self.norms[rows], self.bounds[rows], seen[: len(rows)]
        points, where = in_memory(self.points, rows)
        places = torch.arange(len(rows))
        numbers = torch.arange(len(self.rounds))
        joining = places.tensor_split(torch.searchsorted(seen, numbers[1:]).tolist())
        active = places[:0]
        for number, (centres, centre_norms) in enumerate(self.rounds):
            active = torch.cat([active, joining[number]])
            if len(active):
                found = norms[active]
                step = BLOCK // max(len(centres), 64)
                for block, squares in zip(
                    where[active].split(step), found.split(step), strict=True
                ):
                    some = points.index_select(0, block)
                    squares += torch.addmm(centre_norms, some, centres.T, alpha=-2).amin(1)
                bounds[active] = found = torch.minimum(bounds[active], found.clamp_min_(0))
                seen[active] = number + 1
                active = active[found >= level]
        self.bounds[rows], self.seen[rows] = bounds, seen
