"""Recording a function's kernels once as a CUDA graph, and replaying them for each image.

One image takes hundreds of small kernels, and Python needs longer to start each than it runs.
"""

import gc
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from patchcore_cli.errors import PatchcoreError

STREAMS = 4  # Images at once, since a small one leaves most of a GPU idle.
STREAM_CELLS = 16_384  # Patches that keep it busy.

Work = Callable[..., Sequence[Tensor]]
_capturing = threading.Lock()


class Replayed:
    """`work`, for any number of threads. Its arguments must keep their shapes and types.

    It may not branch on their values, nor read a tensor back to the host.
    """

    def __init__(self, work: Work, device: str, cells: int, threads: int) -> None:
        self._work, self._device = work, device
        self._streams = int(np.clip(STREAM_CELLS // cells, 1, min(STREAMS, threads)))
        self._constants = _Constants(device)
        self._graphs: list[_Graph] = []
        self._turns = itertools.count()

    def __call__(self, *arrays: np.ndarray | Tensor) -> Sequence[Tensor]:
        inputs = [torch.tensor(a) if isinstance(a, np.ndarray) else a for a in arrays]
        if self._device == "cpu":
            return self._work(*inputs)
        try:
            graphs = self._graphs or self._captured(inputs)
            return graphs[next(self._turns) % len(graphs)].replay(inputs)
        except torch.OutOfMemoryError:
            raise PatchcoreError("the GPU is out of memory; use --device cpu") from None

    def _captured(self, inputs: Sequence[Tensor]) -> list["_Graph"]:
        def work(*tensors: Tensor) -> Sequence[Tensor]:
            with self._constants:
                return self._work(*tensors)

        with _capturing:
            if not self._graphs:
                there = [each.to(self._device) for each in inputs]
                work(*there)  # The libraries set themselves up, and the constants are copied.
                streams = (_stream(self._device, number) for number in range(self._streams))
                self._graphs = [stream.capture(work, there) for stream in streams]
        return self._graphs


class _Constants(TorchFunctionMode):
    """A graph cannot copy from the host, so the arrays that it needs are kept on the GPU."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device
        self._known: dict[tuple[object, ...], Tensor] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is Tensor.to and args[0].is_cpu:
            args = self._kept(args[0].numpy()), *args[1:]
        elif function is Tensor.__getitem__ and isinstance(args[1], np.ndarray):
            args = args[0], self._kept(args[1])
        return function(*args, **(kwargs or {}))

    def _kept(self, values: np.ndarray) -> Tensor:
        key = values.dtype, values.shape, values.tobytes()
        if key not in self._known:
            self._known[key] = torch.tensor(values).to(self._device)
        return self._known[key]


class _Stream:
    """Its graphs take turns, and share one pool of memory for as long as the process lives.

    They also share cuBLAS's workspace, which torch frees with any one of them (pytorch#193402).
    In this pool, that memory can only become another of these graphs' scratch.
    """

    def __init__(self, device: str) -> None:
        self._device, self._turn = device, threading.Lock()
        self._stream = torch.cuda.Stream(device, priority=-1)  # Not one that other code gets.
        self._pool = torch.cuda.graph_pool_handle()
        self._keeps_pool = self.capture(lambda x: [-x], [torch.zeros(1).to(device)])

    @contextmanager
    def taken(self) -> Iterator[None]:
        """Its work follows what the caller has queued, and is done when this ends."""
        with self._turn:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(self._stream):
                yield
            self._stream.synchronize()

    def capture(self, work: Work, examples: Sequence[Tensor]) -> "_Graph":
        graph, inputs = torch.cuda.CUDAGraph(), [each.clone() for each in examples]
        with self.taken(), _no_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = work(*inputs)
            finally:
                graph.capture_end()
        return _Graph(self, graph, inputs, outputs)


_stream: Callable[[str, int], _Stream] = cache(lambda device, _: _Stream(device))


@dataclass(frozen=True)
class _Graph:
    stream: _Stream
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        results = [torch.empty_like(each) for each in self.outputs]  # On the caller's stream.
        with self.stream.taken():
            for place, given in zip(self.inputs, inputs, strict=True):
                place.copy_(given, non_blocking=True)
            self.graph.replay()
            for result, output in zip(results, self.outputs, strict=True):
                result.copy_(output)
        return results


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an old graph would spoil the capture of a new one."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
