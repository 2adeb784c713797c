"""Brute-force nearest rows in torch, a block at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from patchcore_cli.hardware import uses_gpu_code

CPU_BLOCK, GPU_BLOCK = 2**21, 2**27  # Distances held at once.


def nearest(queries: Tensor, rows: Tensor, norms: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each query's squared distance to its nearest row, and that row's number."""
    norms = rows.square().sum(1) if norms is None else norms
    as_gpu = uses_gpu_code(rows.device)
    # Made once: small results kept between large blocks would stop malloc from reusing those.
    squares, done = queries.square().sum(1), 0
    numbers = torch.empty_like(squares, dtype=torch.int64)
    for partial in partial_squares(queries, rows, norms):
        block, done = slice(done, done + len(partial)), done + len(partial)
        # On a CPU numpy's argmin is vectorised and torch's is not.
        numbers[block] = (
            partial.argmin(1) if as_gpu else torch.from_numpy(partial.numpy().argmin(1))
        )
        squares[block] += partial.gather(1, numbers[block, None])[:, 0]
    return squares.clamp_min_(0), numbers


def partial_squares(queries: Tensor, rows: Tensor, norms: Tensor) -> Iterator[Tensor]:
    """Squared distances less the queries' own norms. Each block overwrites the one before."""
    step = max(16, (CPU_BLOCK if rows.is_cpu else GPU_BLOCK) // len(rows))
    scratch = queries.new_empty(min(step, len(queries)), len(rows))
    for block in queries.split(step):
        yield torch.addmm(norms, block, rows.T, alpha=-2, out=scratch[: len(block)])
