"""Each query's few nearest rows, as one graph in OpenVINO."""

from functools import cache
from typing import Any

import numpy as np

from patchcore_cli.checks.backend import SET
from patchcore_cli.inference import Graph, ops, ov

FEWEST_ROWS = 9 * SET  # There must be a set of rows for each neighbour that is asked for.
CACHED = 3 * 2**19  # Distances that fit in a CPU's cache.
FAR = 1e30


class CpuSearch:
    """With the norms as further columns, one product gives the squared distances, negated.

    A row r becomes (r, |r|² in two parts, 1, 0), and a query q becomes (2q, -1, -1, -|q|², 0). In
    bfloat16 the distances are then those between the rounded points. Had the norms been added
    afterwards, their rounding would drown the distances.
    """

    def __init__(self, rows: np.ndarray, is_halved: bool) -> None:
        self._count, self._is_halved = len(rows), is_halved
        rows = self._rounded(rows)
        norms = np.einsum("kd,kd->k", rows, rows)
        padded = np.zeros((-(-len(rows) // SET) * SET, rows.shape[1] + 4), np.float32)
        padded[: len(rows), :-4], padded[len(rows) :, -4], padded[:, -2] = rows, FAR, 1
        padded[: len(rows), -4] = high = self._rounded(norms)
        padded[: len(rows), -3] = norms - high
        self._rows, self._far = self._packed(padded), self._packed(np.array([FAR], np.float32))

    def run(self, queries: np.ndarray, barred: np.ndarray, count: int, threads: int) -> np.ndarray:
        """See `Searcher`."""
        rows = self._rows.copy() if len(barred) else self._rows
        rows[barred, -4] = self._far
        kind = ov.Type.bf16 if self._is_halved else ov.Type.f32
        right, step = ov.Tensor(rows, rows.shape, kind), max(16, CACHED // len(rows) // 16 * 16)
        left = np.zeros((len(queries), rows.shape[1]), np.float32)
        queries = self._rounded(queries)
        left[:, :-4], left[:, -4:-2] = 2 * queries, -1
        left[:, -2] = -np.einsum("qd,qd->q", queries, queries)
        found = [
            _graph(count, self._is_halved).run(threads, left[start : start + step], right).T
            for start in range(0, len(queries), step)
        ]
        return np.concatenate(found).astype(np.int64).clip(0, self._count - 1)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        """numpy has no bfloat16, which is the upper half of a float32."""
        if not self._is_halved:
            return values
        return ((values.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)

    def _packed(self, values: np.ndarray) -> np.ndarray:
        return (values.view(np.uint32) >> 16).astype(np.uint16) if self._is_halved else values


@cache
def _graph(count: int, is_halved: bool) -> Graph:
    return Graph.of(_greatest_products, count, SET, is_halved, bfloat16=is_halved)


def _greatest_products(count: int, size: int, is_halved: bool) -> Any:
    """(count, queries): the numbers of those rows, by sets of that `size`, as `Backend._least`."""
    queries = ops.parameter([-1, -1], np.float32)
    rows = ops.parameter([-1, -1], ov.Type.bf16 if is_halved else ov.Type.f32)
    values = ops.matmul(rows, ops.convert(queries, rows.get_element_type()), False, True)
    shape = ops.concat([np.array([size, -1]), ops.gather(ops.shape_of(values), [1], 0)], 0)
    maxima = ops.reduce_max(ops.reshape(values, shape, False), [0])  # (sets, queries)
    best = ops.topk(maxima, count, 0, "max", "none").output(1)
    sets = ops.gather(ops.shape_of(maxima, "i32"), 0, 0)
    strides = ops.multiply(sets, np.arange(size, dtype=np.int32)[:, None, None])
    members = ops.reshape(ops.add(best, strides), [size * count, -1], False)
    among = ops.topk(ops.gather_elements(values, members, 0), count, 0, "max", "value").output(1)
    return ov.Model([ops.gather_elements(members, among, 0)], [queries, rows])
