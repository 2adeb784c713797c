"""The entry point: settings for the whole process, made before any library loads."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn


def main() -> NoReturn:
    interrupts: list[int] = []

    def interrupt(number: int, _: object) -> None:
        interrupts.append(number)  # A library that is loading may turn it into another error.
        raise KeyboardInterrupt

    code = 2
    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, interrupt)
        code = _run()
        with suppress(OSError, AttributeError):
            sys.stdout.flush()
    except BaseException:
        if not interrupts:
            sys.excepthook(*sys.exc_info())
    os._exit(130 if interrupts else code)  # Unloading the libraries takes longer than a score.


def _run() -> int:
    # Our own threads fill the cores, so the libraries' must not spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    gc.set_threshold(50_000)  # Imports make many objects and no garbage.
    sys.setswitchinterval(0.0005)  # A decoder needs the interpreter briefly, but often.
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    from patchcore_cli.cli.main import run

    return run()


if __name__ == "__main__":
    main()
