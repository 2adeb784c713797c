"""`patchcore report`."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o
from patchcore_cli.text import counted


@o.sets(*o.JUDGING, "every", *o.HARDWARE)
def report(
    context: typer.Context,
    paths: o.Images,
    output: Annotated[Path, Option("--output", "-o", help="The page to write.")] = Path(
        "report.html"
    ),
    title: Annotated[str, Option(help="The page's heading.")] = "Inspection report",
    null: o.Null = False,
) -> None:
    """Write one HTML page of verdicts and pictures, to read and to review offline.

    Example: patchcore report today/ -o report.html
    """
    import patchcore_cli.analysis.cluster  # noqa: F401  (loaded first, so that faiss is not)
    from patchcore_cli.cli.listing import check_none_failed
    from patchcore_cli.detector import Detector
    from patchcore_cli.render.report import write_report

    images = inputs.discover_image_paths(paths, null)
    loaded, settings = inputs.open_model(context)
    command = f"patchcore update -m {_format_model_argument(context)} --labels labels.csv"
    with terminal.reporting() as progress:
        results = write_report(
            Detector(loaded, settings, len(images)),
            images,
            output,
            settings,
            title,
            command,
            progress,
        )
    flagged = sum(result.verdict == "anomaly" for result in results)
    terminal.say(f"wrote {output}: {counted(len(results), 'image')}, {flagged:,} flagged")
    check_none_failed(results)


def _format_model_argument(context: typer.Context) -> str:
    """Return the model path from --model, --config or PATCHCORE_MODEL as one shell argument."""
    config = inputs.settings(context)
    path = inputs.model_path(config)
    if os.name == "nt":
        return subprocess.list2cmdline([path])
    # load_config expands `~`. Restore it, so that a shared report omits the home directory.
    home_directory = os.path.expanduser("~")
    if config.model and not context.params["model"] and path.is_relative_to(home_directory):
        return "~/" + _quote_posix_argument(str(path.relative_to(home_directory)))
    return _quote_posix_argument(str(path))


def _quote_posix_argument(argument: str) -> str:
    """Quote `argument`, with $'\\xNN' escapes if it has characters that HTML cannot display."""
    if argument.isprintable():
        return shlex.quote(argument)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(argument)) + "'"
