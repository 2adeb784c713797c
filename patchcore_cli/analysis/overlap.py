"""Recognising a training image among test images, where it would pass only by being remembered."""

from pathlib import Path

import numpy as np

from patchcore_cli.detector import Inspection
from patchcore_cli.images.decode import file_digest, read_bytes
from patchcore_cli.store.model import Model

ROWS = 24  # Of the bank, from each part.
COPY = 0.5  # A copy is this much nearer to one part's rows than to any other's.


class TrainingSet:
    """Works from the model alone. A copy may have been saved again, or at another size."""

    def __init__(self, model: Model) -> None:
        images, (image, view, cell) = model.images, model.bank.sources.T
        self._digests = {True: {e.digest for e in images}, False: {e.digest for e in model.rejects}}
        parts = model.calibration.parts[image]
        order = np.flatnonzero(view == 0)[np.argsort(parts[view == 0], kind="stable")]
        kept = order[np.arange(len(order)) - parts[order].searchsorted(parts[order]) < ROWS]
        self._rows = model.bank.rows[kept].astype(np.float32)
        self._patches = model.extractor.cells.searchsorted(cell[kept])
        self._parts = np.unique(parts[kept], return_inverse=True)[1]

    def holds(self, inspection: Inspection, as_good: bool) -> bool:
        """A taught defect is known by its file alone."""
        digests = self._digests[as_good]
        if digests and file_digest(read_bytes(Path(str(inspection.result.path)))) in digests:
            return True
        if not as_good:
            return False
        patches = inspection.query.backend.numpy(inspection.query.patches)
        gaps = np.linalg.norm(self._rows - patches[self._patches], axis=1)
        means = np.sort(np.bincount(self._parts, gaps) / np.bincount(self._parts))
        return len(means) > 1 and bool(means[0] < COPY * means[1])
