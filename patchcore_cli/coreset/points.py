"""Choosing rows from a plain matrix."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from patchcore_cli.coreset import greedy
from patchcore_cli.coreset.matrix import Matrix, from_blocks
from patchcore_cli.coreset.process_group import ONE_PROCESS, ProcessGroup
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.torch_precision import enforce_float32

SKETCH_WIDTH = 128
DOUBLE_VALUES = 2**20  # A matrix this small is worked in float64, which is as quick.
BLOCK_ROWS = 2**14


def greedy_k_center(points: np.ndarray | Tensor, k: int, seed: int = 0) -> np.ndarray:
    """The numbers of `k` rows of (n, d) `points`, each the farthest from those before it.

    The first is random. A CUDA tensor is worked on its GPU, and anything else on the CPU.
    """
    device = str(points.device) if isinstance(points, Tensor) and points.is_cuda else "cpu"
    check_points(points, k)
    with enforce_float32():
        return greedy.select(centred(points, device), k, seed).rows


def check_points(points: np.ndarray | Tensor, k: int) -> None:
    if points.ndim != 2 or 0 in points.shape:
        raise PatchcoreError(
            f"points must be a matrix with a row each, not of shape {tuple(points.shape)}"
        )
    if not 1 <= k <= len(points):
        raise PatchcoreError(
            f"cannot choose {k} of {len(points)} points; choose 1 to {len(points)}"
        )


def centred(
    points: np.ndarray | Tensor,
    device: str,
    sketch: Tensor | None = None,
    group: ProcessGroup = ONE_PROCESS,
) -> Matrix:
    """This rank's share. Distances from norms and products cancel badly far from the origin."""
    dtype = torch.float64 if len(points) * points.shape[1] <= DOUBLE_VALUES else torch.float32
    mean = torch.stack([block.sum(0) for block in _doubles(points, device)]).sum(0) / len(points)

    def working_copy(block: Tensor) -> Tensor:
        block = (block - mean).to(dtype)
        block = block if sketch is None else block @ sketch.to(block)
        if not (4 * block.square().sum(1)).isfinite().all():
            raise PatchcoreError(
                "the points hold NaN, infinite or enormous values; remove those rows"
            )
        return block

    mine = group.part_of(points)
    shape = (len(mine), points.shape[1] if sketch is None else SKETCH_WIDTH)
    return from_blocks(map(working_copy, _doubles(mine, device)), shape, dtype, device)


def _doubles(points: np.ndarray | Tensor, device: str) -> Iterator[Tensor]:
    for start in range(0, len(points), BLOCK_ROWS):
        block = points[start : start + BLOCK_ROWS]
        if isinstance(block, np.ndarray):
            block = torch.from_numpy(block.astype(float))
        yield block.detach().to(device).double()  # In two steps, as MPS has no doubles.


def sketch_matrix(width: int, seed: int, axes: Tensor | None = None) -> Tensor | None:
    """A random (width, 128) projection that keeps distances on average; None for narrow points.

    Main axes of like variance turn with the least rounding. Given those (width, D) `axes`, the
    projection turns with them, so that two runtimes choose nearly the same bank.
    """
    if width <= SKETCH_WIDTH:
        return None
    random = torch.Generator().manual_seed(seed)
    noise = torch.randn(width if axes is None else axes.shape[1], SKETCH_WIDTH, generator=random)
    if axes is not None:
        noise = torch.nn.functional.normalize(axes) @ noise
    basis: Tensor = torch.linalg.qr(noise).Q
    return basis * float(np.sqrt(width / SKETCH_WIDTH))
