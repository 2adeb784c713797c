"""Telling the residuals of known defects from those of good parts, by kernel ridge regression."""

import numpy as np

from patchcore_cli.checks.backend import TINY, Array, Backend

EXAMPLES = 4  # Patches of each image that it learns from.
RIDGE = 0.3
GAIN = 3.0  # A patch just like a known defect counts 1 + GAIN times.
FADE = 0.03  # The gain sets in over this much, so that rounding cannot make a score jump.


class KernelRidge:
    """Gives about 1 for a residual that points as the `bad` ones do, and 0 for the `good` ones.

    Each is (images, n, d). The owners number the parts that those images show.
    """

    def __init__(
        self, good: np.ndarray, bad: np.ndarray, good_owners: np.ndarray, bad_owners: np.ndarray
    ) -> None:
        rows = np.vstack([each.reshape(-1, good.shape[2]) for each in (good, bad)], dtype="f4")
        self.directions = _unit(rows, Backend())
        self._owners = np.append(good_owners.repeat(good.shape[1]), bad_owners.repeat(bad.shape[1]))
        gram = _kernel(rows, self.directions, Backend())
        self._inverse = np.linalg.inv(gram + RIDGE * np.eye(len(rows), dtype=np.float32))
        self.weights = self._inverse[:, good.shape[0] * good.shape[1] :].sum(1)

    def likeness(self, residuals: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        weights = self.weights if weights is None else weights
        return likeness(residuals.astype(np.float32), self.directions, weights, Backend())

    def held_out(self, residuals: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """(images, n): the `likeness` of (images, n, d) residuals, as if never fitted on them."""
        found = np.empty(residuals.shape[:2], np.float32)
        for image, owner in enumerate(owners):
            own = np.flatnonzero(self._owners == owner)
            theirs = np.linalg.solve(self._inverse[np.ix_(own, own)], self.weights[own])
            weights = self.weights - theirs @ self._inverse[own]
            found[image] = self.likeness(residuals[image], weights)
        return found


def likeness(residuals: Array, directions: Array, weights: Array, backend: Backend) -> Array:
    return (_kernel(residuals, directions, backend) * weights).sum(1)


def boosted(values: Array, likenesses: Array) -> Array:
    """The (..., n) `values` of an image's oddest patches, in falling order, after the gain."""
    fade = ((values / (values[..., -1:] + TINY) - 1) / FADE).clip(0, 1)
    return values * (1 + GAIN * fade * likenesses).clip(0.5, None)


def _kernel(residuals: Array, directions: Array, backend: Backend) -> Array:
    """The squared cosine, where that is positive."""
    return backend.product(_unit(residuals, backend), directions).clip(0, None) ** 2


def _unit(vectors: Array, backend: Backend) -> Array:
    return vectors / (backend.lengths(vectors)[:, None] + TINY)
