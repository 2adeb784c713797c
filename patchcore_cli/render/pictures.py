"""Converting, encoding and naming pictures."""

import io
import os
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from patchcore_cli.cache import path_key
from patchcore_cli.features.extractor import Extractor
from patchcore_cli.features.framing import size_of
from patchcore_cli.files import signature, write_atomically

PNG_HEADER_BYTES = 33


def to_rgb(pixels: np.ndarray, extractor: Extractor) -> np.ndarray:
    photo = extractor.convert_to_uint8(pixels)
    return photo if photo.ndim == 3 else cv2.cvtColor(photo, cv2.COLOR_GRAY2RGB)


def shrink(picture: np.ndarray, side: int) -> np.ndarray:
    scale = min(1, side / max(picture.shape[:2]))
    size = [max(1, round(length * scale)) for length in size_of(picture)]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def quick_png(picture: np.ndarray) -> bytes:
    """OpenCV's run-length coding trades a little size for several times Pillow's speed."""
    ordered = cv2.cvtColor(picture, cv2.COLOR_RGB2BGR) if picture.ndim == 3 else picture
    options = [cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_UP]
    return bytes(cv2.imencode(".png", ordered, options)[1])


def jpeg(picture: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=75)
    return buffer.getvalue()


def signed_png(picture: np.ndarray) -> bytes:
    """With a text chunk after the header, by which later runs know the picture for ours."""
    png, chunk = quick_png(picture), f"tEXtSoftware\0{signature('picture')}".encode()
    framed = struct.pack(f">I{len(chunk)}sI", len(chunk) - 4, chunk, zlib.crc32(chunk))
    return png[:PNG_HEADER_BYTES] + framed + png[PNG_HEADER_BYTES:]


def write_for(image: str, folder: Path, ending: str, data: bytes, frame: int | None = None) -> Path:
    """Write under a name of the image's own, even if others elsewhere are called the same."""
    stem = os.fsencode(Path(image).stem)[:200].decode(errors="ignore").lstrip(".")
    stem += "" if frame is None else f"-{frame:06}"
    path = folder / f"{stem}-{path_key(Path(image))[:12]}.{ending}"
    write_atomically(path, data, durable=False)
    return path
