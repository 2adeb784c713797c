"""`--roi auto`: tell the part from its background by colour."""

from collections.abc import Sequence

import cv2
import msgspec
import numpy as np

COLOURS = 8
COARSE = 3  # Masks are worked out on a canvas this many times smaller.
MARGIN = 0.04  # Kept around the part, as a share of the canvas's side.
DUST = 0.1  # Anything apart and smaller than this share of the largest piece is not the part.
SHADE = 0.15  # A colour within this share of a background colour is that one in another light.
LEAST_PART = 0.02  # Of the canvas.

Colour = tuple[int, int, int]


class Background(msgspec.Struct, frozen=True):
    """Colours found by k-means on the training images."""

    background_colours: tuple[Colour, ...]
    part_colours: tuple[Colour, ...]
    least_area: float = 0.0
    """The smallest share of the canvas that the part covered in training."""

    @classmethod
    def learn(cls, canvases: Sequence[np.ndarray], seed: int) -> "Background | None":
        """None if the images show no part on a background, as with a full-frame texture."""
        from sklearn.cluster import KMeans
        from threadpoolctl import threadpool_limits

        small = np.stack([_shrink(canvas) for canvas in canvases])
        sample = np.random.default_rng(seed).choice(small.reshape(-1, 3), 20_000)
        with threadpool_limits(1):  # Summing in one order keeps the model reproducible.
            count = min(COLOURS, len(np.unique(sample, axis=0)))
            kmeans = KMeans(count, random_state=seed).fit(sample.astype(float))
        labels = _nearest(small, kmeans.cluster_centers_)
        rim = np.concatenate([labels[:, [0, -1]].ravel(), labels[:, :, [0, -1]].ravel()])
        on_rim, overall = (np.bincount(x.ravel(), minlength=count) / x.size for x in (rim, labels))
        colours = [(int(r), int(g), int(b)) for r, g, b in kmeans.cluster_centers_.round()]
        outside = np.flatnonzero(_like(kmeans.cluster_centers_, on_rim > overall / 4))
        found = cls(
            tuple(colours[i] for i in outside),
            tuple(colour for i, colour in enumerate(colours) if i not in outside),
        )
        areas = [float(found._pieces(image).mean()) for image in small]
        if min(areas) < max(LEAST_PART, float(np.median(areas)) / 2):
            return None
        return msgspec.structs.replace(found, least_area=min(areas))

    def marked(self, canvas: np.ndarray) -> np.ndarray:
        """Chequered if much of the part is missing, which ignoring the background would hide."""
        if self._holds_part(self._pieces(_shrink(canvas))):
            return canvas
        ys, xs = np.indices(canvas.shape[:2]) // 7
        return np.where(((ys + xs) % 2 == 0)[..., None], canvas, canvas ^ 128)

    def near_part(self, canvas: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        """(rows, columns) bool: the cells on or near the part, or all if it is missing."""
        pieces = self._pieces(_shrink(canvas))
        if not self._holds_part(pieces):
            return np.ones(grid, bool)
        distance = cv2.distanceTransform(1 - pieces, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        near = (distance <= MARGIN * np.sqrt(pieces.size)).astype(np.float32)
        return cv2.resize(near, grid[::-1], interpolation=cv2.INTER_AREA) > 0

    def _holds_part(self, pieces: np.ndarray) -> bool:
        return pieces.mean() >= 0.7 * self.least_area

    def _pieces(self, small: np.ndarray) -> np.ndarray:
        palette = np.array(self.background_colours + self.part_colours, float)
        part = (_nearest(small, palette) >= len(self.background_colours)).view(np.uint8)
        outlines, _ = cv2.findContours(part, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        least = DUST * max(map(cv2.contourArea, outlines), default=0)
        large = [outline for outline in outlines if cv2.contourArea(outline) > least]
        return cv2.drawContours(np.zeros_like(part), large, -1, 1, cv2.FILLED)


def _shrink(canvas: np.ndarray) -> np.ndarray:
    return cv2.resize(canvas, None, fx=1 / COARSE, fy=1 / COARSE, interpolation=cv2.INTER_AREA)


def _like(colours: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which of the (n, 3) `colours` are the `known` ones, their shadows or their highlights."""
    gaps = np.linalg.norm(colours[:, None] - colours[known], axis=2)
    return (gaps <= SHADE * np.linalg.norm(colours[known], axis=1)).any(axis=1)


def _nearest(pixels: np.ndarray, palette: np.ndarray) -> np.ndarray:
    return ((pixels[..., None, :] - palette) ** 2).sum(axis=-1).argmin(axis=-1)
