"""The arrays that checks compute with: numpy's on a CPU, and torch's on a GPU or in an export."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from patchcore_cli.hardware import uses_gpu_code

Array = Any
Searcher = Callable[[Array, np.ndarray, int], Array]
"""From queries, the numbers of rows to pass over and a count, to (queries, count) nearest rows."""
T = TypeVar("T")

BLOCK = 2**22  # Distances held at once.
SET = 32
TINY = 1e-6  # Keeps a divisor from 0. An export would drop a much smaller one as 0.


class Backend:
    """Plain numpy. `xp` has the functions that numpy and torch spell alike; the rest are here."""

    xp: Any = np
    device = "cpu"
    prunes = True
    """Whether it pays to work out which distances need not be computed."""

    def array(self, values: Array) -> Array:
        """Half floats are widened."""
        return values.astype(np.float32) if values.dtype == np.float16 else values

    def numpy(self, values: Array) -> np.ndarray:
        return np.asarray(values)

    def load(self, record: T) -> T:
        """A dataclass with its arrays on this backend."""
        old: Any = record
        values = {field.name: getattr(old, field.name) for field in fields(old)}
        arrays = {k: self.array(v) for k, v in values.items() if isinstance(v, np.ndarray)}
        return replace(old, **arrays)

    def threads(self, count: int) -> AbstractContextManager[None]:
        """The number of threads that the calling thread's arithmetic may use."""
        return nullcontext()

    def product(self, left: Array, right: Array) -> Array:
        """left @ right.T, for large matrices."""
        return left @ right.T

    def squares(self, vectors: Array) -> Array:
        """Their squared lengths, along the last axis."""
        return np.einsum("...d,...d->...", vectors, vectors)

    def lengths(self, vectors: Array) -> Array:
        return self.xp.sqrt(self.squares(vectors))

    def take(self, rows: Array, numbers: Array) -> Array:
        """rows[numbers], for a matrix."""
        return rows.take(numbers, 0)

    def topk(self, values: Array, count: int) -> tuple[Array, Array]:
        """The largest along the last axis, in falling order, and their places."""
        some = np.argpartition(-values, min(count, values.shape[-1]) - 1, axis=-1)[..., :count]
        places = self.gather(some, np.argsort(-self.gather(values, some), axis=-1))
        return self.gather(values, places), places

    def gather(self, values: Array, places: Array) -> Array:
        """Along the last axis."""
        return np.take_along_axis(values, places, -1)

    def nearest(self, queries: Array, rows: Array, norms: Array) -> tuple[Array, Array]:
        """Each query's squared distance to its nearest row, and that row's number.

        `norms` are the rows' squared lengths, or infinite for a row that must not be found.
        """
        xp = self.xp
        found = []
        for block in self._partial_squares(queries, rows, norms):
            places = xp.argmin(block, 1)
            found.append((self.gather(block, places[:, None])[:, 0], places))
        least, numbers = map(xp.concatenate, zip(*found, strict=True))
        return xp.clip(least + self.squares(queries), 0, None), numbers

    def searcher(self, rows: Array, is_rough: bool = False) -> Searcher:
        """If it `is_rough`, it may round the points and their distances to bfloat16."""
        norms = self.squares(rows)

        def search(queries: Array, barred: np.ndarray, count: int) -> Array:
            blocks = self._partial_squares(queries, rows, self.barring(norms, barred))
            return self.xp.concatenate([self._least(block, count) for block in blocks])

        return search

    def barring(self, norms: Array, barred: np.ndarray) -> Array:
        """Infinite at those places."""
        if not len(barred):
            return norms
        return self.xp.where(self.array(np.isin(np.arange(len(norms)), barred)), np.inf, norms)

    def _partial_squares(self, queries: Array, rows: Array, norms: Array) -> Iterator[Array]:
        """Squared distances less the queries' own norms, a block of queries at a time."""
        step = max(1, BLOCK // len(rows))
        for start in range(0, len(queries), step):
            block = self.product(-2 * queries[start : start + step], rows)
            block += norms
            yield block

    def _least(self, values: Array, count: int) -> Array:
        """The least values lie in the sets with the least minima, and minima are quick to find."""
        sets = values.shape[1] // SET
        if sets < 2 * count:
            return self.topk(-values, count)[1]
        best = self.topk(-self.xp.amin(values[:, : SET * sets].reshape(-1, SET, sets), 1), count)[1]
        members = (best[:, None] + self.array(sets * np.arange(SET)[:, None])).reshape(
            len(best), -1
        )
        rest = 0 * best[:, :1] + self.array(np.arange(SET * sets, values.shape[1]))
        places = self.xp.concatenate([members, rest], 1)
        return self.gather(places, self.topk(-self.gather(values, places), count)[1])


def backend_for(device: str) -> Backend:
    if uses_gpu_code(device):
        from patchcore_cli.checks.torch_backend import TorchBackend

        return TorchBackend(device)
    from patchcore_cli.checks.cpu_backend import CpuBackend

    return CpuBackend()
