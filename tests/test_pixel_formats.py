"""Value ranges of deep images, color channels and Bayer mosaics."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, pixels_of, texture, write_images

from patchcore_cli import Detector, ImageError, PatchcoreError, fit
from patchcore_cli.demo import draw_part
from patchcore_cli.images.channels import demosaic_image, is_mosaic
from patchcore_cli.images.pixel_range import measure_range

PATTERNS = ("rggb", "bggr", "grbg", "gbrg")


def load_offset_images(directory):
    paths = sorted(directory.iterdir())
    return [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) + np.uint16(30000) for path in paths]


def make_mosaic(image, pattern="rggb"):
    mosaic = np.empty(image.shape[:2], image.dtype)
    for index, color in enumerate(pattern):
        row, column = divmod(index, 2)
        mosaic[row::2, column::2] = image[row::2, column::2, "rgb".index(color)]
    return mosaic


def draw_green_part(seed):
    image = draw_part(np.random.default_rng([3, seed]), 128, play=0)[0]
    return (image * (0.6, 1, 0.7)).astype(np.uint8)


@pytest.mark.parametrize(
    "case", ["roi", "dead pixels", "hot pixels", "zero border", "saturated border"]
)
def test_pixels_outside_the_content_do_not_widen_the_range(parts, tiny, case):
    images = load_offset_images(parts / "train/good")
    test_images = load_offset_images(parts / "test/good") + load_offset_images(parts / "test/chip")
    content_range = np.ptp(images)
    if case == "roi":
        cv2.imwrite("roi.png", np.pad(np.full((120, 120), 255, np.uint8), 4))
        tiny = tiny.replace(roi="roi.png")
    elif case == "dead pixels":
        images[3][:12, :12] = 7
    elif case == "hot pixels":
        for image in images + test_images:
            image[2:6, 2:6] = 61000
    else:
        for image in images + test_images:
            image[:, :8] = 0 if case == "zero border" else 65535
    model = fit(write_images("deep", images), config=tiny)
    pixel_range = model.extractor.pixel_range
    assert (pixel_range.white - pixel_range.black) * 65535 <= 1.51 * content_range
    assert len(set(model.calibration.parts)) == 24
    detector = Detector(model, tiny)
    scores = [result.score for result in detector.score_many(test_images)]
    assert min(scores[4:]) > max(detector.threshold, *scores[:4])


def test_fit_refuses_to_keep_only_a_few_gray_levels(parts, tiny):
    images = load_offset_images(parts / "train/good")
    for image in images:
        image[:, :20] = 100
    with pytest.raises(PatchcoreError, match=r"fewer than 8 gray levels.*--roi"):
        fit(write_images("deep", images), config=tiny)


def test_color_model_refuses_images_without_color(detector, good):
    gray = cv2.imread(str(good), cv2.IMREAD_GRAYSCALE)
    for image in (gray, make_mosaic(pixels_of(good)), np.dstack([gray] * 3)):
        with pytest.raises(ImageError, match=r"has (1 channel|3 identical).* 3 color channels"):
            detector.score(image)
    assert detector.score(np.zeros((128, 128, 3), np.uint8)).reason == "camera"


def test_color_model_of_format_2_refuses_grayscale_images():
    directory = ROOT / "tests/formats/v2"
    model_path = shutil.copy(directory / "model.patchcore", ".")
    with pytest.raises(ImageError, match="1 channel"):
        Detector.load(model_path).score(pixels_of(directory / "named.png")[..., 0])


@given(st.integers(0, 999), st.sampled_from(PATTERNS), st.floats(0, 30))
def test_mosaic_is_told_from_noise_and_column_patterns(seed, pattern, sigma):
    generator = np.random.default_rng(seed)
    gray = texture(96, 80, seed) + generator.normal(0, sigma, (80, 96))
    assert not is_mosaic(gray)
    assert not is_mosaic(gray + 20 * (np.arange(96) % 2))
    assert is_mosaic(make_mosaic(draw_green_part(seed), pattern))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_demosaicing_restores_the_colors(pattern):
    image = np.full((16, 16, 3), (200, 90, 30), np.uint8)
    np.testing.assert_array_equal(demosaic_image(make_mosaic(image, pattern), pattern), image)


def test_raw_mosaics_need_their_pattern_and_then_show_color_defects(cli, tiny_yaml):
    discolored = draw_green_part(31)
    discolored[50:76, 84:104] = discolored[50:76, 84:104, ::-1] * (1.2, 1, 0.8)
    images = [*map(draw_green_part, range(17)), discolored]
    mosaics = [make_mosaic(image) * np.uint16(16) for image in images]
    options = ("--data", write_images("raw", mosaics[:16]), "-c", tiny_yaml)
    assert cli("fit", *options).refused("raw color mosaic", "--bayer rggb")
    assert not Path("model.patchcore").exists()
    assert cli("fit", *options, "--bayer", "rggb").code == 0
    records = cli("heatmap", write_images("new", mosaics[16:])).records
    assert [record["verdict"] for record in records] == ["ok", "anomaly"]
    assert cli("fit", *options, "--bayer", "mono").code == 0


def test_range_of_a_mosaic_includes_its_brightest_color():
    mosaic = make_mosaic(np.full((32, 32, 3), (3500, 800, 400), np.uint16))
    assert measure_range(mosaic) == (400 / 65535, 3500 / 65535)


def test_one_grayscale_image_does_not_disable_the_channel_check(train, tiny):
    cv2.imwrite(str(train / "003.png"), cv2.imread(str(train / "003.png"), cv2.IMREAD_GRAYSCALE))
    with pytest.raises(PatchcoreError, match=r"003\.png lack the color channels"):
        fit(train, config=tiny.replace(screen=False))
