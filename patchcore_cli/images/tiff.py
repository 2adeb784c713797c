"""TIFF: which page is the picture, and what its samples mean."""

import io
import itertools
import math
import struct

import imagecodecs
import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from patchcore_cli.errors import ImageError
from patchcore_cli.images.samples import (
    DAMAGED,
    SEVERAL,
    check_size,
    from_cmyk,
    is_thumbnail,
    silence,
    stretched,
    upright,
)
from patchcore_cli.images.trailers import check_trailer

MAX_PAGES = 32  # More than any pyramid has levels.
GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
# libtiff is faster at LZW, notices damage to fax codes, and knows the rest.
FOR_LIBTIFF = (
    COMPRESSION.LZW,
    COMPRESSION.CCITTRLE,
    COMPRESSION.CCITTFAX3,
    COMPRESSION.CCITTFAX4,
    COMPRESSION.THUNDERSCAN,
)


def decode_tiff(data: bytes) -> np.ndarray:
    """Upright (H, W, C): grey or RGB, then any further channels."""
    silence("tifffile")
    with TiffFile(io.BytesIO(data)) as file:
        main, *others = sorted(_pages(file, data), key=lambda page: (page.is_reduced, -_area(page)))
        if _is_stack(file, main) or any(
            _area(page) >= _area(main) or page.is_mask for page in others
        ):
            raise ImageError(SEVERAL)
        pixels = _pixels(main, data)
        # Not every writer marks its thumbnails as such.
        if not all(page.is_reduced or is_thumbnail(_pixels(page, data), pixels) for page in others):
            raise ImageError(SEVERAL)
        check_trailer(data, _find_end_offset([main, *others]), pixels)
        return upright(pixels, main.tags.valueof("Orientation"))


def _area(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def _pages(file: TiffFile, data: bytes) -> list[TiffPage]:
    # By offset, because a page may link back to itself.
    chain = {page.offset: page.aspage() for page in itertools.islice(file.pages, MAX_PAGES + 1)}
    pages = list(chain.values())
    if len(pages) > MAX_PAGES:
        raise ImageError(SEVERAL)
    # tifffile stops quietly at a link to a page that was cut off.
    link = file.pages.next_page_offset if pages else None
    if link is None or struct.unpack_from(file.tiff.offsetformat, data, link)[0] >= len(data) - 8:
        raise ImageError(DAMAGED)
    below = (sub for page in pages if page.subifds for sub in page.pages or ())
    return pages + [page.aspage() for page in itertools.islice(below, MAX_PAGES)]


def _is_stack(file: TiffFile, page: TiffPage) -> bool:
    """Whether one page's header stands for many pictures, as microscopes write them."""
    described = file.is_imagej or file.is_stk or file.is_shaped
    return page.imagedepth > 1 or (described and any(part.is_truncated for part in file.series))


def _find_end_offset(pages: list[TiffPage]) -> int:
    """Return the end of the last strip, tile or tag value."""
    ends = [tag.valueoffset + tag.valuebytecount for page in pages for tag in page.tags]
    for page in pages:
        ends += map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))
    return max(ends)


def _pixels(page: TiffPage, data: bytes) -> np.ndarray:
    _check_whole(page, len(data))
    kind, bits = page.photometric, page.bitspersample
    is_jpeg = page.compression == COMPRESSION.JPEG and page.planarconfig == 1
    if page.compression == COMPRESSION.OJPEG or (kind == PHOTOMETRIC.YCBCR and not is_jpeg):
        return _rendered(page, data)
    samples = _samples(page, data)
    if kind == PHOTOMETRIC.PALETTE:
        return _from_palette(samples, page)
    if kind == PHOTOMETRIC.MINISWHITE:
        shades = _shades(page)
        samples[..., :shades] = _white(samples, bits) - samples[..., :shades]
    samples = _on_full_scale(samples, page)
    if kind == PHOTOMETRIC.SEPARATED and samples.shape[2] - len(page.extrasamples) == 4:
        return from_cmyk(samples)
    if kind in GREY:
        is_8_bits_with_more = bits == 8 and samples.shape[2] == 2
        if _shades(page) == 1 and (samples.shape[2] > 2 or bits == 1 or is_8_bits_with_more):
            return np.dstack([samples[..., :1]] * 2 + [samples])
        return samples
    if kind == PHOTOMETRIC.CIELAB and (bits, samples.shape[2]) == (8, 3):
        return _converted(samples, "LAB", "RGB")
    if kind not in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        name = getattr(kind, "name", kind)
        raise ImageError(f"has the colour model {name}; save it as grey or RGB")
    if page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,) and bits == 8:
        return _converted(samples, "RGBa", "RGBA")
    return samples


def _converted(samples: np.ndarray, mode: str, to: str) -> np.ndarray:
    size = (samples.shape[1], samples.shape[0])
    return np.asarray(Image.frombytes(mode, size, samples.tobytes()).convert(to))


def _check_whole(page: TiffPage, length: int) -> None:
    """Before memory is spent, and because tifffile fills missing strips and tiles with black."""
    check_size(_area(page))
    # Many bands, or tiles larger than the picture, need as much memory as many pixels do.
    check_size(math.ceil(max(page.size, math.prod(page.chunks)) / 5))
    parts = list(zip(page.dataoffsets, page.databytecounts, strict=False))
    is_raw = page.compression == COMPRESSION.NONE  # Then its sizes are known, and may be misstated.
    if len(parts) < math.prod(page.chunked) or not all(
        start and size and (is_raw or start + size <= length) for start, size in parts
    ):
        raise ImageError(DAMAGED)


def _samples(page: TiffPage, data: bytes) -> np.ndarray:
    """(H, W, C), as they are stored."""
    is_plain = page.bitspersample in (1, 4, 8, 16) and page.photometric in (*GREY, PHOTOMETRIC.RGB)
    if page.compression in FOR_LIBTIFF and is_plain and page.treeindex == (0,):
        stored = imagecodecs.tiff_decode(data)
    else:
        stored = page.asarray(maxworkers=1)
    planes, _, height, width, channels = page.shaped
    stored = stored.reshape(planes, height, width, channels).transpose(1, 2, 0, 3)
    samples = stored.reshape(height, width, planes * channels)
    return samples.view(np.uint8) if samples.dtype == bool else samples


def _rendered(page: TiffPage, data: bytes) -> np.ndarray:
    """RGB by libtiff, which undoes subsampled chroma."""
    if page.samplesperpixel > 3 or len(page.treeindex) > 1:
        raise ImageError("holds YCbCr in a layout that we cannot read; save it as RGB")
    plain = bytearray(data)
    if tag := page.tags.get("Orientation"):  # libtiff would flip, but not turn.
        plain[tag.valueoffset : tag.valueoffset + 2] = struct.pack(page.parent.byteorder + "H", 1)
    return np.atleast_3d(imagecodecs.tiff_decode(plain, index=page.index, asrgb=True))[..., :3]


def _shades(page: TiffPage) -> int:
    """Of a grey page's bands, three are taken as three channels, unless one is an alpha."""
    return 3 if page.samplesperpixel >= 3 and not any(page.extrasamples[:2]) else 1


def _white(samples: np.ndarray, bits: int) -> int:
    return {"u": 2**bits - 1, "i": 2 ** (bits - 1) - 1, "f": 1}[samples.dtype.kind]


def _from_palette(samples: np.ndarray, page: TiffPage) -> np.ndarray:
    colours = np.asarray(page.colormap).T  # (entries, 3) uint16; some writers fill only 8 bits.
    if page.bitspersample <= 8:
        colours = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
    return np.dstack([colours[samples[..., 0]], samples[..., 1:]])


def _on_full_scale(samples: np.ndarray, page: TiffPage) -> np.ndarray:
    """A model records the range of its images, so the scale of each depth must not change."""
    bits = page.bitspersample
    if samples.dtype == np.int8 and samples.min() >= 0:
        return samples.view(np.uint8)
    if samples.dtype.kind != "u" or not isinstance(bits, int) or bits in (8, 16):
        return samples
    if bits < 8:
        return stretched(samples, 2**bits - 1)
    if bits < 16:
        keeps_counts = (bits, page.samplesperpixel, page.parent.byteorder) == (12, 1, "<")
        return samples if keeps_counts else samples << (16 - bits)
    # Counts that fit 16 bits stay counts. Those just above are refused later, so that similar
    # pictures never fall on both sides.
    return (samples / (2**bits - 1)).astype(np.float32) if samples.max() >= 2**23 else samples
