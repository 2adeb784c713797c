"""What the readers of all formats share: the limits, and what a stored sample means."""

import logging
import math

import cv2
import numpy as np

from patchcore_cli.errors import ImageError

# A fixed list, because some of Pillow's other readers start outside programs.
FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "PPM", "GIF", "JPEG2000", "AVIF")
STILL_MAGIC = (
    rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0"
    rb"|P[1-6]\s+(#|\d+\s+\d+\s)|\0\0..ftyp(avi[fs]|hei[cx]|mif1)|\0\0\0\x0c(jP|JXL)"
    rb"|\xff\x4f\xff\x51|P[Ff]\s+\d+\s+\d+\s"
)
MAX_PIXELS = 160_000_000
TOO_LARGE = f"larger than the limit of {MAX_PIXELS:,} pixels; crop or shrink it"
SEVERAL = "holds several pages or frames; save each as a file of its own"
DAMAGED = "cannot be decoded: the file is damaged or cut short"


def check_size(pixels: int) -> None:
    if not 0 < pixels <= MAX_PIXELS:
        raise ImageError(TOO_LARGE if pixels else "has no pixels")


def silence(library: str) -> None:
    """Python prints a library's log to stderr unless it has a handler."""
    logger = logging.getLogger(library)
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())


def upright(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Turned as an EXIF or TIFF orientation says; any value but 2 to 8 leaves it as it is."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels


def is_thumbnail(small: np.ndarray, large: np.ndarray) -> bool:
    """Whether `small` is `large` at half its size or less."""
    (height, width), scale = small.shape[:2], small.shape[1] / large.shape[1]
    if width > math.ceil(large.shape[1] / 2) or abs(height - scale * large.shape[0]) > 2:
        return False
    coarse = [
        cv2.resize(
            picture[..., :3].mean(axis=2, dtype=np.float32), (8, 8), None, 0, 0, cv2.INTER_AREA
        )
        for picture in (small, large)
    ]
    if np.allclose(coarse[0], coarse[1], rtol=0.02):  # An even surface has no pattern to match.
        return True
    a, b = (picture.astype(float).ravel() - picture.mean() for picture in coarse)
    return bool(a @ b > 0.9 * np.linalg.norm(a) * np.linalg.norm(b))


def stretched(samples: np.ndarray, white: int) -> np.ndarray:
    """Counts from 0 to `white`, on the full scale of uint8 or, if they need it, of uint16."""
    full, dtype = (255, np.uint8) if white <= 255 else (65535, np.uint16)
    table = np.rint(np.arange(white + 1) / white * full).astype(dtype)
    return table.take(samples, mode="clip")


def from_cmyk(inks: np.ndarray) -> np.ndarray:
    """(H, W, 4 + extra) to (H, W, 3 + extra), of the same type. Rounds as Pillow does."""
    white = np.iinfo(inks.dtype).max if inks.dtype.kind in "iu" else 1
    colour = inks.copy()
    paper = (white - inks[..., 3]) / white
    for channel in range(3):
        light = (white - inks[..., channel]) * paper
        colour[..., 1 + channel] = light if white == 1 else np.rint(light)
    return colour[..., 1:]
