"""Finding the products, variants or cameras in one training set, from the images' summaries."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from patchcore_cli.checks.backend import Array
from patchcore_cli.checks.bank import Bank

FEWEST = 8  # Parts in a group.
SAMPLE = 2048
APART = 4.0  # The gap between two groups' centres, over the sum of their deviations along it.
WHOLLY = 0.25  # Of the patches' spread. Nearer groups differ only in places, as defects do.
BALANCE = 0.45  # So those must be of like size, and about as tight,
LOOSENESS = 1.5  # or the smaller is taken for defects of the larger.


@dataclass(frozen=True, eq=False)
class Groups:
    """An image belongs to the group of the most similar example. One group needs no examples."""

    examples: np.ndarray
    """(m, 64 or fewer) float16 summaries."""
    labels: np.ndarray
    """(m,) int64: each example's group. The largest is 0."""

    @classmethod
    def find(cls, summaries: np.ndarray, images: Sequence[int], bank: Bank) -> "Groups":
        """Among the `images`, which show distinct parts."""
        examples = summaries[list(images)[:: len(images) // SAMPLE + 1]]
        points = examples.astype(np.float32)
        clusters = _closed_clusters(points) if len(points) >= 2 * FEWEST else []
        spread = float(np.sqrt(bank.rows[:, : points.shape[1]].astype(np.float32).var(0).sum()))
        while pair := _most_alike([points[members] for members in clusters], spread):
            clusters[pair[0]] = np.append(clusters[pair[0]], clusters.pop(pair[1]))
        if len(clusters) < 2:
            return cls.one(summaries)
        clusters.sort(key=lambda members: -len(members))
        labels = np.repeat(np.arange(len(clusters), dtype=np.int64), list(map(len, clusters)))
        return cls(examples[np.concatenate(clusters)], labels)

    @classmethod
    def one(cls, summaries: np.ndarray) -> "Groups":
        return cls(summaries[:0], np.zeros(0, np.int64))

    @property
    def count(self) -> int:
        return int(self.labels.max(initial=0)) + 1

    def of(self, summary: Array, xp: Any = np) -> Array:
        """(1,): the number of its group. There must be several."""
        return self.labels[xp.argmin(xp.square(self.examples - summary).sum(1))[None]]

    def of_each(self, summaries: np.ndarray) -> np.ndarray:
        if not len(self.labels):
            return np.zeros(len(summaries), np.int64)
        return np.concatenate([self.of(each) for each in summaries.astype(np.float32)])


def _closed_clusters(points: np.ndarray) -> list[np.ndarray]:
    """Sets whose members' nearest neighbours all lie within them, and the points nearest those.

    No one's neighbour is a stray between two such sets, so a stray does not join them.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial.distance import cdist

    gaps = cdist(points, points)
    starts = np.arange(len(points)).repeat(FEWEST)
    ends = np.argsort(gaps, axis=1, kind="stable")[:, :FEWEST].ravel()
    graph = csr_array((np.ones(len(ends)), (starts, ends)), shape=gaps.shape)
    labels = connected_components(graph, connection="strong")[1]
    closed = np.flatnonzero(~np.isin(labels, labels[starts[labels[starts] != labels[ends]]]))
    labels = labels[closed[gaps[:, closed].argmin(1)]]
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def _most_alike(clusters: Sequence[np.ndarray], spread: float) -> tuple[int, int] | None:
    """The nearest two that are not groups of their own."""
    alike = {}
    for a, b in combinations(range(len(clusters)), 2):
        small, large = sorted((clusters[a], clusters[b]), key=len)
        axis = np.median(small, 0) - np.median(large, 0)
        gap = float(np.linalg.norm(axis))
        widths = sum(_deviation(each @ axis[:, None]) for each in (small, large))
        tight, loose = sorted(map(_deviation, (small, large)))
        are_peers = len(small) >= BALANCE * len(large) and loose <= LOOSENESS * tight
        if gap**2 <= APART * widths or not (gap > WHOLLY * spread or are_peers):
            alike[a, b] = gap
    return min(alike, key=alike.__getitem__, default=None)


def _deviation(points: np.ndarray) -> float:
    """Robustly: two thirds of the points lie this near to their middle."""
    return float(np.quantile(np.linalg.norm(points - np.median(points, 0), axis=1), 2 / 3))
