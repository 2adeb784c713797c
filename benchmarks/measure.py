"""Clocks, and bottle saved as PNG, for the benchmarks."""

import compileall
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image

import patchcore_cli
from patchcore_cli.hardware import thread_count

WORK = Path(__file__).parent / ".work"
PATCHCORE = str(Path(sys.executable).with_name("patchcore"))
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}  # Holds OpenVINO to it.

WORK.mkdir(exist_ok=True)
# As pip does for an installed package; an editable one may be compiled anew at every start.
compileall.compile_dir(Path(patchcore_cli.__file__).parent, quiet=1)


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def process(*command: object, stdin: bytes = b"") -> tuple[float, float]:
    """A new process's seconds and peak resident gigabytes. Exit code 1 is a verdict."""
    (WORK / "stdin").write_bytes(stdin)
    start = time.perf_counter()
    with (WORK / "stdin").open() as source:
        child = subprocess.Popen(list(map(str, command)), stdin=source, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in ((0, 1) if command[1] == "score" else (0,)):
        raise SystemExit(f"{command} exited {child.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def cold(*command: object, repeats: int = 5) -> float:
    return statistics.median(process(*command)[0] for _ in range(repeats))


def bottle_as_png() -> Path:
    """MVTec ships PNG, which is slower to decode than JPEG."""
    source = Path(os.environ["PATCHCORE_DATA"], "mvtec/bottle")
    for path in source.rglob("*.[jp][pn]g"):
        target = WORK / "bottle" / path.relative_to(source).with_suffix(".png")
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            Image.open(path).save(target)
    return WORK / "bottle"


def print_cpu() -> None:
    facts = Path("/proc/cpuinfo").read_text()
    name, flags = (re.search(rf"{key}\s*: (.*)", facts) for key in ("model name", "flags"))
    known = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "amx_bf16")
    sets = [each for each in known if flags and each in flags[1].split()]
    row(name[1] if name else platform.machine(), f"{thread_count(None)} cores", " ".join(sets))


def row(*cells: object) -> None:
    texts = (
        f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else str(cell) for cell in cells
    )
    print("|", " | ".join(texts), "|", flush=True)
