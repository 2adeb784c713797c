"""What good patches fail to explain of a patch, measured against what they usually fail to."""

from collections.abc import Callable

import numpy as np

from patchcore_cli.checks.backend import TINY, Array, Backend
from patchcore_cli.checks.check import GoodImages, Query

MIX = 8  # Good patches that explain a patch together.
SOFTNESS = 0.2
FOLDS = 4
SHRINKAGE = 0.01
ENOUGH = 70  # With fewer parts the whitening fades out, as new parts vary in ways they do not.
RELIT_WEIGHT = 0.25  # Of all the relit views together, beside the images as they were taken.


def unexplained(patches: Array, good: Array, backend: Backend) -> tuple[Array, Array]:
    """What a soft mix of (n, MIX, d) `good` patches leaves of (n, d) `patches`, and its weights."""
    xp, offsets = backend.xp, patches[:, None] - good
    squares = backend.squares(offsets)
    weights = xp.exp(-squares / (SOFTNESS * squares.mean(1)[:, None] + TINY))
    weights = weights / weights.sum(1)[:, None]
    return (weights[:, None] @ offsets)[:, 0], weights


def learn_whiteners(
    good: GoodImages, count: int, residuals: Callable[[Query], Array], stage: str
) -> tuple[np.ndarray, tuple[int, ...]]:
    """(FOLDS + 1, d, d) from the held-out `residuals` of `count` images, and the parts used.

    Each but the last leaves out a fold of them. A matrix makes light of the residuals that it was
    made from, which would lower the threshold and raise the false alarms.
    """

    def scatter(query: Query) -> Array:
        left = residuals(query)
        return query.backend.product(left.T, left.T) / len(left)

    plain, relit = good.sample(count), good.relit().sample(count // 4)
    parts = tuple(sorted({*plain.own_parts, *relit.own_parts}))
    scatters = plain.map(scatter, stage)
    weights = np.ones(len(scatters))
    if relit.numbers:  # What light does to a patch must count for little, however steady it was.
        scatters = np.concatenate([scatters, relit.map(scatter, stage)])
        weights = np.append(
            weights, [RELIT_WEIGHT * len(weights) / len(relit.numbers)] * len(relit.numbers)
        )
    folds = np.searchsorted(parts, [*plain.own_parts, *relit.own_parts]) % FOLDS
    whiteners, width = [], scatters.shape[1]
    for used in (weights * (folds != fold) for fold in range(FOLDS + 1)):
        covariance = np.tensordot((used / used.sum()).astype(np.float32), scatters, 1)
        variances, axes = np.linalg.eigh(covariance.astype(float))
        floor = (SHRINKAGE + (ENOUGH / len(set(good.own_parts))) ** 3) * variances.mean() + 1e-12
        whiteners.append((axes / np.sqrt((variances + floor) * width)).T)
    return np.array(whiteners, np.float32), parts


def whitener_for(part: int, whiteners: Array, learned_from: tuple[int, ...]) -> Array:
    """One that has not seen the part."""
    seen = part in learned_from
    return whiteners[learned_from.index(part) % FOLDS if seen else FOLDS]


def squared_gaps(left: Array, right: Array, backend: Backend) -> Array:
    """(len(left), len(right))."""
    mine, theirs = backend.squares(left), backend.squares(right)
    return backend.xp.clip(backend.product(-2 * left, right) + mine[:, None] + theirs, 0, None)
