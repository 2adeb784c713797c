"""The range of pixel values, fixed at fit time. All values are shares of the type's full scale."""

from collections.abc import Iterable, Sequence

import cv2
import msgspec
import numpy as np

from patchcore_cli.errors import ImageError

FULL_SCALE = {"uint8": 255, "uint16": 65535, "float32": 1}
# 8 to 16 bits in a 16-bit file, then floats that count in such steps.
STEPS = [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
WHITES = [step / 65535 for step in STEPS] + [float(step) for step in STEPS]
SLACK = 0.25  # Of the range. Flat-field correction leaves floats a little outside theirs.
OUTLIER_FRACTION = 0.002  # Of an image's pixels, at each end.
MAX_DEVIATION = 4
MAX_SAMPLE_SIZE = 2**18
MIN_LEVEL_COUNT = 8


def measure_range(pixels: np.ndarray) -> tuple[float, float]:
    """The lowest and highest value of an image's content, as fractions of the type's full scale.

    Deep data may use a small part of that scale, so values that are not content are left out:
    0 and the full scale, which masked, invalid, dead and saturated pixels have, and outliers.
    """
    full_scale = FULL_SCALE[pixels.dtype.name]
    if pixels.dtype == np.uint8:
        return float(pixels.min()) / full_scale, float(pixels.max()) / full_scale
    values = _filter_impulses(pixels)
    is_valid = (values != 0) & (values != full_scale)
    values = values[is_valid] if is_valid.any() else values
    sample = values[:: len(values) // MAX_SAMPLE_SIZE + 1]
    bulk = np.quantile(sample, [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION])
    low, high = _get_inlier_range(values, *bulk)
    return low / full_scale, high / full_scale


def _filter_impulses(pixels: np.ndarray) -> np.ndarray:
    """The flattened median of each 2 x 2 phase, which keeps the colors of a mosaic apart."""
    phases = (pixels[row::2, column::2] for row in (0, 1) for column in (0, 1))
    filtered = [cv2.medianBlur(np.ascontiguousarray(phase), 3) for phase in phases if phase.size]
    return np.concatenate([phase.ravel() for phase in filtered])


def _get_inlier_range(values: np.ndarray, bulk_low: float, bulk_high: float) -> tuple[float, float]:
    """The extremes of the `values` within `MAX_DEVIATION` widths of the bulk's interval."""
    margin = MAX_DEVIATION * (bulk_high - bulk_low) or np.inf
    inliers = values[(values >= bulk_low - margin) & (values <= bulk_high + margin)]
    return float(inliers.min()), float(inliers.max())


class PixelRange(msgspec.Struct, frozen=True):
    black: float = 0.0
    white: float = 1.0
    dimmest: float = 0.0
    """The peak of the darkest training image."""
    types: tuple[str, ...] = ()
    """The training images' sample types."""

    @classmethod
    def of(cls, extremes: Sequence[tuple[float, float]], dtypes: Iterable[str]) -> "PixelRange":
        floors, peaks = zip(*extremes, strict=True)
        # One image with a cluster of dead pixels must not widen the range of all.
        bulk_floor = float(np.quantile(floors, 0.1, method="higher"))
        bulk_peak = float(np.quantile(peaks, 0.9, method="lower"))
        floor, peak = _get_inlier_range(np.array(extremes), bulk_floor, bulk_peak)
        types = tuple(sorted(set(dtypes)))
        white = next((w for w in WHITES if peak <= w * (1 + SLACK * (w == 1))), np.inf)
        if "uint8" in types or floor == peak:
            return cls(0.0, 1.0, min(peaks), types)
        if floor > -SLACK * white and peak > white / 4.1 and peak - floor > white / 16:
            return cls(0.0, white, min(peaks), types)
        # No camera's range, but heights or temperatures, say.
        room = SLACK * (peak - floor)
        return cls(floor - room, peak + room, min(peaks), types)

    @property
    def is_plain(self) -> bool:
        return (self.black, self.white) == (0, 1)

    def check(self, pixels: np.ndarray) -> None:
        """A glint may pass white, and a lamp may fail; neither moves the whole range.

        A dark frame of the training images' own type is for the network to judge.
        """
        if pixels.dtype == np.uint8 and self.is_plain:
            return
        full, span = FULL_SCALE[pixels.dtype.name], self.white - self.black
        low, high = (self.black - SLACK * span) * full, (self.white + SLACK * span) * full
        is_known_type = pixels.dtype.name in self.types
        is_too_high = pixels > high
        if is_known_type:  # The full scale marks invalid pixels, which the range leaves out.
            is_too_high &= pixels != full
        is_bright = np.count_nonzero(is_too_high) > pixels.size / 20
        if is_known_type and not is_bright:
            return
        peak = float(_filter_impulses(pixels).max()) / full
        is_dim = peak - self.black < min((self.dimmest - self.black) / 3, span / 3.9)
        if is_bright or is_dim or np.count_nonzero(pixels < low) > pixels.size / 20:
            raise ImageError(
                f"has another range of values than the model: {pixels.dtype} up to "
                f"{peak * full:g}, where white is {self.white * full:g}; "
                "save it with the bit depth of the training images"
            )

    def is_contrast_lost(self, pixels: np.ndarray) -> bool:
        """Whether the conversion to 8 bits merges many gray levels of `pixels` into a few."""
        level_count = len(np.unique(self.to_8_bits(pixels)))
        return level_count < min(MIN_LEVEL_COUNT, len(np.unique(pixels)) / 2)

    def to_8_bits(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.dtype == np.uint8 and self.is_plain:
            return pixels
        black, gain = self.black_and_gain(FULL_SCALE[pixels.dtype.name])
        return cv2.convertScaleAbs(np.maximum(pixels - np.float32(black), 0), alpha=gain)

    def black_and_gain(self, full_scale: int) -> tuple[float, float]:
        """What to subtract from samples of that type, and to multiply them by, to get 8 bits."""
        return self.black * full_scale, 255 / ((self.white - self.black) * full_scale)
