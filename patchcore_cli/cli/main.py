"""The commands by name, and the one place that picks the exit code."""

import os
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from patchcore_cli.cli import terminal
from patchcore_cli.cli.parsing import Command
from patchcore_cli.errors import PatchcoreError, first_line

app = typer.Typer(
    name="patchcore",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
PANELS = {
    "The main job": ("fit", "score", "heatmap", "info", "demo"),
    "Fit in steps": ("extract", "subsample"),
    "On the line": ("serve", "watch"),
    "Measure and improve": ("evaluate", "audit", "update", "report", "export"),
    "Kinds of defect": ("cluster", "label"),
}
for panel, names in PANELS.items():
    for name in names:
        command = getattr(import_module(f"patchcore_cli.cli.{name}"), name)
        app.command(cls=Command, rich_help_panel=panel)(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        terminal.emit(f"patchcore {version('patchcore-cli')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Learn from photos of good parts, then say whether a new one is defective, and where.

    Example: patchcore fit --data good/ && patchcore score new.png
    """


def run(arguments: list[str] | None = None) -> int:
    """Without `arguments`, Typer takes the process's own, and on Windows expands wildcards."""
    try:
        if sys.stdout is None:
            raise PatchcoreError("stdout is closed; to drop the output, send it to the null device")
        with terminal.notices():
            app(arguments, prog_name="patchcore")
    except SystemExit as stop:
        # Typer's 1 means an abort, which here would read as "anomaly".
        return int(stop.code or 0) if stop.code in (None, 0, 130) else 2
    except terminal.Flagged:
        return 1
    except terminal.PipeClosed:
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("PATCHCORE_DEBUG"):
            traceback.print_exc()
        with suppress(OSError):
            terminal.say(f"error: {_explain(error)}")
        return 2
    return 0


def _explain(error: Exception) -> str:
    if isinstance(error, PatchcoreError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"this needs {error.name}, which the small install lacks; install without --no-deps"
    if isinstance(error, MemoryError):
        return "out of memory; use fewer --threads or smaller images"
    if isinstance(error, OSError):
        return f"{error.filename}: {first_line(error)}" if error.filename else first_line(error)
    return f"{type(error).__name__}: {first_line(error)}; PATCHCORE_DEBUG=1 gives the traceback"
