"""The memory bank: good patches, in the space where all patches are compared."""

from dataclasses import dataclass

import numpy as np

from patchcore_cli.checks.backend import Array, Backend


@dataclass(frozen=True, eq=False)
class Projection:
    mean: np.ndarray
    """(D,) float32."""
    axes: np.ndarray
    """(d, D) float32: the main axes first, each scaled by its whitening."""

    def apply(self, patches: Array, backend: Backend) -> Array:
        """(n, D) to (n, d), once `backend` has loaded the projection."""
        return backend.product(backend.array(patches) - self.mean, self.axes)


@dataclass(frozen=True, eq=False)
class Bank:
    projection: Projection
    rows: np.ndarray
    """(k, d) float16, in the order chosen."""
    sources: np.ndarray
    """(k, 3) int32: each row's image, view and cell."""
    patches: int
    """How many it was chosen from."""
    radius: float
    inertia: float
