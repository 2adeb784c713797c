"""`patchcore watch`."""

import signal
import threading
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from patchcore_cli.cli import inputs
from patchcore_cli.cli import options as o
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.hardware import thread_count


@o.sets(*o.JUDGING, "every", *o.HARDWARE)
def watch(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the images arrive.")],
    move_to: Annotated[
        Path | None,
        Option(metavar="DIR", help="Move each image into DIR/ok, DIR/anomaly or DIR/error."),
    ] = None,
    settle: Annotated[
        float, Option(min=0.05, max=600, metavar="SECONDS", help="How long a file must rest.")
    ] = 0.3,
    style: o.ListFormat = None,
) -> None:
    """Give a verdict on each image that arrives in a folder, until stopped.

    Example: patchcore watch inbox --move-to sorted
    """
    from patchcore_cli.cli.listing import print_results
    from patchcore_cli.service.live_model import LiveModel
    from patchcore_cli.service.watcher import Watcher

    if not folder.is_dir():
        raise PatchcoreError(f"{folder} is not a folder; make it, or name another")
    settings, stop = inputs.settings(context), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    live = LiveModel(inputs.model_path(settings), lambda p: inputs.open_detector(context, None, p))
    watcher = Watcher(folder, live, move_to, settle, thread_count(settings.threads))
    # All the columns, since the next model may have names or groups.
    more = ("defect_type", "confidence", "reason", "group", "moved_to")
    print_results(watcher.generate_records(stop), more, style)
