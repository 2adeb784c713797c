"""torch's tensors, on any device."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from patchcore_cli.checks.backend import Array, Backend, Searcher
from patchcore_cli.coreset import distances
from patchcore_cli.forking import limit_openmp_threads
from patchcore_cli.hardware import uses_gpu_code
from patchcore_cli.torch_precision import enforce_float32


class TorchBackend(Backend):
    xp = torch

    def __init__(self, device: str) -> None:
        self.device = device
        self.prunes = not uses_gpu_code(device)

    def array(self, values: Array) -> Array:
        tensor = torch.tensor(values) if isinstance(values, np.ndarray) else values
        tensor = tensor.to(self.device)
        return tensor.float() if tensor.dtype == torch.float16 else tensor

    def numpy(self, values: Array) -> np.ndarray:
        return values.cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)

    @contextmanager
    def threads(self, count: int) -> Iterator[None]:
        """All arithmetic of a fit and of the checks runs in this context, so it sets precision."""
        before = torch.get_num_threads()
        torch.set_num_threads(limit_openmp_threads(count))
        try:
            with enforce_float32():
                yield
        finally:
            torch.set_num_threads(before)

    def squares(self, vectors: Array) -> Array:
        return torch.linalg.vector_norm(vectors, dim=-1).square()

    def take(self, rows: Array, numbers: Array) -> Array:
        return torch.nn.functional.embedding(numbers, rows)

    def topk(self, values: Array, count: int) -> tuple[Array, Array]:
        return values.topk(min(count, values.shape[-1]))

    def gather(self, values: Array, places: Array) -> Array:
        return values.gather(-1, places)

    def _partial_squares(self, queries: Array, rows: Array, norms: Array) -> Iterator[Array]:
        return distances.partial_squares(queries, rows, norms)

    def nearest(self, queries: Array, rows: Array, norms: Array) -> tuple[Array, Array]:
        return distances.nearest(queries, rows, norms)


class CpuTorchBackend(TorchBackend):
    """For a fit on a CPU, where `CpuBackend` has the faster products."""

    def __init__(self) -> None:
        from patchcore_cli.checks.cpu_backend import CpuBackend

        super().__init__("cpu")
        self._cpu = CpuBackend()

    def product(self, left: Array, right: Array) -> Array:
        with self._cpu.threads(torch.get_num_threads()):
            return torch.from_numpy(self._cpu.product(left.numpy(), right.numpy()))

    def searcher(self, rows: Array, is_rough: bool = False) -> Searcher:
        on_arrays = self._cpu.searcher(rows.numpy(), is_rough)

        def search(queries: Array, barred: np.ndarray, count: int) -> Array:
            with self._cpu.threads(torch.get_num_threads()):
                return torch.from_numpy(on_arrays(queries.numpy(), barred, count))

        return search

    def nearest(self, queries: Array, rows: Array, norms: Array) -> tuple[Array, Array]:
        with self._cpu.threads(torch.get_num_threads()):
            squares, numbers = self._cpu.nearest(queries.numpy(), rows.numpy(), norms.numpy())
        return torch.from_numpy(squares), torch.from_numpy(numbers)
