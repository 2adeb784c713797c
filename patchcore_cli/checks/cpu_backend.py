"""numpy's arrays, with the heavy work done by OpenVINO and faiss.

numpy's own products use half of what a recent CPU has, and would wake another pool of threads.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from patchcore_cli.checks.backend import Array, Backend, Searcher
from patchcore_cli.checks.cpu_search import FEWEST_ROWS, CpuSearch
from patchcore_cli.forking import limit_openmp_threads
from patchcore_cli.inference import Graph, has_bfloat16, ops, ov

SMALL = 2**18  # Multiplications for which a call into OpenVINO costs more than it saves.


class CpuBackend(Backend):
    def __init__(self) -> None:
        self._caller = threading.local()

    @contextmanager
    def threads(self, count: int) -> Iterator[None]:
        before, self._caller.threads = self._threads, count
        try:
            yield
        finally:
            self._caller.threads = before

    @property
    def _threads(self) -> int:
        return getattr(self._caller, "threads", 1)

    def array(self, values: Array) -> Array:
        if values.dtype != np.float16 or values.size < SMALL:
            return super().array(values)
        return WIDENING.run(self._threads, values.reshape(-1)).reshape(values.shape)

    def product(self, left: Array, right: Array) -> Array:
        if left.size * len(right) < SMALL or not left.dtype == right.dtype == np.float32:
            return super().product(left, right)
        return PRODUCT.run(self._threads, left, right)

    def searcher(self, rows: Array, is_rough: bool = False) -> Searcher:
        if len(rows) < FEWEST_ROWS:
            return super().searcher(rows)
        search = CpuSearch(rows, is_rough and has_bfloat16())
        return lambda queries, barred, count: search.run(queries, barred, count, self._threads)

    def nearest(self, queries: Array, rows: Array, norms: Array) -> tuple[Array, Array]:
        # faiss, torch and scikit-learn each carry an OpenMP, and faiss's can crash beside another.
        if sys.modules.get("torch") or sys.modules.get("sklearn") or np.isinf(norms).any():
            return super().nearest(queries, rows, norms)
        import faiss

        # Below this many query values faiss avoids BLAS. Its own figure makes a search of 20
        # patches three times slower.
        faiss.cvar.distance_compute_blas_threshold = 2048
        faiss.omp_set_num_threads(limit_openmp_threads(self._threads))
        squares, numbers = faiss.knn(queries, rows, 1)
        return squares[:, 0], numbers[:, 0]


def _widening() -> Any:
    halves = ops.parameter([-1], np.float16)
    return ov.Model([ops.convert(halves, np.float32)], [halves])


def _product() -> Any:
    left, right = (ops.parameter([-1, -1], np.float32) for _ in range(2))
    return ov.Model([ops.matmul(left, right, False, True)], [left, right])


WIDENING, PRODUCT = Graph.of(_widening), Graph.of(_product)
