"""Everything that turns an image into patches, as plain data that any runtime can run."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import cv2
import msgspec
import numpy as np

from patchcore_cli.config import BayerPattern, Precision
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.features.background import Background
from patchcore_cli.features.framing import Framing, size_of
from patchcore_cli.images.channels import check_color, demosaic_image
from patchcore_cli.images.decode import read_mask
from patchcore_cli.images.pixel_range import PixelRange

PAPER_WIDTH = 512  # What each layer contributes to a patch in the paper's code.


class Architecture(msgspec.Struct, frozen=True):
    backbone: str
    layers: tuple[int, ...]
    channels: tuple[int, ...]
    cell: int
    """Input pixels to a patch."""
    step: int
    """The sides of an input are multiples of this."""
    normalize: bool
    context: float | Literal["paper"]
    precision: Precision


@dataclass(frozen=True, eq=False)
class Embedding:
    """All that the checks learn of an image. The arrays are numpy's or torch's."""

    canvas: Any
    """(H, W, 3) from 0 to 255."""
    patches: Any
    """(cells, D) floats."""
    ignored: Any
    """(cells,) bool: the patches that `--roi auto` leaves out of the score.

    They are embedded all the same. Painting them over would draw edges for the network to see.
    """
    is_projected: bool = False
    """The patches are in the bank's space already."""


@dataclass(frozen=True, eq=False)
class Extractor:
    architecture: Architecture
    framing: Framing
    pixel_range: PixelRange
    weights: dict[str, np.ndarray]
    graph: np.ndarray
    """The bytes of the network in ONNX form, whose inputs are the pixels and `weights`."""
    roi: Any = None
    """None, or (H, W) bool: true where to inspect. It is stretched to each image."""
    background: Background | None = None
    bayer: BayerPattern | None = None
    """The color filter pattern with which single-channel images are demosaiced."""
    requires_color: bool = False
    """All training images have color, so a grayscale image would hide color defects."""

    def prepare(
        self,
        pixels: np.ndarray,
        change: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """Decoded pixels to the canvas: (height, width, 3) uint8. `change` augments the image."""
        if self.requires_color and self.bayer is None:
            check_color(pixels)
        # Blanked before resizing, so that no pixel outside bleeds into one inside.
        pixels = blank_outside(self.roi, pixels)
        self.pixel_range.check(pixels)
        pixels = self.convert_to_uint8(pixels)
        canvas = self.framing.to_canvas(
            pixels if change is None else blank_outside(self.roi, change(pixels))
        )
        return canvas if self.background is None else self.background.marked(canvas)

    def convert_to_uint8(self, pixels: np.ndarray) -> np.ndarray:
        """Decoded pixels to 8-bit grayscale or RGB of the same size."""
        return demosaic_image(self.pixel_range.to_8_bits(pixels), self.bayer)

    def embedding(self, canvas: Any, embed: Callable[[Any], Any]) -> Embedding:
        ignored = np.zeros(len(self.cells), bool)
        if self.background is not None:
            ignored = ~self.background.near_part(canvas, self.framing.grid).ravel()
        return Embedding(canvas, embed(canvas), ignored)

    def patches_of(self, grids: Iterable[Any], xp: Any) -> Any:
        """(cells, D), from what the network made of each tile. `xp` is numpy or torch."""
        return self.from_grid(self.framing.join(grids, xp))

    def on_grid(self, values: Any, xp: Any = np) -> Any:
        """(cells, ...) to (rows, columns, ...), with zeros where nothing is inspected."""
        if self.roi is not None:
            places = np.full(math.prod(self.framing.grid), len(self.cells))
            places[self.cells] = np.arange(len(self.cells))
            values = xp.concatenate([values, xp.zeros_like(values[:1])])[places]
        return values.reshape(*self.framing.grid, *values.shape[1:])

    def from_grid(self, grid: Any) -> Any:
        """(rows, columns, ...) to (cells, ...)."""
        values = grid.reshape(-1, *grid.shape[2:])
        return values if self.roi is None else values[self.cells]

    def with_neighbours(self, chosen: np.ndarray) -> np.ndarray:
        """(cells,) bool: the `chosen` cells, and those that touch them."""
        grown = cv2.dilate(self.on_grid(chosen.view(np.uint8)), np.ones((3, 3), np.uint8))
        return self.from_grid(grown) > 0

    def check_roi(self, roi: str | None) -> None:
        """Refuse a setting that names another mask than the stored one, which would be ignored."""
        if roi not in (None, "auto") and (
            self.roi is None or not np.array_equal(read_mask(str(roi)), self.roi)
        ):
            raise PatchcoreError(
                f"the mask {roi} is not the one that was fitted with; fit again with it"
            )

    @cached_property
    def cells(self) -> np.ndarray:
        """The inspected cells, numbered row by row. An image has one patch for each."""
        rows, columns = self.framing.grid
        if self.roi is None:
            return np.arange(rows * columns)
        inside = self.framing.to_canvas(self.roi.view(np.uint8) * np.uint8(255))[..., 0] > 127
        return np.flatnonzero(inside.reshape(rows, self.framing.cell, columns, -1).any(axis=(1, 3)))

    @property
    def width(self) -> int:
        """Values in a patch vector."""
        channels = self.architecture.channels
        return (
            PAPER_WIDTH * len(channels) if self.architecture.context == "paper" else sum(channels)
        )


def blank_outside(roi: np.ndarray | None, pixels: np.ndarray) -> np.ndarray:
    return (
        pixels if roi is None else cv2.copyTo(pixels, stretch(roi, size_of(pixels)).view(np.uint8))
    )


def stretch(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A bool mask at another size."""
    return cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT).view(bool)
