"""Crops of a photo, laid out with captions."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from patchcore_cli.analysis.explain import Explanation, Likeness
from patchcore_cli.detector import Inspection
from patchcore_cli.errors import ImageError
from patchcore_cli.features.framing import Framing, size_of
from patchcore_cli.images.decode import file_digest, read_bytes, read_image
from patchcore_cli.render.pictures import shrink, to_rgb
from patchcore_cli.store.model import Model

Panel = tuple[np.ndarray | None, str]  # A picture, if there is one, and its caption.

CROP_CELLS = 7
PANEL = 192
EXPLAINED_REGIONS = 4


def explanation_sheet(inspection: Inspection, explanation: Explanation, model: Model) -> np.ndarray:
    """Each region beside the nearest good patch; then the image beside the closest good ones."""
    photo = to_rgb(inspection.pixels, model.extractor)
    regions = explanation.regions[:EXPLAINED_REGIONS]
    panels = [panel for region in regions for panel in side_by_side(inspection, region, model)]
    panels += [(None, "")] * (-len(panels) % 4)
    panels += [
        (photo, "this image"),
        *(_training_photo(model, image) for image in explanation.similar),
    ]
    return contact_sheet(panels, columns=4)


def side_by_side(inspection: Inspection, region: Likeness, model: Model) -> list[Panel]:
    framing = model.extractor.framing
    found = crop(to_rgb(inspection.pixels, model.extractor), framing, region.cell)
    source, name = _training_photo(model, region.image)
    good = None if source is None else crop(source, framing, region.source_cell)
    return [
        (found, f"found, {region.distance:.3g}"),
        (good, f"{'varied' if region.augmented else 'good'}: {name}"),
    ]


def crop(photo: np.ndarray, framing: Framing, cell: int, cells: int = CROP_CELLS) -> np.ndarray:
    """The surroundings of a cell, with the cell and its neighbours boxed."""
    (x0, y0, x1, y1), (rows, columns) = framing.view(size_of(photo)), framing.grid
    step = np.array([(x1 - x0) / columns, (y1 - y0) / rows])
    centre = np.array([x0, y0]) + (np.array([cell % columns, cell // columns]) + 0.5) * step
    span = np.clip(np.round(cells * step), 1, size_of(photo))
    corner = np.clip(np.round(centre - span / 2), 0, size_of(photo) - span)
    (left, top), (right, bottom) = corner.astype(int), (corner + span).astype(int)
    picture = cv2.resize(
        photo[top:bottom, left:right], (PANEL, PANEL), interpolation=cv2.INTER_CUBIC
    )
    ends = [
        ((centre + side * step - corner) * PANEL / span).astype(int).tolist()
        for side in (-1.5, 1.5)
    ]
    return cv2.rectangle(picture, ends[0], ends[1], (255, 200, 0), 1)


def contact_sheet(panels: Sequence[Panel], columns: int) -> np.ndarray:
    width, height = PANEL + 6, PANEL + 26
    sheet = Image.new("RGB", (columns * width, math.ceil(len(panels) / columns) * height), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for index, (picture, caption) in enumerate(panels):
        x, y = index % columns * width + 3, index // columns * height + 3
        if picture is not None:
            sheet.paste(Image.fromarray(shrink(picture, PANEL)), (x, y))
        draw.text((x, y + PANEL + 2), re.sub(r"[^ -~]", "?", caption[-32:]), "black", font)
    return np.asarray(sheet)


def _training_photo(model: Model, number: int) -> Panel:
    """None if the file has gone or is no longer the one that the model learned from."""
    path = Path(model.path_of(number))
    with suppress(ImageError):
        if file_digest(data := read_bytes(path)) == model.images[number].digest:
            return to_rgb(read_image(data), model.extractor), path.name
    return None, f"{path.name} (not at hand)"
