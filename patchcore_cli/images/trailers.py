"""Detect images appended to an image file, which its decoder would ignore."""

import io
import itertools
import re
import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from PIL import Image, ImageFile

from patchcore_cli.errors import ImageError
from patchcore_cli.images.jpeg import JPEG_MAGIC, JpegLayout, parse_layout
from patchcore_cli.images.samples import FORMATS, STILL_MAGIC, is_thumbnail

CONCATENATED = (
    "holds several pages or frames, as concatenated image files or raw MJPEG do; "
    "save each as a file of its own, or remux the stream to AVI or MKV"
)
STILL_SIGNATURE = re.compile(STILL_MAGIC, re.DOTALL)
SIGNATURE = re.compile(STILL_MAGIC + rb"|\0\0..ftyp", re.DOTALL)
PADDING = re.compile(rb"[\0\s]*")
MAX_SIGNATURE_COUNT = 256
MPF_IDENTIFIER = b"MPF\0"
MPF_IMAGE_COUNT_TAG = 0xB001
GAIN_MAP_NAMESPACE = re.compile(rb"hdr-gain-map|HDRGainMap|urn:iso:std:iso:ts:21496")


def find_image_end(image: ImageFile.ImageFile, data: bytes) -> int:
    """Return the offset at which the first image ends, or a lower bound if no header states it."""
    if image.format == "PNG":
        offset = 8
        while offset < len(data):
            length, chunk_type = struct.unpack_from(">I4s", data, offset)
            offset += length + 12
            if chunk_type == b"IEND":
                break
        return offset
    if image.format == "WEBP":
        return 8 + int.from_bytes(data[4:8], "little")
    if data[4:8] in (b"ftyp", b"jP  "):
        return _skip_boxes(data, 0)
    codec, _, start, arguments = image.tile[0]
    if codec == "raw" and image.format == "BMP" and isinstance(arguments, tuple):
        return start + arguments[1] * image.height
    if image.format == "PPM" and codec != "ppm_plain" and image.mode != "1":
        is_16_bit = image.mode == "I" or (isinstance(arguments, tuple) and arguments[-1] > 255)
        sample_size = 4 if image.mode == "F" else 1 + is_16_bit
        return start + image.width * image.height * len(image.getbands()) * sample_size
    return max(start, 1)


def check_trailer(
    data: bytes, end: int, pixels: np.ndarray, layout: JpegLayout | None = None
) -> None:
    """Raise `ImageError` if `data[end:]` holds an image that is not auxiliary to `pixels`.

    Thumbnails, the previews and gain maps that a JPEG declares, the video of a motion photo and
    data that is no image are accepted.
    """
    if end >= len(data):
        return
    declared_count = _count_declared_images(layout) if layout else 0
    for index, (offset, appended) in enumerate(_find_images(data, end)):
        if index < declared_count and layout and appended and _is_auxiliary(appended, layout):
            continue
        if not _is_appended_thumbnail(data[offset:], pixels):
            raise ImageError(CONCATENATED)


def _find_images(data: bytes, start: int) -> Iterator[tuple[int, JpegLayout | None]]:
    """Yield the offset of each image from `start` on, with its layout if it is a complete JPEG."""
    padding = PADDING.match(data, start)
    first_offset = padding.end() if padding else start
    offset = max(start, first_offset - 4)  # The size of a box looks like padding.
    for signature_count in itertools.count():
        match = SIGNATURE.search(data, offset)
        if match is None:
            return
        if signature_count == MAX_SIGNATURE_COUNT:
            raise ImageError(CONCATENATED)
        offset = match.end()
        layout = None
        if data.startswith(JPEG_MAGIC, match.start()):
            with suppress(ImageError):
                layout = parse_layout(data, match.start())
                offset = layout.end
        if not STILL_SIGNATURE.match(data, match.start()):
            offset = max(offset, _skip_boxes(data, match.start()))
        # Further on, a signature may be a coincidence, unless a valid header follows it.
        elif layout or match.start() <= first_offset or _has_image_header(data[match.start() :]):
            yield match.start(), layout


def _skip_boxes(data: bytes, start: int) -> int:
    """Return the end of the ISO base media or JP2 file at `start`."""
    offset = start
    while offset + 16 <= len(data):
        size, box_type, large_size = struct.unpack_from(">I4sQ", data, offset)
        size = large_size if size == 1 else size
        is_first_box = box_type == data[start + 4 : start + 8] or STILL_SIGNATURE.match(
            data, offset
        )
        if (is_first_box and offset > start) or not 8 <= size <= len(data) - offset:
            break
        offset += size
    return offset


def _has_image_header(data: bytes) -> bool:
    try:
        Image.open(io.BytesIO(data), formats=(*FORMATS, "TIFF"))
    except Exception:  # Decoders raise nearly anything on a broken file.
        return False
    return True


def _count_declared_images(layout: JpegLayout) -> int:
    """Count the further images that the Multi-Picture Format index or the XMP container lists."""
    counts = [0]
    for segment in layout.metadata_segments:
        counts.append(segment.count(b'Item:Mime="image/') - 1)
        if segment.startswith(MPF_IDENTIFIER):
            with suppress(Exception):  # A broken index declares nothing.
                tags = Image.Exif()
                tags.load(segment.removeprefix(MPF_IDENTIFIER))
                counts.append(tags[MPF_IMAGE_COUNT_TAG] - 1)
    return max(counts)


def _is_auxiliary(appended: JpegLayout, primary: JpegLayout) -> bool:
    """Distinguish a preview, depth map or gain map from the next frame of a stereo or burst MPO."""
    return (
        appended.width * appended.height < primary.width * primary.height
        or len(appended.sampling_factors) < len(primary.sampling_factors)
        or any(map(GAIN_MAP_NAMESPACE.search, appended.metadata_segments))
    )


def _is_appended_thumbnail(data: bytes, pixels: np.ndarray) -> bool:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height >= pixels.shape[0] * pixels.shape[1]:
            return False
        return is_thumbnail(np.asarray(image.convert("RGB")), np.atleast_3d(pixels))
    except Exception:  # Decoders raise nearly anything on a broken file.
        return False
