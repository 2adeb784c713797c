"""Decode JPEG of 2 to 16 bits, and detect the missing data that libjpeg conceals.

libjpeg fills in what a scan lacks and only warns, and neither Pillow nor imagecodecs passes the
warning on. kornia's decoder does, but it holds the GIL and also fails on harmless warnings.
"""

import io
import math
import re
import struct
from dataclasses import dataclass, field

import imagecodecs
import kornia_rs
import numpy as np
from PIL import Image

from patchcore_cli.errors import ImageError
from patchcore_cli.images.samples import DAMAGED, stretched

JPEG_MAGIC = b"\xff\xd8\xff"
SOI = 0xD8
EOI = 0xD9
SOS = 0xDA
DRI = 0xDD
SOF_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
RESTART_MARKER = re.compile(rb"\xff(?<!\xff\xff)\xff*[\xd0-\xd7]")  # With its fill bytes.
MAX_SEGMENT_COUNT = 100_000
ZERO_RUN = bytes(64)
FILLER = bytes(range(0x53, 0xF3, 5))  # Arbitrary bits that contain no marker.
# Up to this size, one block is a visible fraction of the image and a second decode is cheap.
MAX_SMALL_IMAGE_PIXELS = 2**17


@dataclass(frozen=True)
class Scan:
    header: bytes
    start: int
    """Offset of the entropy-coded data."""
    end: int
    restart_interval: int
    """In minimum coded units (MCUs); 0 if there are no restart markers."""

    @property
    def component_ids(self) -> bytes:
        return self.header[1:-3:2]


@dataclass
class JpegLayout:
    """What the marker segments from SOI to EOI state."""

    frame_marker: int = 0
    frame_offset: int = 0
    bit_depth: int = 0
    height: int = 0
    width: int = 0
    sampling_factors: dict[int, tuple[int, int]] = field(default_factory=dict)
    """Horizontal and vertical, by component id."""
    scans: list[Scan] = field(default_factory=list)
    metadata_segments: list[bytes] = field(default_factory=list)
    end: int = 0
    """Offset of the first byte after EOI."""

    @property
    def is_progressive(self) -> bool:
        return self.frame_marker & 3 == 2

    @property
    def is_lossless(self) -> bool:
        return self.frame_marker & 3 == 3

    @property
    def is_arithmetic(self) -> bool:
        return bool(self.frame_marker & 8)

    @property
    def is_common_format(self) -> bool:
        """8-bit DCT, grayscale or three components: what every decoder reads alike."""
        return self.bit_depth == 8 and not self.is_lossless and len(self.sampling_factors) in (1, 3)


def parse_layout(data: bytes, start: int = 0) -> JpegLayout:
    """Parse the JPEG whose SOI marker is at `start`. Raise `ImageError` if it has no EOI."""
    layout = JpegLayout()
    restart_interval = 0
    match = SEGMENT_MARKER.search(data, start + 2)
    for _ in range(MAX_SEGMENT_COUNT):
        if match is None or match[0][1] == SOI:
            break
        marker = match[0][1]
        offset = match.end()
        if marker == EOI:
            if not (layout.scans and layout.sampling_factors):
                break
            layout.end = offset
            return layout
        end = offset + int.from_bytes(data[offset : offset + 2])
        payload = data[offset + 2 : end]
        match = SEGMENT_MARKER.search(data, end)
        if marker in SOF_MARKERS and len(payload) > 6:
            layout.frame_marker = marker
            layout.frame_offset = offset + 2
            layout.bit_depth, layout.height, layout.width = struct.unpack_from(">BHH", payload)
            components = zip(payload[6::3], payload[7::3], strict=False)
            layout.sampling_factors = {key: divmod(factors, 16) for key, factors in components}
        elif marker == DRI:
            restart_interval = int.from_bytes(payload)
        elif marker == SOS and match:
            layout.scans.append(Scan(payload, end, match.start(), restart_interval))
        elif marker >= 0xE0:
            layout.metadata_segments.append(payload)
    raise ImageError(DAMAGED)


def patch_bit_depth(data: bytes, layout: JpegLayout) -> bytes:
    """Return `data` with a stated depth of 8 bits, the only one whose header Pillow parses."""
    if layout.bit_depth == 8:
        return data
    return data[: layout.frame_offset] + b"\x08" + data[layout.frame_offset + 1 :]


def decode_jpeg(data: bytes, layout: JpegLayout) -> np.ndarray:
    """(H, W) or (H, W, 3) RGB. Samples of 9 to 16 bits are uint16 counts, not rescaled."""
    if not (_has_all_scans(layout) and _has_all_restart_markers(data, layout)):
        raise ImageError(DAMAGED)
    pixels = _decode_samples(data, layout)
    # An arithmetic encoder may omit trailing zeros, so a short scan is valid there.
    if not layout.is_arithmetic:
        is_zeroed = _has_invalid_zero_run(data, layout)
        if is_zeroed or _is_short_scan_possible(pixels, layout):
            # The decoder never reads past the end of a complete scan.
            padded_data = _insert_filler(data, layout, is_zeroed)
            if not np.array_equal(pixels, _decode_samples(padded_data, layout)):
                raise ImageError(DAMAGED)
    return stretched(pixels, 2**layout.bit_depth - 1) if layout.bit_depth < 8 else pixels


def _decode_samples(data: bytes, layout: JpegLayout) -> np.ndarray:
    if layout.bit_depth == 8 and not layout.is_common_format:
        image = Image.open(io.BytesIO(data), formats=["JPEG"])
        return np.asarray(image if image.mode == "L" else image.convert("RGB"))
    if len(layout.sampling_factors) not in (1, 3):
        raise ImageError(f"is a {layout.bit_depth}-bit CMYK JPEG; save it as grayscale or RGB")
    return imagecodecs.jpeg8_decode(data)


def _has_all_scans(layout: JpegLayout) -> bool:
    """Whether the scans code all 64 coefficients of each component, down to the lowest bit."""
    missing = {key: set(range(64)) for key in layout.sampling_factors}
    for scan in layout.scans:
        first, last, approximation = scan.header[-3:] if layout.is_progressive else (0, 63, 0)
        if approximation & 15 == 0:
            for key in missing.keys() & scan.component_ids:
                missing[key] -= set(range(first, last + 1))
    # Some cameras number the components of the frame and of its only scan differently.
    is_single_scan = len(layout.scans[0].component_ids) == len(missing)
    return (is_single_scan and not layout.is_progressive) or not any(missing.values())


def _compute_mcu_grid(layout: JpegLayout, scan: Scan) -> tuple[np.ndarray, np.ndarray]:
    """Return the MCU size in pixels and the MCU count, each as (horizontal, vertical)."""
    block_side = 1 if layout.is_lossless else 8
    mcu_size = block_side * np.max(list(layout.sampling_factors.values()), axis=0)
    if len(scan.component_ids) == 1:
        mcu_size = mcu_size / layout.sampling_factors[scan.component_ids[0]]
    return mcu_size, np.ceil((layout.width, layout.height) / mcu_size).astype(int)


def _has_all_restart_markers(data: bytes, layout: JpegLayout) -> bool:
    return all(
        len(RESTART_MARKER.findall(data, scan.start, scan.end)) + 1
        >= math.ceil(_compute_mcu_grid(layout, scan)[1].prod() / scan.restart_interval)
        for scan in layout.scans
        if scan.restart_interval
    )


def _is_short_scan_possible(pixels: np.ndarray, layout: JpegLayout) -> bool:
    """Spare most images a second decode: after its data ends, a sequential scan is mid-gray."""
    is_small = layout.width * layout.height <= MAX_SMALL_IMAGE_PIXELS
    if is_small or len(layout.scans) > 1 or not layout.is_common_format:
        return True
    scan = layout.scans[0]
    mcu_size, mcu_counts = _compute_mcu_grid(layout, scan)
    mcu_count = mcu_counts.prod()
    interval = scan.restart_interval or mcu_count
    last_indices = np.append(np.arange(interval, mcu_count, interval), mcu_count) - 1
    rows, columns = np.divmod(last_indices[:, None], mcu_counts[0])
    diagonal = np.arange(8)
    y = (rows * int(mcu_size[1]) + diagonal).clip(max=layout.height - 1)
    x = (columns * int(mcu_size[0]) + diagonal).clip(max=layout.width - 1)
    luma = pixels[y, x] if pixels.ndim == 2 else pixels[y, x] @ (0.299, 0.587, 0.114)
    return bool((np.abs(luma - 128.0) < 1).all(axis=1).any())


def _has_invalid_zero_run(data: bytes, layout: JpegLayout) -> bool:
    """Optimized Huffman tables also code flat areas as zero bytes, but then with no warning."""
    has_zero_run = any(data.find(ZERO_RUN, scan.start, scan.end) >= 0 for scan in layout.scans)
    if not (has_zero_run and layout.is_common_format):
        return False
    try:
        kornia_rs.io.decode_image_jpegturbo(data, "mono")
    except Exception:  # kornia has no exception class of its own.
        return True
    return False


def _insert_filler(data: bytes, layout: JpegLayout, replace_zero_runs: bool) -> bytes:
    """Append `FILLER` to each restart interval of each scan."""
    chunks = []
    offset = 0
    for scan in layout.scans:
        coded_data = data[scan.start : scan.end].rstrip(b"\xff")
        if replace_zero_runs:  # The first zeros of a run may be the end of the scan.
            coded_data = coded_data.replace(ZERO_RUN, ZERO_RUN[: -len(FILLER)] + FILLER)
        coded_data = RESTART_MARKER.sub(lambda marker: FILLER + marker[0], coded_data)
        chunks += [data[offset : scan.start], coded_data, FILLER]
        offset = scan.end
    return b"".join([*chunks, data[offset : layout.end]])
