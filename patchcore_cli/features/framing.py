"""How an image of any size becomes network inputs, and where each patch lies in it.

The image (or for `paper` its middle) is resized to the *canvas*, which is cut into square *cells*,
one a patch. A canvas too large for one pass is covered by overlapping *tiles*.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import msgspec
import numpy as np
from PIL import Image

from patchcore_cli.config import Config
from patchcore_cli.errors import ImageError, PatchcoreError

Size = tuple[int, int]  # width, height
Box = tuple[float, float, float, float]

ASPECT_SLACK = 1.3
SIZE_SLACK = 2
MOST_STRAYS = 4
OVERLAP_CELLS = 4
DEFECT_PIXELS = 6  # How wide the smallest flaw must be on the canvas.
MAX_CELLS = 250_000


class Framing(msgspec.Struct, frozen=True):
    canvas: Size
    tile: Size
    cell: int
    aspects: tuple[float, float]
    """The least and greatest width / height that is accepted."""
    usual: Size
    """The commonest size in training."""
    crop: float | None
    resample: str
    least_side: float = 0.0
    """The side of a square with the least area that is accepted."""

    @classmethod
    def plan(cls, sizes: Sequence[Size], config: Config, cell: int, step: int) -> "Framing":
        """Frame images of `sizes` for a network whose input sides are multiples of `step`."""
        sizes = _without_strays(sizes)
        ratios = [width / height for width, height in sizes]
        aspect = 1.0 if config.crop else float(np.median(ratios))
        largest = max(
            min(s) * config.crop if config.crop else math.sqrt(s[0] * s[1]) for s in sizes
        )
        shrink = config.max_shrink or math.inf
        if config.min_defect:
            shrink = max(config.min_defect / DEFECT_PIXELS, 0.5)
        # Sides are those of a square with the same area.
        side = max(config.image_size, largest / shrink)
        canvas = [max(step, round(side * aspect**power / step) * step) for power in (0.5, -0.5)]
        if canvas[0] * canvas[1] > MAX_CELLS * cell**2:
            raise PatchcoreError(
                f"these settings make more than {MAX_CELLS:,} patches an image; "
                "raise --min-defect or max_shrink"
            )
        tile = canvas
        if side > 1.25 * config.image_size:  # Below that, one larger pass is cheaper than tiles.
            longest = max(1.25 * config.image_size, 3 * OVERLAP_CELLS * cell)
            tile = [_tile_side(length, longest, OVERLAP_CELLS * cell, step) for length in canvas]
        # A few images of varying shape show only part of the range.
        slack = ASPECT_SLACK * (max(ratios) / min(ratios)) ** min(1.5, 6 / len(ratios))
        return cls(
            (canvas[0], canvas[1]),
            (tile[0], tile[1]),
            cell,
            (min(ratios) / slack, max(ratios) * slack),
            statistics.mode(sizes),
            config.crop,
            config.resample,
            min(side, *(math.sqrt(width * height) for width, height in sizes)) / SIZE_SLACK,
        )

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches."""
        return self.canvas[1] // self.cell, self.canvas[0] // self.cell

    def view(self, size: Size) -> Box:
        """The part of an image of `size` that is inspected."""
        width, height = size
        if self.crop is None:
            return 0, 0, width, height
        side = min(size) * self.crop
        return (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2

    def check_size(self, size: Size) -> None:
        low, high = self.aspects
        if not low <= size[0] / size[1] <= high:
            raise ImageError(
                f"is {size[0]}x{size[1]}, but the model takes a width / height of {low:.2f} to "
                f"{high:.2f}; check the camera, the rotation and the model"
            )
        if size[0] * size[1] < self.least_side**2:
            raise ImageError(
                f"is {size[0]}x{size[1]}, too small to show a defect to a model fitted on "
                f"{self.usual[0]}x{self.usual[1]}; give the photo at its full size"
            )

    def to_canvas(self, pixels: np.ndarray) -> np.ndarray:
        """uint8 grey or RGB, of any size, to (canvas height, canvas width, 3)."""
        halvings, _, view, method = self.resizing(size_of(pixels))
        for _ in range(halvings):
            height, width = pixels.shape[:2]
            if height % 2 or width % 2:
                pixels = cv2.copyMakeBorder(
                    pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE
                )
            pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return np.asarray(Image.fromarray(pixels).resize(self.canvas, method, view).convert("RGB"))

    def resizing(self, size: Size) -> tuple[int, Size, Box, Image.Resampling]:
        """How often an image is halved, its size and view after that, and the filter for the rest.

        Halving takes the mean of four pixels, which is several times quicker than a wide filter.
        """
        if self.resample != "halving":
            return 0, size, self.view(size), Image.Resampling[self.resample.upper()]
        x0, y0, x1, y1 = self.view(size)
        shrink = min((x1 - x0) / self.canvas[0], (y1 - y0) / self.canvas[1])
        halvings = max(0, int(math.log2(shrink)))
        by = 2**halvings
        view = (x0 / by, y0 / by, x1 / by, y1 / by)
        return halvings, (-(-size[0] // by), -(-size[1] // by)), view, Image.Resampling.BICUBIC

    @property
    def tiles(self) -> int:
        return len(self._spans(0)) * len(self._spans(1))

    def cut(self, canvas: Any) -> list[Any]:
        width, height = self.tile
        return [
            canvas[y * self.cell :][:height, x * self.cell :][:, :width]
            for y, _ in self._spans(1)
            for x, _ in self._spans(0)
        ]

    def join(self, grids: Iterable[Any], xp: Any) -> Any:
        """(rows, columns, D) from the grids of the tiles. `xp` is numpy or torch."""
        each = iter(grids)
        strips = [
            xp.concatenate([next(each)[rows, columns] for _, columns in self._spans(0)], 1)
            for _, rows in self._spans(1)
        ]
        return xp.concatenate(strips)

    def _spans(self, axis: int) -> list[tuple[int, slice]]:
        """Each tile's first cell, and those of its cells that are not nearer another's middle."""
        length, tile = self.canvas[axis] // self.cell, self.tile[axis] // self.cell
        if length == tile:
            return [(0, slice(0, tile))]
        count = math.ceil((length - OVERLAP_CELLS) / (tile - OVERLAP_CELLS))
        starts = [i * (length - tile) // (count - 1) for i in range(count)]
        cuts = [0, *((starts[i] + tile + starts[i + 1]) // 2 for i in range(count - 1)), length]
        return [(at, slice(cuts[i] - at, cuts[i + 1] - at)) for i, at in enumerate(starts)]


def size_of(pixels: np.ndarray) -> Size:
    return pixels.shape[1], pixels.shape[0]


def _without_strays(sizes: Sequence[Size]) -> Sequence[Size]:
    """A logo or a phone's photo among a camera's frames must not set the scale or the shapes."""
    width, height = np.median(sizes, axis=0)
    usual = [
        (w, h)
        for w, h in sizes
        if 1 / ASPECT_SLACK <= (w / h) / (width / height) <= ASPECT_SLACK
        and w * h <= 4 * width * height
    ]
    return usual if len(sizes) - len(usual) <= min(MOST_STRAYS, len(sizes) / 10) else sizes


def _tile_side(length: int, longest: float, overlap: int, step: int) -> int:
    count = max(1, math.ceil((length - overlap) / (longest - overlap)))
    return min(length, math.ceil(((length - overlap) / count + overlap) / step) * step)
