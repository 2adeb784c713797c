"""Sorting defects into kinds, with scikit-learn's algorithms and parameters taken from the data."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn import cluster, metrics
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from patchcore_cli.config import Config
from patchcore_cli.errors import PatchcoreError

FIND_THEIR_OWN_K = ("dbscan", "meanshift", "affinity")
TAKE_A_RADIUS = ("dbscan", "meanshift", "birch")
MOST_IMAGES = {
    "affinity": 3000,
    "meanshift": 3000,
    "spectral": 5000,
    "agglomerative": 10_000,
    "dbscan": 10_000,
    "birch": 10_000,
}
MOST_CLUSTERS_TRIED = 12
SILHOUETTE_IMAGES = 2000
NEIGHBOURS = 3
MEANSHIFT_AXES = 4
FAR = 1.5  # Times the median distance from a cluster's centre.


@dataclass(frozen=True)
class Trial:
    clusters: int
    inertia: float
    silhouette: float


@dataclass(frozen=True, eq=False)
class Grouping:
    labels: np.ndarray
    """(n,): 0 is the largest cluster, and -1 is noise."""
    affinities: np.ndarray
    """(n, K); each row sums to 1."""
    distances: np.ndarray
    """(n,): from the centre of the image's own cluster."""
    misfits: np.ndarray
    """(n,) bool: noise, or far from that centre."""
    trials: list[Trial]

    def members(self, label: int) -> np.ndarray:
        """A cluster's images, from its representative outwards."""
        inside = np.flatnonzero(self.labels == label)
        return inside[np.argsort(self.distances[inside], kind="stable")]

    @property
    def representatives(self) -> list[int]:
        return [int(self.members(label)[0]) for label in range(self.affinities.shape[1])]


def check_settings(config: Config) -> None:
    method = config.cluster_method
    if config.clusters and method in FIND_THEIR_OWN_K:
        raise PatchcoreError(
            f"{method} finds the number of clusters itself; drop --clusters, or use kmeans"
        )
    if config.cluster_radius and method not in TAKE_A_RADIUS:
        raise PatchcoreError(f"cluster_radius is for {', '.join(TAKE_A_RADIUS)}, not {method}")


def group(points: np.ndarray, config: Config, sweep: bool = False) -> Grouping:
    """Group (n, E) descriptors. `sweep` tries other numbers of clusters even if one is given."""
    check_settings(config)
    method, distinct = config.cluster_method, len(np.unique(points, axis=0))
    if len(points) > MOST_IMAGES.get(method, np.inf):
        raise PatchcoreError(
            f"{method} would not finish on {len(points):,} images; use --method minibatch"
        )
    if (config.clusters or 1) > distinct:
        raise PatchcoreError(
            f"cannot sort {distinct} distinct images into {config.clusters or 'any'} clusters"
        )
    if config.clusters == 1 or (distinct < 3 and not config.clusters):
        return _grouping(points, np.zeros(len(points), int), [])
    if method in FIND_THEIR_OWN_K:
        return _grouping(points, _labels(points, None, config), [])
    counts = {config.clusters} if config.clusters else set()
    if sweep or not counts:
        # The silhouette creeps up as clusters shrink to pairs, so stop well short of that.
        most = min(MOST_CLUSTERS_TRIED, max(2, round(distinct**0.5)))
        counts |= set(range(2, most + 1))
    found = {count: _labels(points, count, config) for count in sorted(counts)}
    trials = [
        Trial(
            count,
            float(np.square(points - _centres(points, labels)[labels]).sum()),
            _silhouette(points, labels),
        )
        for count, labels in found.items()
    ]
    best = config.clusters or max(trials, key=lambda trial: trial.silhouette).clusters
    return _grouping(points, found[best], trials)


def _labels(points: np.ndarray, count: int | None, config: Config) -> np.ndarray:
    """Numbered by falling size."""
    with warnings.catch_warnings(action="ignore"):
        if config.cluster_method == "meanshift":
            # In hundreds of dimensions all gaps are alike, and any window holds one image or all.
            points = PCA(min(MEANSHIFT_AXES, *points.shape), svd_solver="full").fit_transform(
                points
            )
        labels = _algorithm(points, count, config).fit_predict(points)
    names, sizes = np.unique(labels[labels >= 0], return_counts=True)
    ranks = {name: rank for rank, name in enumerate(names[np.argsort(-sizes, kind="stable")])}
    return np.array([ranks.get(label, -1) for label in labels])


def _algorithm(points: np.ndarray, count: int | None, config: Config) -> Any:
    seed, radius, size = config.seed, config.cluster_radius, len(points)

    def spacing(quantile: float) -> float:
        """The distance within which that share of the images have a few neighbours."""
        gaps, _ = NearestNeighbors(n_neighbors=min(size - 1, NEIGHBOURS)).fit(points).kneighbors()
        return max(float(np.quantile(gaps[:, -1], quantile)), 1e-6)

    match config.cluster_method:
        case "kmeans":
            return cluster.KMeans(count, n_init=10, random_state=seed)
        case "minibatch":
            return cluster.MiniBatchKMeans(count, n_init=10, random_state=seed)
        case "agglomerative":
            return cluster.AgglomerativeClustering(count)
        case "birch":
            return cluster.Birch(threshold=radius or spacing(0.5) / 4, n_clusters=count)
        case "spectral" if count and count < size:
            nearest = min(size - 1, 10)
            return cluster.SpectralClustering(
                count, affinity="nearest_neighbors", n_neighbors=nearest, random_state=seed
            )
        case "spectral":
            return cluster.AgglomerativeClustering(count)  # One image a cluster.
        case "dbscan":
            return cluster.DBSCAN(radius or spacing(0.75), min_samples=NEIGHBOURS + 1)
        case "meanshift":
            return cluster.MeanShift(bandwidth=radius or 1.5 * spacing(0.75))
        case "affinity":
            return cluster.AffinityPropagation(damping=0.8, max_iter=500, random_state=seed)


def _grouping(points: np.ndarray, labels: np.ndarray, trials: list[Trial]) -> Grouping:
    if labels.max() < 0:
        return Grouping(
            labels, np.zeros((len(points), 0)), np.zeros(len(points)), labels < 0, trials
        )
    gaps = metrics.pairwise_distances(points, _centres(points, labels)).astype(float)
    own = np.where(labels < 0, gaps.min(axis=1), gaps[np.arange(len(points)), labels])
    usual = float(np.median(own[own > 1e-3])) if (own > 1e-3).any() else 1.0
    affinities = softmax(-2 * np.square(gaps / usual), axis=1)
    return Grouping(labels, affinities, own, (labels < 0) | (own > FAR * usual), trials)


def _centres(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.stack([points[labels == label].mean(axis=0) for label in range(labels.max() + 1)])


def _silhouette(points: np.ndarray, labels: np.ndarray) -> float:
    if not 1 < labels.max() + 1 < len(points):
        return 0.0
    return float(
        metrics.silhouette_score(points, labels, sample_size=SILHOUETTE_IMAGES, random_state=0)
    )
