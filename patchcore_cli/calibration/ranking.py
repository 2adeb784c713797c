"""A rough score for each training image, which a few others with the same defect cannot lower."""

import math
from dataclasses import dataclass

import numpy as np

from patchcore_cli.calibration.threshold import one_each
from patchcore_cli.checks.backend import Array, Backend
from patchcore_cli.checks.check import GoodImages, Query
from patchcore_cli.checks.references import evenly
from patchcore_cli.checks.residuals import unexplained
from patchcore_cli.checks.search import Index
from patchcore_cli.features.background import Background

POOL = 256  # Images that the references are taken from.
ALIKE, ANY = 12, 8  # References.
MOST_ROWS, COLUMNS, SEARCH_COLUMNS = 1024, 384, 128  # Of each.
ODDEST = 24
STAGE = "Comparing the images"


@dataclass(frozen=True, eq=False)
class Ranking:
    """Each array has a row for each image."""

    near: np.ndarray
    """Its score beside the most similar images of its group, which is fair to a rare pose."""
    far: np.ndarray
    """Beside any images of its group, which shows a defect that many share."""
    patches: np.ndarray
    """(images, ODDEST): those that are oddest beside the most similar images."""
    values: np.ndarray
    residuals: np.ndarray

    @classmethod
    def of(cls, good: GoodImages, summaries: np.ndarray, members: np.ndarray) -> "Ranking":
        backend, labels, top = good.index.backend, members.argmax(0), good.config.top_patches
        room = max(2 * ALIKE, POOL // len(members))
        each = (evenly(np.array(one_each(good.parts, inside)), room) for inside in members)
        pool = good.only(np.concatenate(list(each)).tolist())
        step, numbers = (
            math.ceil(len(good.index.extractor.cells) / MOST_ROWS),
            np.array(pool.numbers),
        )
        stored = pool.map(lambda query: query.patches[::step, :COLUMNS].half(), STAGE)
        references = [_Reference(each[:, :SEARCH_COLUMNS], good.index) for each in stored]
        background = _background(good)

        def work(query: Query) -> list[Array]:
            others = np.flatnonzero(query.allows(numbers) & (labels[numbers] == labels[query.part]))
            gaps = np.square(summaries[numbers[others]] - backend.numpy(query.summary())).sum(1)
            ranked = others[np.argsort(gaps, kind="stable")]
            alike, anyhow = ranked[:ALIKE], evenly(ranked, ANY)
            found = {place: references[place].nearest(query) for place in {*alike, *anyhow}}
            distances, rows = (np.array(x) for x in zip(*map(found.get, alike), strict=True))
            # The best match is passed over, since it may be the same defect.
            order = np.argsort(distances, 0)[1 : 1 + ALIKE // 2]
            near = np.take_along_axis(distances, order[:2], 0).mean(0)
            if background:  # Lint and shadows there recur, and are no fault of the part.
                extractor = query.index.extractor
                near *= extractor.from_grid(
                    background.near_part(query.canvas, extractor.framing.grid)
                )
            far = np.sort([found[place][0] for place in anyhow], 0)[len(anyhow) // 2]
            oddest = np.argsort(-near, kind="stable")[:ODDEST]
            images = order[:, oddest].T
            matches = stored[alike[images], rows[images, oddest[:, None]]].astype(np.float32)
            patches = backend.numpy(query.patches)[oddest, :COLUMNS]
            left = unexplained(patches, matches, Backend())[0]
            scores = (np.sort(values)[-top:].mean() for values in (near, far))
            return [*scores, oddest, near[oddest], left.astype(np.float16)]

        return cls(*good.map_arrays(work, STAGE))


def _background(good: GoodImages) -> Background | None:
    if not good.has_pixels or good.index.extractor.background:  # Which is ignored already.
        return None
    canvases = good.sample(ANY).map(lambda query: query.canvas, STAGE)
    return Background.learn(list(canvases), good.config.seed)


class _Reference:
    """The patches of an image that others are compared with."""

    def __init__(self, patches: np.ndarray, index: Index) -> None:
        self._rows = index.backend.array(np.ascontiguousarray(patches))
        self._search = index.backend.searcher(self._rows, index.is_rough)

    def nearest(self, query: Query) -> tuple[np.ndarray, np.ndarray]:
        """The distance of each of the query's patches, and the number of the patch it matches."""
        backend, patches = query.backend, query.patches[:, :SEARCH_COLUMNS]
        numbers = self._search(patches, np.empty(0, int), 1)[:, 0]
        distances = backend.lengths(patches - backend.take(self._rows, numbers)) * query.seen
        return backend.numpy(distances), backend.numpy(numbers)
