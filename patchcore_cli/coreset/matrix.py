"""A matrix that need not fit in memory."""

import math
import weakref
from collections.abc import Iterable, Iterator
from mmap import mmap
from tempfile import TemporaryFile
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from patchcore_cli.cache import cache_folder, check_space

IN_MEMORY_BYTES = 2**28
WINDOW_BYTES = 2**26  # Of the file, mapped at once.

Matrix: TypeAlias = "Tensor | FileMatrix"


def empty_matrix(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Matrix:
    """A large one for the CPU lies on the disk."""
    if device == "cpu" and math.prod(shape) * dtype.itemsize > IN_MEMORY_BYTES:
        return FileMatrix(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def from_blocks(
    blocks: Iterable[Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: str
) -> Matrix:
    """The `blocks`, one below the other."""
    matrix, done = empty_matrix(shape, dtype, device), 0
    for block in blocks:
        matrix[done : done + len(block)] = block
        done += len(block)
    return matrix


def in_memory(matrix: Matrix, rows: Tensor) -> tuple[Tensor, Tensor]:
    """A tensor in memory that holds those `rows`, and their places in it."""
    return (matrix, rows) if isinstance(matrix, Tensor) else (matrix[rows], torch.arange(len(rows)))


def blocks_of(matrix: Matrix, rows: int) -> Iterator[Tensor]:
    return (matrix[start : start + rows] for start in range(0, len(matrix), rows))


class FileMatrix:
    """Rows in a nameless file. Each read maps it anew, so no page stays in the process's memory."""

    device = torch.device("cpu")

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype
        size = math.prod(shape) * dtype.itemsize
        self._window = math.ceil(WINDOW_BYTES * shape[0] / size)
        check_space(cache_folder(), size)
        self._file = TemporaryFile(dir=cache_folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size)
        self._row_bytes = size // shape[0]

    def __len__(self) -> int:
        return self.shape[0]

    def __setitem__(self, rows: slice, block: Tensor) -> None:
        """Not through a map, which would crash the process on a full disk."""
        self._file.seek(rows.start * self._row_bytes)
        self._file.write(block.contiguous().numpy().data)
        self._file.flush()

    def __getitem__(self, rows: slice | Tensor | np.ndarray) -> Tensor:
        """A slice is a view of the file. Row numbers give a copy."""
        if isinstance(rows, slice):
            return self._mapped()[rows]
        rows = torch.as_tensor(rows)
        found = torch.empty(len(rows), *self.shape[1:], dtype=self.dtype)
        windows = rows // self._window
        for window in windows.unique():
            found[windows == window] = self._mapped().index_select(0, rows[windows == window])
        return found

    def _mapped(self) -> Tensor:
        return torch.frombuffer(mmap(self._file.fileno(), 0), dtype=self.dtype).view(self.shape)
