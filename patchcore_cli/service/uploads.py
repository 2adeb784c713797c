"""Taking in the frame that a client sends, within the server's limits."""

import math
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from patchcore_cli.errors import ImageError

MAX_BODY_BYTES = 2**28
MAX_WAITING, MAX_WAITING_BYTES = 64, 2**30
MAX_WAIT_SECONDS = 120  # A frame with no response for this long means that scoring has stalled.
MAX_ID_LENGTH = 256


class FrameOptions(BaseModel, extra="forbid"):
    id: str | None = Field(None, max_length=MAX_ID_LENGTH, description="Comes back in the answer.")
    overlay: bool = Field(False, description="Add the heatmap, as a PNG file in base64.")
    shape: str | None = Field(
        None,
        pattern=r"^\d{1,6}[,x]\d{1,6}([,x][1-4])?$",
        description="For raw pixels, row by row: height,width or height,width,channels.",
    )
    dtype: Literal["uint8", "uint16", "float32"] = Field("uint8", description="Little-endian.")
    order: Literal["rgb", "bgr"] = Field("rgb", description="Of a raw pixel's colours.")

    def image(self, body: bytes) -> bytes | np.ndarray:
        if not body:
            raise ImageError("the body is empty; send an image file's bytes, or raw pixels")
        if self.shape is None:
            if (self.dtype, self.order) != ("uint8", "rgb"):
                raise ImageError("dtype and order are for raw pixels; give their shape too")
            return body
        shape = [int(side) for side in re.split("[,x]", self.shape)]
        dtype = np.dtype(self.dtype).newbyteorder("<")
        if (needed := math.prod(shape) * dtype.itemsize) != len(body):
            raise ImageError(
                f"the shape {self.shape} of {self.dtype} takes {needed:,} bytes, but the body has "
                f"{len(body):,}; send the rows with no padding"
            )
        pixels = np.atleast_3d(np.frombuffer(body, dtype).reshape(shape))
        channels = pixels.shape[2]
        return (
            pixels[..., [2, 1, 0, 3][:channels]] if self.order == "bgr" and channels > 2 else pixels
        )


class Uploads:
    """Counts the frames that have come in and have no answer yet. Used from the event loop only."""

    def __init__(self) -> None:
        self._start_times: list[float] = []
        self._bytes = 0

    @property
    def waiting(self) -> int:
        return len(self._start_times)

    def get_error(self) -> str | None:
        """Describe why the queue cannot take or is not answering frames."""
        if self.waiting and time.monotonic() - self._start_times[0] > MAX_WAIT_SECONDS:
            return f"scoring has stalled: a frame has waited more than {MAX_WAIT_SECONDS} seconds"
        if self.waiting >= MAX_WAITING:
            return f"the queue is full: {self.waiting} frames are waiting"
        return None

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytes]:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "send the file as the body itself, as curl --data-binary does")
        self._check_room(int(request.headers.get("content-length", 0)), self.waiting + 1)
        chunks, size = [], 0
        start_time = time.monotonic()
        self._start_times.append(start_time)
        try:
            async for chunk in request.stream():
                chunks.append(chunk)
                size, self._bytes = size + len(chunk), self._bytes + len(chunk)
                self._check_room(size, self.waiting)
            chunks = [b"".join(chunks)]
            yield chunks[0]
        except ClientDisconnect:
            raise HTTPException(400, "the connection was lost before the body ended") from None
        finally:
            self._start_times.remove(start_time)
            self._bytes -= size

    def _check_room(self, size: int, waiting: int) -> None:
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MB")
        if waiting > MAX_WAITING or self._bytes > MAX_WAITING_BYTES:
            raise HTTPException(
                503, "the queue is full; send the frame again", {"Retry-After": "1"}
            )
