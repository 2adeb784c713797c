"""Make torch compute float32 operations in float32, whatever the host program has configured."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def enforce_float32() -> Iterator[None]:
    """Disable autocast in the calling thread, and TF32 and bfloat16 kernels in the process."""
    with (
        _override.activate(),
        torch.autocast("cuda", enabled=False),
        torch.autocast("cpu", enabled=False),
    ):
        yield


class _SharedOverride:
    """torch's flags are process-wide, so the last of the concurrent users restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._restoration = ExitStack()

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self._lock:
            if not self._user_count:
                _override_flags(self._restoration)
            self._user_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._restoration.close()


def _override_flags(restoration: ExitStack) -> None:
    """Set both the per-operator flags and the legacy flags: torch raises if they disagree."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    operators = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)
    # Any assignment to `cudnn.allow_tf32`, as in `torch.export`, makes cuDNN's operators inherit.
    for scope in (*operators, cudnn):
        restoration.callback(_restore_precision, scope, scope.fp32_precision)
        scope.fp32_precision = "ieee"
    restoration.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    try:
        allows_tf32 = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with the per-operator flags, so it is true.
        allows_tf32 = True
    restoration.callback(setattr, cudnn, "allow_tf32", allows_tf32)
    cudnn.allow_tf32 = False


def _restore_precision(scope: Any, precision: str) -> None:
    """The getter resolves inheritance, so inherit again if that gives the same `precision`."""
    scope.fp32_precision = "none"
    if scope.fp32_precision != precision:
        scope.fp32_precision = precision


_override = _SharedOverride()
