"""The server's routes."""

import asyncio
import base64
import time
from collections.abc import Mapping
from concurrent.futures import Executor
from importlib.metadata import version
from importlib.resources import files
from typing import Annotated, Any

import prometheus_client
from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from patchcore_cli.errors import ImageError
from patchcore_cli.render import heatmaps, pictures, records
from patchcore_cli.service.error_responses import (
    ErrorResponder,
    ExceptionMiddleware,
    create_json_response,
    log_exception,
)
from patchcore_cli.service.guard import Guard
from patchcore_cli.service.live_model import LiveModel
from patchcore_cli.service.monitor import Monitor
from patchcore_cli.service.uploads import FrameOptions, Uploads

Options = Annotated[FrameOptions, Query()]

NO_TELEMETRY = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
SCORING: dict[str, Any] = {
    "openapi_extra": {"requestBody": {"required": True, "content": BINARY}},
    "responses": {
        200: {"description": "The fields of a line of `patchcore score`, and the `id`."},
        408: {"description": "The request arrived too slowly."},
        413: {"description": "The body is too large."},
        422: {"description": "The image or an option cannot be used. `error` gives the cause."},
        500: {"description": "Scoring failed for a cause other than the image."},
        503: {"description": "The queue is full, or the server is shutting down."},
    },
}


def create_app(
    models: Mapping[str, LiveModel],
    workers: Executor,
    token: str | None,
    uploads: Uploads,
    monitor: Monitor,
    responder: ErrorResponder,
) -> FastAPI:
    app = FastAPIOffline(
        title="patchcore",
        version=version("patchcore-cli"),
        redoc_url=None,
        redirect_slashes=False,
        telemetry=NO_TELEMETRY,
    )
    app.add_middleware(Guard, token=token, responder=responder)
    app.add_middleware(ExceptionMiddleware, responder=responder)

    def score_frame(name: str, body: bytes, options: FrameOptions) -> Response:
        live = models[name]
        detector = live.detector
        start_time = time.perf_counter()
        id_field = {} if options.id is None else {"id": options.id}
        try:
            inspection = detector.inspect(options.image(body))
            seconds = time.perf_counter() - start_time
            record = records.as_record(inspection.result) | id_field
            overlay_field = {}
            if options.overlay:
                png = pictures.quick_png(heatmaps.with_legend(inspection, detector.model))
                overlay_field["overlay"] = base64.b64encode(png).decode()
            response = create_json_response(record | overlay_field, 200)
        except BaseException as error:  # A panic in a Rust extension is not an Exception.
            status = 422 if isinstance(error, ImageError) else 500
            cause = error if isinstance(error, ImageError) else ImageError(log_exception(error))
            record = records.as_record(detector.failed(None, cause)) | id_field
            monitor.add_frame(name, record, status, seconds=time.perf_counter() - start_time)
            return create_json_response(record, status)
        live.note(inspection.result)
        monitor.add_frame(name, record, 200, inspection, seconds)
        return response

    @app.post("/score", **SCORING)
    async def score(request: Request, options: Options) -> Response:
        """Judge an image file's bytes, or raw pixels with their `shape`."""
        if len(models) > 1:
            raise HTTPException(
                400, f"name a model: /models/NAME/score, with {' or '.join(models)}"
            )
        return await score_with(next(iter(models)), request, options)

    @app.post("/models/{name}/score", **SCORING)
    async def score_with(name: str, request: Request, options: Options) -> Response:
        """The same, with the model whose file has that name, less its ending."""
        if name not in models:
            raise HTTPException(404, f"no such model; the names are {', '.join(models)}")
        async with uploads.body_of(request) as body:
            return await asyncio.wrap_future(workers.submit(score_frame, name, body, options))

    @app.get("/health", responses={503: {"description": "Frames are not being scored."}})
    async def health() -> Response:
        """The status, and each model's digest, counts, yield, camera warnings and notices."""
        report = monitor.get_health()
        return create_json_response(report, 503 if report["status"] == "error" else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        """For Prometheus."""
        return Response(monitor.metrics(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return HTMLResponse(files(__package__).joinpath("live.html").read_bytes())

    @app.get("/frames", include_in_schema=False)
    async def frames() -> list[dict[str, Any]]:
        return monitor.frames()

    @app.get("/frames/{key}", include_in_schema=False)
    def picture(key: str) -> Response:
        if (data := monitor.picture(key)) is None:
            raise HTTPException(404, "that frame is no longer kept")
        return Response(data, media_type="image/jpeg")

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        return responder.create_response(
            request.scope, error.status_code, error.detail, error.headers
        )

    @app.exception_handler(RequestValidationError)
    async def refuse_option(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        cause = f"{first['loc'][-1]}: {first['msg']}; /docs lists the options"
        return responder.create_response(request.scope, 422, cause)

    return app
