"""Greedy k-center: the plain loop's picks, from matrix products. See docs/how-it-works.md."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from patchcore_cli.coreset.bounds import TAKEN, Bounds, Candidates, LazyBounds
from patchcore_cli.coreset.matrix import Matrix
from patchcore_cli.coreset.process_group import ONE_PROCESS, ProcessGroup
from patchcore_cli.hardware import uses_gpu_code
from patchcore_cli.progress import Progress, silent

CANDIDATES = 1024


@dataclass(frozen=True)
class Selection:
    rows: np.ndarray
    """(k,) int64, in the order chosen."""
    radius: float
    """The largest distance from a point to its nearest chosen one."""


def select(
    points: Matrix,
    k: int,
    seed: int = 0,
    given: Tensor | None = None,
    until: float = -1.0,
    group: ProcessGroup = ONE_PROCESS,
    progress: Progress = silent,
) -> Selection:
    """Choose `k` of the group's points, from a seeded first one or after the centres `given`.

    `points` is this rank's (n, d) share, roughly centred. Rows count through the ranks in order.
    Stops early once every point is within `until` of a centre.
    """
    counts = group.all_gather([len(points)])
    kind = Bounds if uses_gpu_code(points.device) else LazyBounds
    bounds = kind(points, first_row=sum(counts[: group.rank]))
    if given is None:
        bounds.start_at(int(np.random.default_rng(seed).integers(sum(counts))))
    else:
        for centres in given.split(CANDIDATES):
            bounds.add(centres)
    chosen = [torch.zeros(0, dtype=torch.int64, device=points.device)]
    done = 0
    while done < k:
        progress("Choosing the bank", done, k)
        most = 1 if given is None and done == 0 else k - done
        candidates = bounds.farthest(min(CANDIDATES, 4 * most))
        choose = partial(_pick_among, most=most, least=until * abs(until), device=points.device)
        picks = group.all_reduce(candidates.to("cpu") if group.size > 1 else candidates, choose).to(
            points.device
        )
        if not len(picks.rows):
            break
        bounds.accept(picks)
        chosen.append(picks.rows)
        done += len(picks.rows)
    progress("Choosing the bank", k, k)
    farthest = group.all_reduce(max([0.0, *bounds.farthest(1).gains.tolist()]), max)
    return Selection(torch.cat(chosen).cpu().numpy(), farthest**0.5)


def _pick_among(
    parts: list[Candidates], most: int, least: float, device: torch.device
) -> Candidates:
    """Run the greedy rule among the candidates for as long as no other point could win."""
    gains = torch.cat([candidates.gains for candidates in parts]).to(device)
    rest = max(least, *(candidates.rest for candidates in parts))
    if len(gains) > CANDIDATES:
        rest = max(rest, float(gains.topk(CANDIDATES + 1).values[-1]))
    gains, best = gains.topk(min(CANDIDATES, len(gains)))
    rows = torch.cat([candidates.rows for candidates in parts]).to(device)[best]
    points = torch.cat([candidates.points for candidates in parts]).to(device)[best]
    norms = points.square().sum(1)
    between = torch.addmm(norms, points, points.T, alpha=-2).add_(norms[:, None]).clamp_min_(0)
    picks = pick(gains, between.fill_diagonal_(TAKEN), rest, min(most, len(gains)))
    result = Candidates(rows[picks], points[picks], gains[picks], rest)
    return result.to("cpu") if len(parts) > 1 else result


def pick(gains: Tensor, between: Tensor, rest: float, most: int) -> Tensor:
    """The sequential part: up to `most` greedy picks, while the best gain is at least `rest`."""
    left, squares, picks = gains.cpu().numpy().copy(), between.cpu().numpy(), list[np.intp]()
    while len(picks) < most and left[best := left.argmax()] >= rest:
        picks.append(best)
        np.minimum(left, squares[best], out=left)
    return torch.from_numpy(np.array(picks, np.int64)).to(gains.device)
