"""The training images in the bank's space, where the checks go through them many times."""

import numpy as np
import torch

from patchcore_cli.checks.bank import Projection
from patchcore_cli.coreset.matrix import empty_matrix
from patchcore_cli.features.extractor import Embedding
from patchcore_cli.progress import track
from patchcore_cli.store.features import Features
from patchcore_cli.training.run import Run


class ProjectedFeatures:
    """The first and the last view of each of this rank's images. A large set goes to the disk."""

    def __init__(self, features: Features, projection: Projection, run: Run) -> None:
        extractor, manifest, backend = features.extractor, features.manifest, run.backend
        images, mine = run.read(features, range(len(manifest.images)))
        kept = [(i, is_last) for i in images for is_last in (False, True)[: manifest.views[i]]]
        self._places = {key: place for place, key in enumerate(kept)}
        self._ignored = np.empty((len(kept), len(extractor.cells)), bool)
        shape = (*self._ignored.shape, len(projection.axes))
        self._patches = empty_matrix(shape, torch.float32, "cpu")
        size = (len(kept), *extractor.framing.canvas[::-1], 3)
        self._canvases = empty_matrix(size, torch.uint8, "cpu") if manifest.has_pixels else None
        project = backend.load(projection).apply
        for views in track(mine, len(images), "Reading features", run.progress):
            for is_last, view in ((False, views.original), (True, views.last)):
                if (place := self._places.get((views.image, is_last))) is not None:
                    self._store(place, view, project(view.patches, backend).cpu())

    def __contains__(self, image: int) -> bool:
        return (image, False) in self._places

    def view(self, image: int, is_last: bool = False) -> Embedding:
        place = self._places[image, is_last]
        rows = slice(place, place + 1)
        canvas = None if self._canvases is None else self._canvases[rows][0].numpy()
        return Embedding(canvas, self._patches[rows][0], self._ignored[place], is_projected=True)

    def _store(self, place: int, view: Embedding, patches: torch.Tensor) -> None:
        rows = slice(place, place + 1)
        self._patches[rows], self._ignored[place] = patches[None], view.ignored
        if self._canvases is not None:
            self._canvases[rows] = torch.tensor(view.canvas[None])
