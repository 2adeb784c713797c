"""The one reader of pixels."""

import io
import os
import re
import stat
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import imagecodecs
import kornia_rs
import numpy as np
import xxhash
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from patchcore_cli.errors import ImageError, PatchcoreError, first_line
from patchcore_cli.images.jpeg import JPEG_MAGIC, decode_jpeg, parse_layout, patch_bit_depth
from patchcore_cli.images.masks import mask_of
from patchcore_cli.images.samples import (
    DAMAGED,
    FORMATS,
    SEVERAL,
    TOO_LARGE,
    check_size,
    from_cmyk,
    silence,
    stretched,
    upright,
)
from patchcore_cli.images.trailers import check_trailer, find_image_end
from patchcore_cli.images.video import Frame, frame_as_file, is_video, locate

Source = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Frame

MAX_FILE_BYTES = 2**31
DEEP_MODES = ("I", "I;16", "I;16B", "I;16L", "I;16N", "F")
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PLAIN_PNG = {"L": "mono", "RGB": "rgb"}  # Eight bits a sample, in Pillow's and kornia's words.
PNG_ORIENTATION_CHUNKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


def read_image(source: Source, is_alone: bool = False) -> np.ndarray:
    """Upright pixels: (H, W) grey or (H, W, 3) RGB; uint8, uint16 or float32.

    A further channel, such as alpha, is dropped if it is constant and refused if it varies.
    `is_alone` says that no other thread is at work, so a decoder may hold the interpreter's lock.
    """
    with _as_image_error():
        colour, extra = _split(_channels(source, is_alone))
        if extra.shape[2]:
            raise ImageError(
                "has transparency or an extra channel that varies, which would go uninspected; "
                "flatten it on a background, or save that channel as an image of its own"
            )
        return _standardise(colour[..., 0] if colour.shape[2] == 1 else colour)


def read_mask(path: str | os.PathLike[str]) -> np.ndarray:
    """(H, W) bool: true where it is drawn on black, or on a transparent background."""
    try:
        with _as_image_error():
            data = read_bytes(Path(path))
            colour, extra = _split(_channels(data))
            return mask_of(_standardise(colour), extra, data[8:12] in (b"WEBP", b"avif"))
    except ImageError as error:
        raise PatchcoreError(f"the mask {path}: {error}") from error


def read_bytes(path: Path) -> bytes:
    try:
        file, frame = locate(path)
        if frame is not None:
            return frame_as_file(file, frame)
        if is_video(path):
            raise ImageError("is a video, not one image; use score_many, or add #0 to name a frame")
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ImageError(
                "a folder with no readable images" if path.is_dir() else "not a regular file"
            )
        if not 0 < status.st_size <= MAX_FILE_BYTES:
            raise ImageError(
                "larger than the limit of 2 GB" if status.st_size else "the file is empty"
            )
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise ImageError(f"cannot be read: {first_line(error)}") from error


def file_digest(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


@contextmanager
def _as_image_error() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(TOO_LARGE) from None
    except Exception as error:  # Decoders raise nearly anything on a broken file.
        raise ImageError(f"cannot be decoded: {first_line(error)}") from error


def _channels(source: Source, is_alone: bool = False) -> np.ndarray:
    """Upright (H, W) or (H, W, C): grey if C is 1 or 2, else RGB; then any further channels."""
    source = source.pixels() if isinstance(source, Frame) else source
    if isinstance(source, np.ndarray):
        if source.ndim != 2 and not (source.ndim == 3 and 1 <= source.shape[2] <= 4):
            raise ImageError(f"an array must be (H, W) or (H, W, 1 to 4), not {source.shape}")
        check_size(source.shape[0] * source.shape[1])
        return source
    # Pillow warns of odd metadata, and of sizes for which we have our own limit.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    if isinstance(source, Image.Image):
        _check_whole(source)
        return upright(_from_pillow(source), _orientation(source))
    if isinstance(source, str) and not source.strip():
        raise ImageError("a blank line names no image")
    return _decode(source if isinstance(source, bytes) else read_bytes(Path(source)), is_alone)


def _decode(data: bytes, is_alone: bool) -> np.ndarray:
    silence("imagecodecs")
    if data.startswith(TIFF_MAGIC):
        from patchcore_cli.images.tiff import decode_tiff

        return decode_tiff(data)
    layout = parse_layout(data) if data.startswith(JPEG_MAGIC) else None
    image = _open(patch_bit_depth(data, layout) if layout else data)
    _check_whole(image)
    end = layout.end if layout else find_image_end(image, data)
    pixels: np.ndarray | None
    if layout:
        pixels = decode_jpeg(data, layout)
    elif image.format == "PNG":
        pixels = _png(image, data[:end], is_alone)
    else:
        pixels = READERS[image.format](image, data) if image.format in READERS else None
    pixels = _from_pillow(image) if pixels is None else pixels
    check_trailer(data, end, pixels, layout)
    return upright(pixels, _orientation(image))


def _open(data: bytes) -> ImageFile.ImageFile:
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ImageError("not an image we can read; save it as PNG, TIFF or JPEG") from None


def _check_whole(image: Image.Image) -> None:
    check_size(image.width * image.height)
    # An MPO is a camera's JPEG with a preview attached.
    if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
        raise ImageError(SEVERAL)


def _orientation(image: Image.Image) -> object:
    try:
        # A PNG's own method would decode the pixels again.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Broken metadata leaves the pixels whole.
        return None


def _from_pillow(image: Image.Image) -> np.ndarray:
    if image.mode in ("L", *DEEP_MODES):
        grey, key = np.asarray(image), image.info.get("transparency")
        return grey if key is None else np.dstack([grey, grey != key])
    if image.has_transparency_data:
        return np.asarray(image if image.mode == "RGBA" else image.convert("RGBA"))
    return np.asarray(image if image.mode in ("RGB", "RGBX") else image.convert("RGB"))


def _png(image: ImageFile.ImageFile, data: bytes, is_alone: bool) -> np.ndarray | None:
    """libpng is faster than Pillow, and keeps all 16 bits of colours and alpha.

    kornia's decoder is twice as fast again, but no other thread runs meanwhile.
    """
    layout = str(image.tile[0].args)
    is_deep = ";16" in layout and image.mode not in DEEP_MODES
    _open(data).verify()  # Decoding alone checks neither all checksums nor the end of the file.
    if not is_deep and image.mode not in ("L", "RGB", "RGBA"):
        return None
    last = data.rfind(b"IDAT")
    if any(data.find(chunk, last) > 0 for chunk in PNG_ORIENTATION_CHUNKS):
        image.load()  # Pillow meets what follows the pixels only by decoding them.
        if not is_deep and not image.has_transparency_data:
            return None
    if is_alone and layout in PLAIN_PNG and not image.has_transparency_data:
        return kornia_rs.io.decode_image_png_u8(data, image.size[::-1], PLAIN_PNG[layout])
    return imagecodecs.png_decode(data)


def _bmp(image: ImageFile.ImageFile, data: bytes) -> np.ndarray | None:
    """Writers put alpha in the fourth byte of a pixel, which Pillow takes for padding."""
    _, _, start, layout = image.tile[0]
    if not isinstance(layout, tuple) or layout[0] != "BGRX":
        return None
    return np.asarray(Image.frombytes("RGBA", image.size, data[start:], "raw", "BGRA", *layout[1:]))


def _pnm(image: ImageFile.ImageFile, data: bytes) -> np.ndarray | None:
    """Pillow keeps 8 bits of colours, and does not see that pictures may follow each other."""
    codec, _, start, layout = image.tile[0]
    if image.mode not in ("1", "L", "I", "RGB"):
        return None
    white = 65535 if image.mode == "I" else 255
    if codec != "raw" and image.mode != "1" and isinstance(layout, tuple):
        white = layout[-1]
    shape = (image.height, image.width, len(image.mode) if image.mode == "RGB" else 1)
    count = image.height * (-(-image.width // 8) if image.mode == "1" else shape[1] * shape[2])
    if codec == "ppm_plain":
        text = re.sub(rb"#[^\r\n]*", b"", data[start:])
        more = re.search(rb"P[1-7]\s", text)
        samples = np.array([] if more or image.mode == "1" else text.split()[:count], np.uint16)
    else:
        samples = np.frombuffer(data, ">u2" if white > 255 else "u1", count, start)
        more = re.match(rb"\s*P[1-7]\s", data[start + samples.nbytes :])
    if more:
        raise ImageError(SEVERAL)
    if image.mode == "1":
        return None
    if samples.size < count or (codec == "ppm_plain" and samples.max() > white):
        raise ImageError(DAMAGED)
    # A colour camera's 10 to 14 bits stay counts, the range that a model of them records.
    if white == 65535 or (image.mode == "RGB" and white in (1023, 4095, 16383)):
        return samples.reshape(shape)
    if white == 255:
        return samples.astype(np.uint8, copy=False).reshape(shape)
    return stretched(samples, white).reshape(shape)


def _jpeg2000(image: ImageFile.ImageFile, data: bytes) -> np.ndarray | None:
    """Pillow rounds deep colours to 8 bits, and white overflows to black."""
    depth = data[data.index(b"\xff\x4f\xff\x51") + 42]  # Ssiz, in the codestream's header.
    bits, is_signed = (depth & 127) + 1, depth > 127
    if bits <= 8:
        return None
    samples = imagecodecs.jpeg2k_decode(data)
    if is_signed:
        samples = samples.astype(np.int32) + 2 ** (bits - 1)
    samples = (samples << (16 - bits) if bits <= 16 else samples >> (bits - 16)).astype(np.uint16)
    return from_cmyk(samples) if image.mode == "CMYK" else samples


def _avif(image: ImageFile.ImageFile, data: bytes) -> np.ndarray | None:
    """Pillow keeps 8 of 10 or 12 bits."""
    flags = data[data.index(b"av1C") + 6]  # Has high_bitdepth, then twelve_bit.
    if not flags & 0x40:
        return None
    samples = imagecodecs.avif_decode(data)
    if samples.dtype == np.uint8:  # The flags were those of a thumbnail or a gain map.
        return None
    return stretched(samples, 4095 if flags & 0x20 else 1023)


# Where Pillow reads the header but is not the best at the pixels. None leaves them to Pillow.
READERS: dict[str | None, Callable[[ImageFile.ImageFile, bytes], np.ndarray | None]] = {
    "BMP": _bmp,
    "PPM": _pnm,
    "JPEG2000": _jpeg2000,
    "AVIF": _avif,
}


def _split(channels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(H, W, 1 or 3) colours, and (H, W, N) with those further channels that vary."""
    channels = np.atleast_3d(channels)
    shades = 1 if channels.shape[2] < 3 else 3
    further = range(shades, channels.shape[2])
    varying = [n for n in further if (channels[..., n] != channels[0, 0, n]).any()]
    if channels.shape[2] == 4 and channels.dtype in (np.uint8, np.uint16):
        # Several times faster than numpy's copy of three in four.
        return cv2.cvtColor(channels, cv2.COLOR_RGBA2RGB), channels[..., varying]
    return channels[..., :shades], channels[..., varying]


def _standardise(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    if pixels.dtype.kind == "f":
        floats = np.ascontiguousarray(pixels, np.float32)
        if not np.isfinite(floats).all():
            raise ImageError("holds NaN or infinite pixels")
        return floats
    if pixels.dtype.kind in "iu" and pixels.min() >= 0 and pixels.max() <= 65535:
        return np.ascontiguousarray(pixels, np.uint16)
    raise ImageError(f"has {pixels.dtype} samples; use unsigned 8 or 16 bits, or floats")
