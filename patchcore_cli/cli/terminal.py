"""Data to stdout; messages and progress to stderr."""

import json
import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from patchcore_cli.progress import Progress, silent
from patchcore_cli.text import printable

COLOURS = {"ok": "green", "anomaly": "bold red", "error": "yellow"}
SHARES = re.compile("auroc|aupro|precision|recall|rate$")  # Facts that a table gives in percent.


class Flagged(Exception):
    """The command finished, and found an anomaly or missed a required figure."""


class PipeClosed(Exception):
    """Nobody reads our output any more."""


def emit(line: str) -> None:
    try:
        sys.stdout.buffer.write(line.encode(errors="backslashreplace") + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        raise PipeClosed from None


def emit_json(value: object) -> None:
    emit(json.dumps(value, indent=2, allow_nan=False))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def coloured(text: str, style: str) -> str:
    from rich.text import Text

    return _render(Text(text, style))


def table(rows: Sequence[Sequence[object]], header: Sequence[str] = ()) -> None:
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Column(Text(printable(name)), overflow="fold") for name in header or [""] * len(rows[0])
    ]
    grid = Table(*columns, box=None, pad_edge=False, show_header=bool(header))
    for row in rows:
        grid.add_row(*(Text(printable(cell_text(cell))) for cell in row))
    emit("\n".join(line.rstrip() for line in _render(grid).splitlines()))


def show_facts(facts: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        emit_json(facts)
        return
    rows: list[tuple[str, object]] = []
    for key, value in facts.items():
        show = percent if SHARES.search(key) else cell_text
        if isinstance(value, dict):
            items = [f"{show(item):6} {name}" for name, item in value.items()]
        else:
            items = list(map(show, value if isinstance(value, list) else [value])) or ["none"]
        label = re.sub("auroc|aupro", lambda word: word[0].upper(), key.replace("_", " "))
        rows += [("" if index else label, item) for index, item in enumerate(items)]
    table(rows)


def percent(share: Any) -> str:
    return "-" if share is None else f"{share:.{2 if 0 < share < 0.01 else 1}%}"


def cell_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"
    if isinstance(value, dict):
        return ", ".join(f"{key} {cell_text(item)}" for key, item in value.items())
    if isinstance(value, tuple | list):
        return " ".join(map(cell_text, value))
    return "-" if value is None else str(value)


@contextmanager
def notices() -> Iterator[None]:
    """Show what the library logs."""
    logger, handler = logging.getLogger("patchcore_cli"), _Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def reporting(bars: bool = True) -> AbstractContextManager[Progress]:
    """On a terminal, a bar with the time left."""
    return _bar() if bars and sys.stderr.isatty() else nullcontext(silent)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


@contextmanager
def _bar() -> Iterator[Progress]:
    import rich.progress as bars
    from rich.console import Console

    columns = (
        "{task.description}",
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as display:
        task = display.add_task("Starting", total=None)

        def progress(stage: str, done: int, total: int) -> None:
            if done == 0:
                display.reset(task, total=total, description=stage)
            display.update(task, completed=done)

        yield progress


def _render(thing: Any) -> str:
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as capture:
        console.print(thing, end="")
    return capture.get()
