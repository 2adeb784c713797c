"""Running a graph in OpenVINO, on all the cores or on one core for each caller."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

import numpy as np

from patchcore_cli.cache import cached
from patchcore_cli.forking import fork_guard

# OpenVINO's model converter sends telemetry as it is imported. It is optional, so it is kept out.
CONVERTER = "openvino.tools.ovc"
_is_kept_out = sys.modules.setdefault(CONVERTER, None) is None  # type: ignore[arg-type]
try:
    import openvino
    import openvino.opset13
finally:
    if _is_kept_out:
        del sys.modules[CONVERTER]

ABILITIES = "OPTIMIZATION_CAPABILITIES"

ov: Any = openvino
ops: Any = openvino.opset13

_active_graphs: WeakSet["Graph"] = WeakSet()


@cache
def _core() -> Any:
    return ov.Core()


@cache
def has_bfloat16() -> bool:
    """OpenVINO lists it even where oneDNN is held to fewer instructions, and then fails."""
    is_held = {"ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"} & set(os.environ)
    with fork_guard.defer_fork(is_nested=True):
        return "BF16" in _core().get_property("CPU", ABILITIES) and not is_held


class Graph:
    """Safe to share between threads.

    Callers that overlap get a compiled copy each. One copy with a stream for each would hand the
    work to other threads and back, which leaves the cores idle for a seventh of the time.
    """

    def __init__(self, build: Callable[[], Any], key: str, bfloat16: bool = False) -> None:
        """The compiled graph is cached under `key`, which covers all that `build` depends on.

        `bfloat16` allows that precision on a CPU that has it.
        """
        self._build, self._bfloat16, self._key = build, bfloat16, key
        self._idle: dict[int, SimpleQueue[Any]] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, build: Callable[..., Any], *arguments: object, bfloat16: bool = False) -> "Graph":
        """For a graph that depends only on those `arguments`, and on the file that has `build`."""
        source = Path(build.__code__.co_filename).read_bytes()
        return cls(partial(build, *arguments), repr([source, build.__name__, arguments]), bfloat16)

    def run(self, threads: int, *inputs: np.ndarray) -> np.ndarray:
        with fork_guard.defer_fork(is_nested=True):
            return self._run_request(threads, inputs)

    def release_requests(self) -> None:
        """Free the compiled copies. The next `run` imports the exported graph again."""
        self._idle.clear()

    def _run_request(self, threads: int, inputs: tuple[np.ndarray, ...]) -> np.ndarray:
        idle = self._idle.setdefault(threads, SimpleQueue())
        try:
            request = idle.get_nowait()
        except Empty:
            _active_graphs.add(self)
            request = self._compile(threads).create_infer_request()
        output = request.infer(inputs, share_inputs=True)[0]
        idle.put(request)
        return output

    def _compile(self, threads: int) -> Any:
        with self._lock:
            exported = self._exported
        try:
            return _core().import_model(exported, "CPU", self._settings(threads))
        except RuntimeError:  # It was cached where OpenVINO could use other instructions.
            return _core().compile_model(self._build(), "CPU", self._settings(threads))

    @cached_property
    def _exported(self) -> Any:
        def export() -> bytes:
            compiled = _core().compile_model(self._build(), "CPU", self._settings(1))
            return compiled.export_model().getvalue()

        cpu = [_core().get_property("CPU", fact) for fact in ("FULL_DEVICE_NAME", ABILITIES)]
        key = repr([self._key, ov.__version__, cpu, self._settings(1)])
        return ov.Tensor(cached("compiled", key.encode(), export), shared_memory=True)

    def _settings(self, threads: int) -> dict[str, Any]:
        return {
            "INFERENCE_PRECISION_HINT": "bf16" if self._bfloat16 and has_bfloat16() else "f32",
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": "1",
            "ENABLE_CPU_PINNING": False,  # Other threads and programs use the cores too.
            "ENABLE_HYPER_THREADING": True,
        }


def _stop_runtime() -> None:
    """Join OpenVINO's threads. A forked child would queue work for them and wait forever."""
    if _core.cache_info().currsize:
        for graph in _active_graphs:
            graph.release_requests()
        _core().set_property({"FORCE_TBB_TERMINATE": True})
        _core.cache_clear()


fork_guard.add_cleanup(_stop_runtime)
