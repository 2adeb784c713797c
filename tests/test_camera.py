import shutil
from dataclasses import replace

import cv2
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support import pixels_of

from patchcore_cli import Config, Detector, fit
from patchcore_cli.calibration.camera import MARGINS

FAULTS = {
    "blurred": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 2),
    "dark": lambda pixels: pixels // 8,
    "overexposed": lambda pixels: cv2.convertScaleAbs(pixels, alpha=4),
    "blank": lambda pixels: np.full_like(pixels, 120),
}


@pytest.fixture(scope="module")
def lenient(detector):
    """No check flags anything."""
    return Detector(detector.model, Config(threshold=1000, device="cpu"))


def test_ordinary_frames_get_no_warning(detector, parts, good):
    relit = [cv2.convertScaleAbs(pixels_of(good), alpha=gain) for gain in (0.8, 1.2)]
    assert {result.warnings for result in detector.score_many([parts / "test", *relit])} == {()}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_frame_too_poor_to_show_a_defect_is_never_ok(lenient, good, fault):
    result = lenient.score(FAULTS[fault](pixels_of(good)))
    assert (result.verdict, result.reason, fault in result.warnings) == ("anomaly", "camera", True)
    assert result.score > result.threshold
    assert [region.box for region in result.regions] == [(0, 0, 128, 128)]


def test_motion_blur_in_one_direction_is_blur(lenient, good):
    assert lenient.score(cv2.blur(pixels_of(good), (7, 1))).warnings == ("blurred",)


def test_a_frame_that_still_shows_defects_is_judged_and_gets_a_warning(lenient, good):
    pixels = pixels_of(good)
    for warning, frame in (("dark", pixels // 2), ("shifted", np.roll(pixels, 4, 1))):
        result = lenient.score(frame)
        assert (result.verdict, result.warnings) == ("ok", (warning,))


def test_a_defect_that_takes_some_detail_away_keeps_its_reason_and_place(detector, bad):
    calibration, camera = detector.model.calibration, detector.model.calibration.camera
    shortfall = camera.shortfalls(detector.inspect(bad).query, 0)[0]
    limits = camera.limits.copy()
    limits[0, 0] += (0.5 - shortfall) * MARGINS[0]
    strict = replace(calibration, camera=replace(camera, limits=limits))
    model, usual = replace(detector.model, calibration=strict), detector.score(bad)
    assert Detector(model, Config(device="cpu")).score(bad) == replace(usual, warnings=("blurred",))
    assert Detector(model, Config(device="cpu", threshold=1000)).score(bad).reason == "camera"


def test_the_edge_of_a_mask_does_not_hide_blur(parts, tiny, good):
    Image.fromarray(np.tri(128, k=40, dtype=np.uint8) * 255).save("roi.png")
    masked = Detector(fit(parts, config=tiny.replace(roi="roi.png")), tiny)
    frames = pixels_of(good), FAULTS["blurred"](pixels_of(good))
    assert [masked.score(frame).warnings for frame in frames] == [(), ("blurred",)]


def test_every_output_and_the_export_say_so(cli, model, good):
    frame = FAULTS["blurred"](pixels_of(good))
    Image.fromarray(frame).save("soft.png")
    for style in ("table", "jsonl", "csv", "junit"):
        assert "blurred" in cli("score", "soft.png", "--format", style).out
    assert cli("export", "--threshold", 1000).code == 0
    score, anomaly, _ = onnxruntime.InferenceSession("model.onnx").run(
        None, {"pixels": frame[None]}
    )
    expected = cli("score", "soft.png", "--threshold", 1000).records[0]["score"]
    assert (score[0], anomaly[0]) == (pytest.approx(expected, 1e-3), True)


def test_update_learns_a_poor_frame_only_by_force(cli, model, good):
    Image.fromarray(FAULTS["blurred"](pixels_of(good))).save("soft.png")
    refused = cli("update", "soft.png")
    assert refused.refused("--force")
    assert "soft.png: is too blurred" in refused.err
    assert cli("update", "soft.png", "--force").code == 0
    (record,) = cli("score", shutil.copy("soft.png", "again.png")).records
    assert (record["verdict"], record["warnings"]) == ("ok", [])
