"""Choosing the few good images that a check stores."""

from collections.abc import Collection, Sequence

import numpy as np

Rows = Sequence[np.ndarray]
"""Arrays with one row for each image."""

GROWTH = 1.5  # Updates may add this much, so that what was just added is not dropped at once.


def evenly(items: np.ndarray, count: int) -> np.ndarray:
    """At most that many, from the first to the last."""
    return items[np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def thinned(arrays: Rows, keys: np.ndarray, count: int, grown: bool = False) -> Rows:
    """The rows whose `keys` cover the others best, by greedy k-center."""
    from patchcore_cli.coreset.points import greedy_k_center

    count = int(GROWTH * count) if grown else count
    if len(keys) <= count:
        return arrays
    kept = np.sort(greedy_k_center(keys, count))
    return [array[kept] for array in arrays]


def dropped(arrays: Rows, images: Collection[int]) -> Rows:
    """Without the rows of those `images`, whose numbers are the first array."""
    kept = ~np.isin(arrays[0], list(images))
    return [array[kept] for array in arrays]
