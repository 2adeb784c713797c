"""Detect a training subdirectory that holds defective parts, from the images and not from names.

Two sibling directories are each scored against the other's rows of the memory bank. Batches of one
product explain each other equally well, and two products equally badly. Defective parts still
explain normal ones, but normal parts do not explain the defects.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import PurePath

import numpy as np

from patchcore_cli.checks.backend import Array
from patchcore_cli.checks.check import GoodImages, Query
from patchcore_cli.checks.surface import SEARCH_COLUMNS

MIN_INSTANCE_COUNT = 3
MIN_REFERENCE_INSTANCE_COUNT = 8
MAX_REFERENCE_COUNT = 3
SAMPLE_SIZE = 48  # Instances of each directory.
SIGNIFICANCE = 0.01  # For all comparisons together.
MIN_ASYMMETRY = 0.4  # The AUROC of one direction minus that of the other.
# Ratios of a directory's kNN distances to those of the reference's own images.
MIN_PRODUCT_RATIO = 1.5  # Of the median patch: another product differs everywhere.
MIN_LOCAL_RATIO = 1.3  # Of the top patches, for a defect that recurs at one position.
MAX_DECILE_FRACTION = 0.25  # The part of their increase that the upper decile may share.


@dataclass(frozen=True)
class Subdirectory:
    path: PurePath
    images: tuple[int, ...]
    """Indices of the training images at any depth below `path`; or directly in it, for a parent."""
    is_parent: bool = False


def find_anomalous_subdirectory(
    images: GoodImages, paths: Sequence[str], verified: Collection[int], outliers: Collection[int]
) -> tuple[Subdirectory, Subdirectory] | None:
    """A directory of the images at `paths` that differs as defects do, and its reference.

    The `verified` images are never suspected. Nor is a lone subdirectory of `outliers`, which are
    excluded from the model already.
    """
    from scipy.stats import mannwhitneyu

    @cache
    def measure_distances(queries: tuple[int, ...], reference: Subdirectory) -> np.ndarray:
        """(instances, 3): the top, upper-decile and median patch distance of each query image."""
        others = np.setdiff1d(images.numbers, reference.images).tolist()
        sample = images.only(queries).sample(SAMPLE_SIZE).excluding(others)
        distances = np.sort(sample.map(_compute_knn_distances, "Comparing subdirectories"))
        top = distances[:, -images.config.top_patches :].mean(axis=1)
        return np.column_stack([top, *np.quantile(distances, [0.9, 0.5], axis=1)])

    def compare_directories(
        queries: tuple[int, ...], reference: Subdirectory
    ) -> tuple[float, float, Array]:
        """The AUROC against the reference's leave-one-out scores, its p-value, and the ratios."""
        distances = measure_distances(queries, reference)
        baseline = measure_distances(reference.images, reference)
        test = mannwhitneyu(distances[:, 0], baseline[:, 0], alternative="greater")
        ratios = np.median(distances, axis=0) / (np.median(baseline, axis=0) + 1e-9)
        return test.statistic / len(distances) / len(baseline), test.pvalue, ratios

    pairs = list(_list_pairs(images, paths, set(verified), set(outliers)))
    peak_ratios = {}
    for candidate, reference in pairs:
        auroc, p_value, ratios = compare_directories(candidate.images, reference)
        peak_ratio, decile_ratio, median_ratio = ratios
        if p_value > SIGNIFICANCE / len(pairs) or median_ratio > MIN_PRODUCT_RATIO:
            continue
        # A difference at a fixed position is symmetric, so verifying either side accepts it.
        is_local = (
            peak_ratio > MIN_LOCAL_RATIO
            and decile_ratio - 1 < MAX_DECILE_FRACTION * (peak_ratio - 1)
            and not set(reference.images) <= set(verified)
        )
        if is_local or auroc - compare_directories(reference.images, candidate)[0] > MIN_ASYMMETRY:
            peak_ratios[candidate, reference] = peak_ratio
    return max(peak_ratios, key=peak_ratios.__getitem__, default=None)


def _list_pairs(
    images: GoodImages, paths: Sequence[str], verified: set[int], outliers: set[int]
) -> Iterator[tuple[Subdirectory, Subdirectory]]:
    """Each directory that may be suspected, with each of its largest siblings."""
    bank_images = set(images.index.bank.sources[:, 0].tolist())

    def count_instances(directory: Subdirectory) -> int:
        return len({images.parts[image] for image in directory.images if image in bank_images})

    for siblings in _group_siblings(paths):
        references = sorted(siblings, key=count_instances, reverse=True)[:MAX_REFERENCE_COUNT]
        is_lone = sum(not sibling.is_parent for sibling in siblings) == 1
        for sibling in siblings:
            unverified = tuple(image for image in sibling.images if image not in verified)
            candidate = Subdirectory(sibling.path, unverified, sibling.is_parent)
            is_excluded = is_lone and outliers.issuperset(unverified)
            if is_excluded or count_instances(candidate) < MIN_INSTANCE_COUNT:
                continue
            for reference in references:
                if (
                    reference != sibling
                    and count_instances(reference) >= MIN_REFERENCE_INSTANCE_COUNT
                ):
                    yield candidate, reference


def _group_siblings(paths: Sequence[str]) -> list[list[Subdirectory]]:
    """For each directory that branches: its subdirectories, and the images directly in it."""
    tree: dict[PurePath, dict[PurePath, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, path in enumerate(paths):
        parents = list(PurePath(path).parents)
        for child, parent in zip([parents[0], *parents], parents, strict=False):
            tree[parent][child].append(index)
    return [
        [
            Subdirectory(child, tuple(indices), child == parent)
            for child, indices in children.items()
        ]
        for parent, children in tree.items()
        if len(children) > 1
    ]


def _compute_knn_distances(query: Query) -> Array:
    """(cells,): the distance from each patch to its nearest bank row that is not excluded."""
    backend = query.backend
    rows = query.index.neighbours(query.patches[:, :SEARCH_COLUMNS], query.excluded, 1)[:, 0]
    return backend.lengths(query.patches - backend.take(query.index.rows, rows)) * query.seen
