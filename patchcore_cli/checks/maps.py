"""From a value for each patch to maps, masks and boxes in the image's own pixels."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from patchcore_cli.features.extractor import Extractor, stretch
from patchcore_cli.features.framing import Framing, Size
from patchcore_cli.parallel import lazy

FINE = 9  # Mask points to a cell's side. Odd, so that one lies on the cell's centre.
BLUR = 4.0  # In canvas pixels, as in the paper.


@dataclass(frozen=True)
class Region:
    box: tuple[int, int, int, int]
    """x0, y0, x1, y1 in the upright image; the ends are exclusive."""
    area: int
    peak: float


@dataclass(frozen=True, eq=False)
class PatchMap:
    extractor: Extractor
    size: Size
    values: Callable[[float], np.ndarray]
    """(cells,) float32: see `Finding.map`."""
    level: float
    """Patches above this are part of a region. Infinite for a good image."""
    seen: np.ndarray | None = None
    """(cells,) bool: false for the background under `--roi auto`."""

    def smooth(self, level: float = 0.0) -> np.ndarray:
        """The map at the size of the canvas. Away from what is above `level`, it may be 0."""
        grid = self.extractor.on_grid(self.values(level)).astype(np.float32)
        return _blurred(cv2.resize(grid, self.extractor.framing.canvas), BLUR)

    def inspected(self) -> np.ndarray:
        """Bool, at the size of the canvas. A piece may be missing where only background is seen."""
        cells = np.ones(len(self.extractor.cells), bool)
        if self.seen is not None and not self.seen.all():
            cells = self.seen | self.extractor.with_neighbours(self._flagged > self.level)
        return stretch(self.extractor.on_grid(cells), self.extractor.framing.canvas)

    def heatmap(self) -> np.ndarray:
        """(H, W) float32 on the scale of the score; 0 where not inspected."""
        return self.place(self.smooth(), cv2.INTER_LINEAR)

    def mask(self) -> np.ndarray:
        """(H, W) bool: the regions."""
        return self.place(self._fine_mask.view(np.uint8), cv2.INTER_NEAREST_EXACT).view(bool)

    def place(self, picture: np.ndarray, interpolation: int) -> np.ndarray:
        """Stretch a picture of the canvas over the image, with zeros where it is not inspected."""
        (x0, y0, x1, y1), (width, height) = (
            _whole_view(self.extractor.framing, self.size),
            self.size,
        )
        placed = cv2.resize(picture, (x1 - x0, y1 - y0), interpolation=interpolation)
        if placed.shape[:2] != (height, width):
            placed = cv2.copyMakeBorder(
                placed, y0, height - y1, x0, width - x1, cv2.BORDER_CONSTANT
            )
        if self.extractor.roi is not None:
            placed[~stretch(self.extractor.roi, self.size)] = 0
        return placed

    def regions(self) -> list[tuple[Region, int]]:
        """Each region with the number of its farthest patch, worst first."""
        if self.level == np.inf:
            return []
        labels, stats, at_centres = self._components
        order = np.argsort(-self._flagged, kind="stable")
        found, firsts = np.unique(at_centres[order], return_index=True)
        x0, y0, x1, y1 = _whole_view(self.extractor.framing, self.size)
        across, down = (x1 - x0) / labels.shape[1], (y1 - y0) / labels.shape[0]
        regions = []
        for patch in order[np.sort(firsts[found > 0])]:
            x, y, width, height, area = stats[at_centres[patch]].tolist()
            left, top = min(x0 + round(x * across), x1 - 1), min(y0 + round(y * down), y1 - 1)
            right, bottom = x0 + round((x + width) * across), y0 + round((y + height) * down)
            box = (left, top, max(right, left + 1), max(bottom, top + 1))
            pixels = max(1, round(area * across * down))
            regions.append((Region(box, pixels, float(self._flagged[patch])), int(patch)))
        return regions

    def get_worst_region_patches(self) -> np.ndarray | None:
        """(cells,) bool: the patches of the first of `regions`, or None if there is no region."""
        regions = self.regions()
        if not regions:
            return None
        patch_labels = self._components[2]
        return patch_labels == patch_labels[regions[0][1]]

    @lazy
    def _components(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The mask's connected components: label image, statistics and (cells,) patch labels."""
        _, labels, stats, _ = cv2.connectedComponentsWithStats(self._fine_mask.view(np.uint8))
        patch_labels = labels[FINE // 2 :: FINE, FINE // 2 :: FINE].ravel()[self.extractor.cells]
        return labels, stats, patch_labels

    @lazy
    def _flagged(self) -> np.ndarray:
        return self.values(self.level)

    @lazy
    def _fine_mask(self) -> np.ndarray:
        """Where the interpolated map is above the level, and a disc on each cell that is."""
        grid = self.extractor.on_grid(self._flagged)
        size = (grid.shape[1] * FINE, grid.shape[0] * FINE)
        above = np.zeros(size[::-1], np.uint8)
        above[FINE // 2 :: FINE, FINE // 2 :: FINE] = grid > self.level
        discs = cv2.dilate(above, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (FINE, FINE)))
        return (cv2.resize(grid, size) > self.level) | (discs > 0)


def enlarging_matrix(framing: Framing, size: Size, axis: int) -> np.ndarray:
    """(pixels, cells) along x or y: `PatchMap.heatmap` is a product with one on each side."""
    (start, end), cells = _whole_view(framing, size)[axis::2], framing.grid[1 - axis]
    lit = cv2.resize(np.eye(cells, dtype=np.float32), (framing.canvas[axis], cells))
    lines = cv2.resize(_blurred(lit, 1e-3), (end - start, cells))
    return np.pad(lines.T, ((start, size[axis] - end), (0, 0)))


def _blurred(picture: np.ndarray, down: float) -> np.ndarray:
    return cv2.GaussianBlur(picture, (0, 0), BLUR, sigmaY=down, borderType=cv2.BORDER_REFLECT)


def _whole_view(framing: Framing, size: Size) -> tuple[int, int, int, int]:
    x0, y0, x1, y1 = map(round, framing.view(size))
    return x0, y0, max(x1, x0 + 1), max(y1, y0 + 1)
