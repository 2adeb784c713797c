"""Defect descriptors and cluster crops come from the first reported region."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import holds, pixels_of

from patchcore_cli import Config, Detector
from patchcore_cli.defects import Example, Labels, describe
from patchcore_cli.detector import Inspection
from patchcore_cli.images.decode import read_image
from patchcore_cli.render.sheets import defect_crop

GRID_SIDE = 24
WEAK_SPOT = np.s_[40:50, 40:50]
STRONG_SPOT = np.s_[78:88, 78:88]


def draw_spots(path, *spots):
    """The weak spot has a blue tint, and the strong spot is pure red."""
    pixels = pixels_of(path)
    for spot in spots:
        pixels[spot] = (255, 0, 0) if spot == STRONG_SPOT else pixels[spot] * (0.7, 0.7, 1)
    return pixels


def compute_reference_descriptor(query, candidates):
    """The descriptor that models store, by brute force over the `candidates` patches."""
    patches = query.patches[candidates]
    all_distances = cdist(patches, query.index.rows)
    distances = all_distances.min(1)
    peak = distances.max()
    inside = distances >= 0.8 * peak
    weights = np.exp((distances / peak - 1) / 0.05) * inside
    weights /= weights.sum()
    feature = weights @ patches
    offset = feature - weights @ query.index.rows[all_distances.argmin(1)]
    shape = np.log([1 / (weights**2).sum(), inside.sum(), peak]) * [0.125, 0.125, 0.75]
    return np.r_[feature / np.linalg.norm(feature), offset / np.linalg.norm(offset), shape]


@pytest.fixture
def region_patches(monkeypatch):
    """Make the detector report the weak spot alone, as a check other than kNN distance can."""
    patches = np.zeros((GRID_SIDE, GRID_SIDE), bool)
    patches[7:10, 7:10] = True
    build_inspection = Detector._inspection

    def report_weak_spot(detector, pixels, query, judged) -> Inspection:
        values = 9 * patches.ravel().astype(np.float32)
        judged = replace(judged, score=9.0, map=lambda _: values, is_too_poor=False)
        return build_inspection(detector, pixels, query, judged)

    monkeypatch.setattr(Detector, "_inspection", report_weak_spot)
    return patches.ravel()


@pytest.mark.parametrize("runtime", ["", "torch"])
def test_defect_type_and_crop_ignore_farther_patch_outside_region(
    detector, good, region_patches, runtime, monkeypatch
):
    query = detector.inspect(draw_spots(good, WEAK_SPOT, STRONG_SPOT)).query
    assert not region_patches[query.search.farthest(1)[1][0]]
    expected = compute_reference_descriptor(query, region_patches)
    queries = [detector.inspect(draw_spots(good, spot)).query for spot in (WEAK_SPOT, STRONG_SPOT)]
    stored = [
        compute_reference_descriptor(queries[0], region_patches),
        compute_reference_descriptor(queries[1], slice(None)),
    ]
    examples = (Example("a", "tint", True), Example("b", "red", True))
    model = replace(detector.model, labels=Labels(examples, np.float32(stored)))

    monkeypatch.setenv("PATCHCORE_RUNTIME", runtime)
    labeled = Detector(model, Config(device="cpu"))
    inspection = labeled.inspect(draw_spots(good, WEAK_SPOT, STRONG_SPOT))
    (region,) = inspection.result.regions
    assert holds(region.box, 45, 45)
    assert inspection.result.defect_type == "tint"
    np.testing.assert_allclose(describe(inspection.query, inspection.map), expected, atol=2e-3)
    crop = read_image(defect_crop(inspection))
    assert not ((crop[..., 0] > 200) & (crop[..., 1] < 60)).any()


def test_descriptors_match_stored_whole_image_descriptors(detector, parts, good):
    for path in [good, *parts.glob("test/stain/*"), *parts.glob("test/chip/*")]:
        inspection = detector.inspect(path)
        expected = compute_reference_descriptor(inspection.query, slice(None))
        actual = describe(inspection.query, inspection.map)
        np.testing.assert_allclose(actual[:-3], expected[:-3], atol=0.02)
        np.testing.assert_allclose(actual[-3:], expected[-3:], atol=0.1)
