"""Which pixels a drawing marks."""

import cv2
import numpy as np

from patchcore_cli.errors import ImageError

REMEDY = "save it as a PNG with white regions on black"
RINGING = 18  # Pixels from an edge that JPEG disturbs: a block of colour, and its smoothing.


def mask_of(colour: np.ndarray, extra: np.ndarray, is_blotchy: bool) -> np.ndarray:
    """(H, W) bool, from (H, W, 1 or 3) colours and the (H, W, N) other channels that vary.

    A blotchy format may leave faint, flat blocks anywhere, which look like regions with low ids.
    """
    grey = colour.max(axis=2)
    is_plain = np.ptp(colour, axis=(0, 1)).max() <= grey.max() / 16
    if extra.shape[2] == 0:
        return grey > 0 if is_plain else _regions(grey, is_blotchy)
    opaque = _regions(extra[..., 0], is_blotchy)
    # Black is background in the colours, and marks a region where it is opaque.
    black = np.mean(grey[opaque] == 0)
    if extra.shape[2] > 1 or (not is_plain and black > 0.05):
        raise ImageError(f"its colours and its alpha channel mark different regions; {REMEDY}")
    return opaque


def _regions(grey: np.ndarray, is_blotchy: bool) -> np.ndarray:
    """All but the background where regions carry ids; with soft edges, what is half covered."""
    floor, peak = float(grey.min()), float(grey.max())
    is_numbered = grey.dtype.kind == "u" and peak < 32
    if floor > 0 and (is_numbered or floor >= peak / 2):
        raise ImageError(f"has several shades, but no black or clear background; {REMEDY}")
    levels = np.maximum(grey.astype(np.float32) - max(floor, 0), 0)
    marked = levels > 0
    if is_numbered or not (marked & (levels <= levels.max() / 2)).any():
        return marked
    # A soft edge is a slope. An id is a plateau, or has no brighter neighbour.
    slope = marked & (_most(levels, 1) > levels) & ~_most(_spread(levels, 1) == 0, 1)
    if slope.sum() <= (marked & ~_least(marked, 1)).sum() / 10:
        return marked
    return _half_covered(levels, is_blotchy)


def _half_covered(levels: np.ndarray, is_blotchy: bool) -> np.ndarray:
    """Each patch of non-zero pixels is cut at half its brightness, the brightest patches first."""
    count, patches = cv2.connectedComponents((levels > 0).view(np.uint8))
    peaks = np.zeros(count, np.float32)
    np.maximum.at(peaks, patches.ravel(), levels.ravel())
    faint = peaks.max() / 16
    spread = _spread(levels, 3)
    mask = np.zeros(levels.shape, bool)

    def holding(pixels: np.ndarray) -> np.ndarray:
        return np.bincount(patches[pixels], minlength=count) > 0

    is_broad = holding(_least(levels, 2) > faint)
    while (peak := peaks.max()) > faint:
        brightest = peaks > 0.75 * peak
        inside = brightest[patches]
        middle = inside & (levels > peak / 10) & (levels < 0.55 * peak)
        if (_least(middle, 3) & (spread < peak / 20)).any():
            raise ImageError(f"has grey areas with soft edges, marked or not; {REMEDY}")
        mask |= inside & (levels > peak / 2)
        is_ringing = ~holding(~_most(mask, RINGING)) & ~is_broad & (peaks < peak / 2)
        peaks[brightest | is_ringing] = 0
    # What is left is noise, or a region with a low id.
    return mask if is_blotchy else mask | ((peaks > 0) & holding(spread == 0))[patches]


def _most(pixels: np.ndarray, radius: int) -> np.ndarray:
    """The largest value within `radius` of each pixel."""
    square = np.ones((2 * radius + 1,) * 2, np.uint8)
    if pixels.dtype == bool:
        return cv2.dilate(pixels.view(np.uint8), square).view(bool)
    return cv2.dilate(pixels, square)


def _least(pixels: np.ndarray, radius: int) -> np.ndarray:
    return ~_most(~pixels, radius) if pixels.dtype == bool else -_most(-pixels, radius)


def _spread(levels: np.ndarray, radius: int) -> np.ndarray:
    return _most(levels, radius) - _least(levels, radius)
