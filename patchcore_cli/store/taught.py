"""The defective images that a model was taught."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress

import msgspec
import numpy as np


class Reject(msgspec.Struct, frozen=True):
    name: str
    """Its file's, after its folder's."""
    digest: str
    score_before: float
    """Over the threshold, as it scored before it was taught. So above 1, it was flagged already."""
    score_left_out: float = 0.0
    """The same, with all the others taught."""
    score: float = 0.0


@dataclass(frozen=True, eq=False)
class Taught:
    """The pixels are kept, so that they can be scored again after any update."""

    rejects: tuple[Reject, ...]
    canvases: np.ndarray
    """(rejects, H, W, 3) uint8."""
    masks: np.ndarray
    """(rejects, cells) bool: where the defect may be."""

    def without(self, digests: Collection[str]) -> "Taught | None":
        kept = [reject.digest not in digests for reject in self.rejects]
        rejects = tuple(compress(self.rejects, kept))
        return Taught(rejects, self.canvases[kept], self.masks[kept]) if rejects else None

    def followed_by(self, more: "Taught") -> "Taught":
        arrays = (self.canvases, more.canvases), (self.masks, more.masks)
        return Taught(self.rejects + more.rejects, *map(np.concatenate, arrays))
