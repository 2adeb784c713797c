"""`patchcore serve`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from patchcore_cli.cli import inputs
from patchcore_cli.cli import options as o
from patchcore_cli.hardware import thread_count


@o.sets("threshold", "false_alarm_rate", *o.HARDWARE)
def serve(
    context: typer.Context,
    models: Annotated[
        list[Path] | None,
        Option(
            "--model", "-m", help="One or more; by default $PATCHCORE_MODEL, or model.patchcore."
        ),
    ] = None,
    host: Annotated[
        str, Option(help="Any but this machine's loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    token: Annotated[
        str | None,
        Option(
            envvar="PATCHCORE_TOKEN",
            help="What clients must send. Better set $PATCHCORE_TOKEN, which others cannot see.",
        ),
    ] = None,
) -> None:
    """Judge the frames that other programs send over HTTP, and show them on a live page.

    Example: patchcore serve -m model.patchcore --port 8000
    """
    from patchcore_cli.service import server

    settings = inputs.settings(context)
    # The server finishes its work on this signal, and then raises it again.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    server.serve(
        models or [inputs.model_path(settings)],
        lambda path: inputs.open_detector(context, None, path),
        (host, port),
        token and token.strip(),
        thread_count(settings.threads),
    )
