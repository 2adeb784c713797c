"""An image's map as an overlay, a mask or floats."""

import io
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from patchcore_cli.checks.maps import PatchMap
from patchcore_cli.detector import Inspection
from patchcore_cli.render.legend import legend
from patchcore_cli.render.pictures import signed_png, to_rgb, write_for
from patchcore_cli.store.model import Model

Kind = Literal["overlay", "mask", "raw"]

# Multiples of the model's threshold, with the colour and the opacity of the wash at each.
SCALE = np.array(
    [
        [0.85, 255, 230, 60, 0.0],
        [1.0, 255, 160, 0, 0.3],
        [1.25, 240, 30, 30, 0.4],
        [1.75, 170, 0, 120, 0.45],
    ]
)
RED = (255, 0, 0)


def overlay(photo: np.ndarray, patch_map: PatchMap, threshold: float) -> np.ndarray:
    """The photo, washed with colour where it nears the threshold, and with its regions outlined."""
    heat = patch_map.smooth(SCALE[0, 0] * threshold) / (threshold or 1)
    inspected = patch_map.inspected()[..., None]
    steps = cv2.convertScaleAbs(heat, alpha=255 / SCALE[-1, 0])
    table = _colours(0)
    opacity = np.repeat(table[:, 3:], 3, axis=1)
    # photo * keep + wash, both coloured while small. `keep` is 0 where nothing was inspected.
    keep, wash = (
        patch_map.place(
            cv2.applyColorMap(steps, colours.astype(np.uint8)[:, None]) * inspected,
            cv2.INTER_LINEAR,
        )
        for colours in (255 * (1 - opacity), table[:, :3] * opacity)
    )
    picture = cv2.add(cv2.multiply(photo, cv2.max(keep, (90, 90, 90, 0)), scale=1 / 255), wash)
    return outline(picture, patch_map.mask(), RED) if np.isfinite(patch_map.level) else picture


def with_legend(inspection: Inspection, model: Model) -> np.ndarray:
    """The overlay, with its legend at the bottom; or at the top, if a region lies there."""
    scale, photo = model.calibration.threshold.value, to_rgb(inspection.pixels, model.extractor)
    picture, (height, width) = overlay(photo, inspection.map, scale), photo.shape[:2]
    colours, ends = _colours(SCALE[0, 0])[:, :3].astype(np.uint8), scale * SCALE[[0, -1], 0]
    strip = legend(inspection.result, colours, ends, width, round((height * width) ** 0.5))[:height]
    boxes = [region.box for region in inspection.result.regions]
    is_low = [box[3] > height - len(strip) for box in boxes if box[0] < strip.shape[1]]
    top = 0 if any(is_low) else height - len(strip)
    picture[top : top + len(strip), : strip.shape[1]] = strip
    return picture


def _colours(start: float) -> np.ndarray:
    """(256, 4): the wash and its opacity, from that multiple of the threshold to the highest."""
    steps = np.linspace(start, SCALE[-1, 0], 256)
    return np.stack([np.interp(steps, SCALE[:, 0], column) for column in SCALE.T[1:]], 1)


def outline(picture: np.ndarray, mask: np.ndarray, colour: tuple[int, int, int]) -> np.ndarray:
    """Draws on `picture`."""
    edges, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(picture, edges, -1, colour, max(1, round(np.sqrt(mask.size) / 250)))


def write_heatmap(inspection: Inspection, model: Model, kind: Kind, folder: Path) -> Path:
    image, frame = str(inspection.result.path), inspection.result.frame
    if kind == "raw":
        buffer = io.BytesIO()
        np.save(buffer, inspection.map.heatmap())
        return write_for(image, folder, "raw.npy", buffer.getvalue(), frame)
    if kind == "mask":
        picture = inspection.map.mask().view(np.uint8) * np.uint8(255)
    else:
        picture = with_legend(inspection, model)
    return write_for(image, folder, f"{kind}.png", signed_png(picture), frame)
