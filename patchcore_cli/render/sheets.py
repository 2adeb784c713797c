"""The picture folders of `audit` and `cluster`."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from patchcore_cli.checks.maps import PatchMap
from patchcore_cli.detector import Inspection
from patchcore_cli.features.extractor import stretch
from patchcore_cli.features.framing import size_of
from patchcore_cli.files import is_signed, write_signed
from patchcore_cli.images.decode import read_image
from patchcore_cli.render import heatmaps, panels, pictures
from patchcore_cli.store.model import Model

if TYPE_CHECKING:
    from patchcore_cli.analysis.audit import Audit
    from patchcore_cli.analysis.cluster import Grouping
    from patchcore_cli.analysis.flagged import Defect

SHEET_CROPS = 48
CLUSTER_PICTURE = re.compile(r"(cluster-\d+|noise|silhouette|sweep|tree)\.png")


def draw_audit(audit: "Audit", folder: Path) -> dict[str, str]:
    """Returns the picture of each image that has one."""
    return {
        e.path: str(_draw(e.path, e.map, audit, folder)) for e in audit.entries if e.map is not None
    }


def _draw(image: str, values: np.ndarray, audit: "Audit", folder: Path) -> Path:
    photo = pictures.to_rgb(read_image(image), audit.extractor)
    level = min(audit.limit, 0.95 * float(values.max()))
    patch_map = PatchMap(audit.extractor, size_of(photo), lambda _: values, level)
    drawn = pictures.signed_png(heatmaps.overlay(photo, patch_map, audit.limit))
    return pictures.write_for(image, folder, "overlay.png", drawn)


def draw_found_parts(model: Model, path: Path) -> None:
    """What `--roi auto` keeps of some training images, outlined in green."""
    background = model.extractor.background
    plain = replace(model.extractor, background=None, requires_color=False)
    assert background is not None
    shown, count = [], len(model.images)
    for image in map(model.path_of, range(0, count, math.ceil(count / 8))):
        canvas = plain.prepare(read_image(image))
        near = stretch(background.near_part(canvas, plain.framing.grid), size_of(canvas))
        outlined = heatmaps.outline(canvas.copy(), near, (0, 200, 0))
        shown.append((outlined, Path(image).name))
    write_signed(path, pictures.signed_png(panels.contact_sheet(shown, 4)), "picture")


def defect_crop(inspection: Inspection) -> bytes:
    """Crop at the first region's peak or, with no region, at the largest kNN distance."""
    extractor = inspection.map.extractor
    regions = inspection.map.regions()
    patch_index = regions[0][1] if regions else int(inspection.query.search.farthest(1)[1][0])
    worst = int(extractor.cells[patch_index])
    return pictures.jpeg(
        panels.crop(pictures.to_rgb(inspection.pixels, extractor), extractor.framing, worst)
    )


def draw_clusters(defects: Sequence["Defect"], grouping: "Grouping", folder: Path) -> None:
    for stale in folder.glob("*.png"):  # An earlier run may have had more clusters.
        if CLUSTER_PICTURE.fullmatch(stale.name) and is_signed(stale, "picture"):
            stale.unlink()
    for label in np.unique(grouping.labels).tolist():
        members = [defects[index] for index in grouping.members(label)[:SHEET_CROPS]]
        crops = [
            (read_image(defect.picture), "/".join(Path(defect.path).parts[-2:]))
            for defect in members
        ]
        sheet = panels.contact_sheet(crops, min(8, len(crops)))
        name = f"cluster-{label}.png" if label >= 0 else "noise.png"
        write_signed(folder / name, pictures.signed_png(sheet), "picture")
