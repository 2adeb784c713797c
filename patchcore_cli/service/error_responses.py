"""Error responses: each is JSON with the verdict `error`, and is reported to the monitor once."""

import asyncio
import logging
import os
import re
import traceback
from collections.abc import Mapping

from starlette.datastructures import Headers, QueryParams
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from patchcore_cli.errors import first_line
from patchcore_cli.render import records
from patchcore_cli.service.monitor import Monitor
from patchcore_cli.service.uploads import MAX_ID_LENGTH

log = logging.getLogger(__name__)

FRAME_METHODS = ("POST", "PUT")  # A request with one of these is an attempt to submit a frame.


def create_json_response(
    record: records.Record, status: int, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(records.json_line(record) + "\n", status, headers, "application/json")


def log_exception(error: BaseException) -> str:
    """Log an unexpected exception, and return its description for the client."""
    cause = f"internal error: {type(error).__name__}: {first_line(error)}"
    log.error("%s; PATCHCORE_DEBUG=1 gives the traceback", cause)
    if os.environ.get("PATCHCORE_DEBUG"):
        traceback.print_exception(error)
    return cause


class ErrorResponder:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def create_response(
        self, scope: Scope, status: int, cause: str, headers: Mapping[str, str] | None = None
    ) -> Response:
        record = {"verdict": "error", "error": cause}
        frame_id = QueryParams(scope["query_string"]).get("id")
        if frame_id is not None and len(frame_id) <= MAX_ID_LENGTH:
            record["id"] = frame_id
        # After a timeout, both the connection and the route see the same request fail.
        if not scope["state"].get("is_reported"):
            scope["state"]["is_reported"] = True
            if scope["method"] in FRAME_METHODS:
                match = re.match("/models/([^/]+)", scope["path"])
                self._monitor.add_frame(match[1] if match else None, record, status)
            else:
                self._monitor.count_error_response(status)
        if "expect" in Headers(scope=scope):
            # With Expect: 100-continue the client may omit the body, and its next request would
            # be read as that body.
            headers = {**(headers or {}), "Connection": "close"}
        return create_json_response(record, status, headers)


class ExceptionMiddleware:
    """Answer an exception that no route handled, in place of Starlette's plain-text 500."""

    def __init__(self, app: ASGIApp, responder: ErrorResponder) -> None:
        self._app = app
        self._responder = responder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:  # uvicorn cancels requests only to shut down.
            cause = "the server shut down before the frame was scored; send the frame again"
            await self._responder.create_response(scope, 503, cause)(scope, receive, send)
        except Exception as error:
            cause = log_exception(error)
            await self._responder.create_response(scope, 500, cause)(scope, receive, send)
