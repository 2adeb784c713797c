"""Why a region was flagged: the good patch to compare it with, and where that is from."""

from dataclasses import dataclass

import numpy as np

from patchcore_cli.detector import Inspection
from patchcore_cli.store.model import Model

SIMILAR_IMAGES = 3
OF_PATCHES = ("surface", "distance")


@dataclass(frozen=True)
class Likeness:
    """A region's worst patch, and its nearest bank row or the same place on a good part."""

    cell: int
    image: int
    """The training image's number."""
    source_cell: int
    augmented: bool
    """The row is from a turned or flipped view, so it may lie elsewhere in the image."""
    distance: float


@dataclass(frozen=True)
class Explanation:
    regions: list[Likeness]
    similar: list[int]
    """The training images most like this one as a whole."""


def explain(inspection: Inspection, model: Model) -> Explanation:
    query = inspection.query
    gaps = np.square(
        model.calibration.held_out.summaries - query.backend.numpy(query.summary())
    ).sum(axis=1)
    gaps[[suspect.image for suspect in model.calibration.suspects]] = np.inf
    nearest = np.argsort(gaps, kind="stable")[:SIMILAR_IMAGES]
    similar, regions = nearest[np.isfinite(gaps[nearest])].tolist(), []
    for region, patch in inspection.map.regions():
        cell = int(model.extractor.cells[patch])
        image, view, source = similar[0], 0, cell  # What belongs at that place.
        if inspection.result.reason in OF_PATCHES:
            image, view, source = model.bank.sources[int(query.search.rows([patch])[0])].tolist()
        regions.append(Likeness(cell, image, source, view > 0, region.peak))
    return Explanation(regions, similar)


def as_record(explanation: Explanation, model: Model) -> dict[str, object]:
    """The fields that `--explain` adds to a result."""
    rows, columns = model.extractor.framing.grid
    nearest = [
        {
            "image": model.path_of(region.image),
            "at": [
                round((region.source_cell % columns + 0.5) / columns, 3),
                round((region.source_cell // columns + 0.5) / rows, 3),
            ],
            "augmented": region.augmented,
            "distance": region.distance,
        }
        for region in explanation.regions
    ]
    return {"nearest": nearest, "similar": [model.path_of(image) for image in explanation.similar]}
