"""Whether a frame is as sharp, as bright and framed as the training images were."""

from dataclasses import dataclass, replace
from operator import add
from typing import Self

import cv2
import numpy as np

from patchcore_cli.checks.backend import TINY, Array
from patchcore_cli.checks.check import GoodImages, Query
from patchcore_cli.checks.planes import filtered, padded, pooled

SAMPLE = 512  # Images.
SIDE = 112  # Of the thumbnails that show the framing.
REACH = 16  # How far they are slid over each other.
WHITE, NEARLY_WHITE = 252, 196  # The second may turn white in ordinary light.
# For each reading: its warning, the least margin past the training images, and how many such
# margins further the frame is too poor to judge. Readings are logarithms, and lower is worse.
READINGS = (
    ("blurred", 0.2, 0.25),
    ("blurred", 0.2, 0.25),
    ("dark", 0.35, 2.0),
    ("overexposed", 0.35, 2.0),
    ("overexposed", 0.03, 3.0),
    ("blank", 1.0, 0.0),
)
MARGINS, GRACES = (np.array([row[column] for row in READINGS], np.float32) for column in (1, 2))
PLAINLY = 0.5  # Margins.
LEAST_SHIFT, MOST_SHIFT = 0.008, 0.1  # Of the image's side.
ALIKE = 0.5  # A frame that correlates less with the mean image shows no shift.
STAGE = "Measuring the camera"


@dataclass(frozen=True, eq=False)
class Camera:
    """Each array has a row for each group."""

    limits: np.ndarray
    """(groups, READINGS): a lower reading gives a warning."""
    framings: np.ndarray
    """(groups, SIDE, SIDE) float16: the mean image, in grey and without its shading."""
    play: np.ndarray
    """The farthest that a frame may be shifted. Infinite if the parts lie anywhere."""

    @classmethod
    def learn(cls, good: GoodImages, members: np.ndarray) -> Self:
        """`members` is (groups, images) bool."""
        rows = []
        for inside in members:
            sample = good.only(np.flatnonzero(inside).tolist()).sample(SAMPLE)
            readings, thumbnails = _measure(sample)
            low, middle = np.quantile(readings, [0.01, 0.5], axis=0, method="lower")
            framing, count = thumbnails.mean(0), len(thumbnails)
            doubt = 10 / count  # A few images show only part of the range.
            limits = low - np.maximum((1 + doubt / 5) * MARGINS, (0.5 + doubt) * (middle - low))
            others = ((count * framing - own) / max(1, count - 1) for own in thumbnails)
            shifts, likeness = zip(*map(_shift, thumbnails, others), strict=True)
            play = max(LEAST_SHIFT, (1.2 + doubt) * np.quantile(shifts, 0.99, method="higher"))
            is_fixed = play < MOST_SHIFT and np.median(likeness) > ALIKE
            rows.append((limits, framing.astype(np.float16), play if is_fixed else np.inf))
        limits, framings, plays = map(np.array, zip(*rows, strict=True))
        return cls(limits.astype(np.float32), framings, plays.astype(np.float32))

    def updated(self, added: GoodImages, groups: np.ndarray) -> Self:
        """The `added` images, which are of those `groups`, get no warning from now on."""
        limits, play = self.limits.copy(), self.play.copy()
        for readings, thumbnail, group in zip(*_measure(added), groups, strict=True):
            limits[group] = np.minimum(limits[group], readings - MARGINS / 2)
            play[group] = max(play[group], 1.1 * _shift(thumbnail, self.framings[group])[0])
        return replace(self, limits=limits, play=play)

    def shortfalls(self, query: Query, group: Array) -> Array:
        """(READINGS,): by how many margins each is under its limit."""
        backend = query.backend
        return (
            backend.array(self.limits)[group].reshape(-1) - _readings(query, WHITE)
        ) / backend.array(MARGINS)

    def warnings(self, query: Query, group: int, shortfalls: np.ndarray) -> tuple[str, ...]:
        found = [row[0] for row, lack in zip(READINGS, shortfalls, strict=True) if lack > 0]
        if np.isfinite(self.play[group]):
            shift, likeness = _shift(_thumbnail(query), self.framings[group])
            found += ["shifted"] * bool(shift > self.play[group] and likeness > ALIKE)
        return tuple(dict.fromkeys(found))


def poorness(shortfalls: Array, query: Query, is_flagged: Array = False) -> Array:
    """From 1 to 2 for a frame that is too poor to show a defect, and otherwise 0.

    A large defect, such as a missing label, moves the readings too. So a frame that the checks
    have flagged is put down to the camera only if it is plainly poor.
    """
    xp, worst = query.backend.xp, (shortfalls - query.backend.array(GRACES)).max()
    return xp.where(worst > PLAINLY * is_flagged, 1.05 + xp.clip(worst / 10, 0.0, 0.95), 0 * worst)


def _measure(good: GoodImages) -> list[np.ndarray]:
    return good.map_arrays(lambda query: (_readings(query, NEARLY_WHITE), _thumbnail(query)), STAGE)


def _readings(query: Query, white: int) -> Array:
    extractor, xp = query.index.extractor, query.backend.xp
    (rows, columns), grey = extractor.framing.grid, query.pixels.mean(0)
    # The edge of a mask is always sharp, so the cells beside it hardly count.
    inspected = extractor.on_grid(xp.ones_like(query.seen), xp)
    weights = filtered(inspected, 1, xp.minimum, xp) + TINY * inspected

    def mean(values: Array) -> Array:
        strips = values.reshape(rows, -1, values.shape[1]).mean(1)
        return (strips.reshape(rows, columns, -1).mean(2) * weights).sum() / weights.sum()

    def detail(plane: Array) -> Array:
        """In the direction that has less, since motion blurs only one."""
        wide = padded(plane, 1, xp)
        sums = wide[:-2, 1:-1] + wide[2:, 1:-1], wide[1:-1, :-2] + wide[1:-1, 2:]
        return xp.sqrt(xp.minimum(*(mean(xp.square(each - 2 * plane)) for each in sums)) + 0.01)

    # Noise can pass for the finest detail, and hardly shows at half the size.
    halved = grey if extractor.framing.cell % 2 else pooled(grey, 2, add) / 4
    level = mean(grey)
    light, contrast = level + 5, xp.sqrt(mean(xp.square(grey - level)) + 0.01)
    unclipped = mean(xp.clip(white - grey, 0, 1)) + 0.1
    shares = detail(grey) / light, detail(halved) / light
    return xp.log(xp.stack([*shares, light, 1 / light, unclipped, contrast / light]))


def _thumbnail(query: Query) -> np.ndarray:
    grey = cv2.cvtColor(query.backend.numpy(query.canvas), cv2.COLOR_RGB2GRAY)
    larger = cv2.resize(grey, (3 * SIDE, 3 * SIDE))
    small = cv2.resize(larger, (SIDE, SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    return small - cv2.blur(small, (15, 15))  # The shading stays put when the part moves.


def _shift(thumbnail: np.ndarray, framing: np.ndarray) -> tuple[float, float]:
    """As a share of the side; and the correlation there."""
    middle = framing[REACH:-REACH, REACH:-REACH].astype(np.float32)
    likeness = cv2.matchTemplate(thumbnail, middle, cv2.TM_CCOEFF_NORMED)
    fine = cv2.resize(likeness, None, fx=5, fy=5, interpolation=cv2.INTER_CUBIC)
    _, best, _, place = cv2.minMaxLoc(fine)
    return float(np.hypot(*np.subtract(place, len(fine) // 2))) / 5 / SIDE, best
