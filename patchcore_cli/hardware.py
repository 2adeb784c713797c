"""Which device to compute on, and with how many threads. Finds out without importing torch."""

import ctypes
import logging
import math
import os
import sys
import warnings
from pathlib import Path

from patchcore_cli.errors import PatchcoreError, first_line
from patchcore_cli.forking import ProcessOwner

log = logging.getLogger(__name__)

CGROUP = Path("/sys/fs/cgroup")
QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # v2, v1

_cuda_owner = ProcessOwner()


def thread_count(asked: int | None) -> int:
    """`asked`, or else the cores we may run on, within a container's CPU quota."""
    if asked:
        return asked
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for names in QUOTA_FILES:
        if (CGROUP / names[0]).exists():
            quota, period = " ".join((CGROUP / name).read_text() for name in names).split()
            if quota.isdigit():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def gpu_count() -> int:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def choose_device(asked: str) -> str:
    """Turn `auto`, `cpu` or `cuda` into a torch device name. Loads torch only if there is a GPU."""
    problem = "no GPU was found"
    if asked != "cpu":
        check_cuda_process()
    if asked != "cpu" and (count := gpu_count()):
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % count}"
        try:
            _try_out(device)
        except Exception as error:  # No torch, a CPU build, an old driver or card, or no memory.
            problem = f"the GPU cannot be used ({first_line(error)})"
        else:
            _cuda_owner.claim()
            return device
        if asked == "auto":
            log.warning("staying on the CPU: %s", problem)
    if asked == "cuda":
        raise PatchcoreError(f"--device cuda: {problem}; use --device cpu")
    return "cpu"


def check_cuda_process() -> None:
    """Raise if this process was forked from one that had selected a GPU."""
    if _cuda_owner.is_inherited:
        raise PatchcoreError(
            "CUDA cannot be used in a process that was forked after CUDA was initialized; "
            'use the multiprocessing start method "spawn", or device="cpu"'
        )


def uses_gpu_code(device: object) -> bool:
    """Whether to run as on a GPU: the network in torch, and searches in full."""
    runtime = os.environ.get("PATCHCORE_RUNTIME")
    if runtime not in (None, "", "torch"):
        raise PatchcoreError(f"PATCHCORE_RUNTIME is {runtime}; set it to torch, or unset it")
    return str(device) != "cpu" or runtime == "torch"


def _try_out(device: str) -> None:
    """`torch.cuda.is_available()` is true even of cards that torch has no kernels for."""
    import torch

    with warnings.catch_warnings(action="ignore"):
        ones = torch.ones(1, 1, 8, 8, device=device)
        torch.conv2d(ones @ ones, ones).item()
