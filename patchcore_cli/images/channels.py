"""Color, grayscale and Bayer mosaic images: telling them apart, and demosaicing."""

import cv2
import numpy as np

from patchcore_cli.errors import ImageError

MAX_GRAY_CHROMA = 2  # In 8-bit levels: the largest channel difference that rounding explains.
BLOCK_SIDE = 16
MIN_MOSAIC_RATIO = 1.5  # White noise gives 1, and any other image less.
MIN_MOSAIC_FRACTION = 0.05  # Of the blocks. A mosaic of a gray surface shows no pattern.


def has_color(image: np.ndarray) -> bool:
    """Whether the channels of an (H, W, 3) image with values from 0 to 255 differ anywhere."""
    return bool(np.ptp(image, axis=2).max() > MAX_GRAY_CHROMA)


def is_single_channel(pixels: np.ndarray) -> bool:
    """Whether `pixels` is (H, W), or (H, W, 3) with three copies of one channel."""
    if pixels.ndim == 2:
        return True
    # The sparse sample decides for nearly every color image.
    return all((view == view[..., :1]).all() for view in (pixels[::16, ::16], pixels))


def check_color(pixels: np.ndarray) -> None:
    """Refuse an image without color. A uniform RGB frame passes: it shows a camera fault."""
    if is_single_channel(pixels) and (pixels.ndim == 2 or np.ptp(pixels) > 0):
        channels = "1 channel" if pixels.ndim == 2 else "3 identical channels"
        raise ImageError(
            f"has {channels} (grayscale or a raw mosaic), but the model was fitted on 3 color "
            "channels; set the camera to RGB output, or fit a model on such images"
        )


def is_mosaic(pixels: np.ndarray) -> bool:
    """Whether `pixels` has the 2 x 2 pattern of a color filter array.

    Adjacent pixels of a mosaic have different filters, so along both axes they differ more than
    pixels that are two apart.
    """
    if min(pixels.shape[:2]) < BLOCK_SIDE + 2 or not is_single_channel(pixels):
        return False
    plane = np.atleast_3d(pixels)[..., 0].astype(np.float32)
    height, width = plane.shape
    grid_size = ((width - 2) // BLOCK_SIDE, (height - 2) // BLOCK_SIDE)

    def compute_block_differences(row_offset: int, column_offset: int) -> np.ndarray:
        shifted = plane[row_offset:, column_offset:][: height - 2, : width - 2]
        differences = cv2.absdiff(plane[:-2, :-2], shifted)
        return cv2.resize(differences, grid_size, interpolation=cv2.INTER_AREA)

    vertical = compute_block_differences(1, 0) > MIN_MOSAIC_RATIO * compute_block_differences(2, 0)
    horizontal = compute_block_differences(0, 1) > MIN_MOSAIC_RATIO * compute_block_differences(
        0, 2
    )
    return bool((vertical & horizontal).mean() > MIN_MOSAIC_FRACTION)


def demosaic_image(pixels: np.ndarray, pattern: str | None) -> np.ndarray:
    """A uint8 mosaic with a `pattern` such as "rggb" to RGB. A color image is left as it is."""
    if pattern is None or not is_single_channel(pixels):
        return pixels
    plane = np.ascontiguousarray(np.atleast_3d(pixels)[..., 0])
    return cv2.cvtColor(plane, getattr(cv2, f"COLOR_Bayer{pattern.upper()}2RGB"))
