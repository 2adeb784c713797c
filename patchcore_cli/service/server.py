"""Listening for frames until the process is told to stop."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import uvicorn

from patchcore_cli.detector import Detector
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.service.app import create_app
from patchcore_cli.service.connection import HttpConnection
from patchcore_cli.service.error_responses import ErrorResponder
from patchcore_cli.service.guard import is_loopback
from patchcore_cli.service.listeners import format_url, open_listeners
from patchcore_cli.service.live_model import LiveModel
from patchcore_cli.service.monitor import Monitor
from patchcore_cli.service.uploads import Uploads

log = logging.getLogger(__name__)

REFRESH_SECONDS = 0.25
SHUTDOWN_TIMEOUT = 30  # Seconds after SIGTERM, after which queued frames are answered with 503.
ACCEPT_BACKLOG = 256  # asyncio accepts this many at once, before MAX_CONNECTIONS applies.


def serve(
    paths: Sequence[Path],
    open_detector: Callable[[Path], Detector],
    address: tuple[str, int],
    token: str | None,
    threads: int,
) -> None:
    """On SIGTERM or Ctrl-C, the frames in flight get their answers first."""
    names = {path.stem: path for path in paths}
    if len(names) < len(paths):
        raise PatchcoreError("two models have one file name, and clients go by it; rename one")
    if not (token or is_loopback(address[0])):
        raise PatchcoreError(
            f"other machines could reach {address[0] or 'that host'}, so it needs a token; "
            "set PATCHCORE_TOKEN to a long random text"
        )
    models = {name: LiveModel(path, open_detector) for name, path in names.items()}
    uploads = Uploads()
    monitor = Monitor(models, uploads)
    responder = ErrorResponder(monitor)
    workers = ThreadPoolExecutor(threads)
    config = uvicorn.Config(
        create_app(models, workers, token or None, uploads, monitor, responder),
        http=partial(HttpConnection, responder),  # type: ignore[arg-type]
        # The default on Windows, the proactor loop, closes its listener after one failed accept.
        loop="asyncio:SelectorEventLoop",
        backlog=ACCEPT_BACKLOG,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
    )
    listeners = open_listeners(*address)
    stopped = threading.Event()
    threading.Thread(target=_follow, args=(models, stopped), daemon=True).start()
    try:
        for listener in listeners:
            log.info("listening on %s", format_url(listener))
        uvicorn.Server(config).run(listeners)
    finally:
        stopped.set()
        workers.shutdown(wait=False, cancel_futures=True)  # A worker may be hung in a GPU driver.


def _follow(models: Mapping[str, LiveModel], stopped: threading.Event) -> None:
    """A new model loads beside the old one, so no frame waits for it."""
    while not stopped.wait(REFRESH_SECONDS):
        for live in models.values():
            live.refresh()
