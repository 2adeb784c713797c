import os
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from support import pixels_of, spawn, write_images

from patchcore_cli import Config, Detector, ImageError, PatchcoreError, fit
from patchcore_cli.images.decode import read_image

LOSSLESS = ["png", "bmp", "tif", "webp", "pnm"]
NAMES = [
    "a b.png",
    "불량.PNG",
    'it\'s "x".png',
    "[red]x[b].png",
    "two\nlines.png",
    "\x1b[31m.png",
    os.fsdecode(b"caf\xe9.png"),
]


@pytest.fixture
def grey(bad):
    return np.array(Image.open(bad).convert("L"))


@pytest.fixture(scope="module")
def any_color_detector(detector):
    """Accepts grayscale images too, as a model of grayscale and color products does."""
    extractor = replace(detector.model.extractor, requires_color=False)
    return Detector(replace(detector.model, extractor=extractor), Config(device="cpu"))


@pytest.mark.parametrize("suffix", LOSSLESS)
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_every_lossless_format_scores_alike(any_color_detector, bad, suffix, mode):
    image = Image.open(bad).convert(mode)
    image.save(f"x.{suffix}", lossless=True)
    Path(f"x.{suffix}").rename("wrong.JPG")
    assert (
        any_color_detector.score("wrong.JPG").score
        == any_color_detector.score(image.convert("RGB")).score
    )


@pytest.mark.parametrize("mode", ["P", "LA", "RGBA", "1"])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_mode_scores_alike(any_color_detector, bad, mode, suffix):
    image = Image.open(bad).convert(mode)
    image.save(f"x.{suffix}")
    assert (
        any_color_detector.score(f"x.{suffix}").score
        == any_color_detector.score(image.convert("RGB")).score
    )


@pytest.mark.parametrize("suffix", ["png", "tif", "pnm"])
def test_sixteen_bits_score_like_eight(any_color_detector, bad, grey, suffix):
    for picture in (grey, pixels_of(bad)):
        deep = picture.astype(np.uint16) * 257
        cv2.imwrite(f"x.{suffix}", deep if deep.ndim == 2 else deep[..., ::-1])
        np.testing.assert_array_equal(read_image(f"x.{suffix}"), deep)
        assert (
            any_color_detector.score(f"x.{suffix}").score == any_color_detector.score(picture).score
        )


def test_big_endian_and_float_tiff(any_color_detector, bad, grey):
    Image.fromarray((grey.astype(np.uint16) * 256 + 128).astype(">u2")).save("big.tif")
    Image.fromarray(grey / np.float32(255)).save("float.tif")
    cv2.imwrite(
        "colour.tif", pixels_of(bad)[..., ::-1] / np.float32(255), [cv2.IMWRITE_TIFF_COMPRESSION, 1]
    )
    assert Path("big.tif").read_bytes()[:2] == b"MM"
    for name, plain in (("big.tif", grey), ("float.tif", grey), ("colour.tif", bad)):
        assert any_color_detector.score(name).score == any_color_detector.score(plain).score


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_exif_orientation(bad, suffix):
    upright, exif = Image.open(bad).crop((0, 0, 128, 100)), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(f"x.{suffix}", exif=exif, lossless=True)
    np.testing.assert_array_equal(read_image(f"x.{suffix}"), upright)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg_is_near(detector, bad, mode):
    Image.open(bad).convert(mode).save("x.jpg", quality=97, subsampling=0)
    assert np.abs(read_image("x.jpg").astype(int) - pixels_of(bad)).mean() < 2
    assert detector.score("x.jpg").score == pytest.approx(detector.score(bad).score, rel=0.1)


@pytest.mark.parametrize("white", [1023, 4095])
def test_ten_and_twelve_bits_keep_their_contrast(detector, train, tiny, bad, white):
    def deep(path):
        return (pixels_of(path) * (white / 255)).round().astype(np.uint16)

    for path in train.iterdir():
        cv2.imwrite(str(path), deep(path)[..., ::-1])
    twelve = Detector(fit(train, config=tiny), tiny)
    assert twelve.score(deep(bad)).score == pytest.approx(detector.score(bad).score, 1e-3)
    dark = np.zeros((128, 128, 3), np.uint8)  # The lamp has failed.
    assert twelve.score(dark.astype(np.uint16)).verdict == "anomaly"
    for model, image in (
        (twelve, bad),
        (twelve, pixels_of(bad).astype(np.uint16) * 257),
        (detector, deep(bad)),
        (detector, pixels_of(bad).astype(float)),
    ):
        with pytest.raises(ImageError, match="another range"):
            model.score(image)
    (train / "eight.png").write_bytes(bad.read_bytes())
    if white == 1023:
        with pytest.raises(PatchcoreError, match="1 of 25"):
            fit(train, config=tiny)


def stuck(pixels):
    deep = pixels.astype(np.uint16) * 4
    deep[3, 3] = 65535
    return deep


@pytest.mark.parametrize(
    "convert",
    [
        stuck,
        lambda p: p / np.float32(160),
        lambda p: p / np.float32(50) - 9,
        lambda p: p + np.uint16(30000),
    ],
)
def test_data_in_no_cameras_range_keeps_its_contrast(cli, train, tiny, good, bad, convert):
    def converted(paths):
        return [convert(np.array(Image.open(path).convert("L"))) for path in paths]

    model = fit(write_images("deep", converted(sorted(train.iterdir())), "tif"), config=tiny)
    assert np.ptp(model.extractor.prepare(converted([good])[0])) > 40
    records = cli("heatmap", write_images("new", converted([good, bad]), "tif")).records
    assert [record["verdict"] for record in records] == ["ok", "anomaly"]


def test_a_folder_that_cannot_be_listed_is_reported(cli, model, parts, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("chip"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    verdicts = [record["verdict"] for record in cli("score", parts / "test").records]
    assert (len(verdicts), verdicts.count("error")) == (13, 1)


@pytest.mark.parametrize("suffix", ["tif", "gif", "webp", "png"])
def test_several_pages_are_refused(good, bad, suffix):
    Image.open(good).save(f"x.{suffix}", save_all=True, append_images=[Image.open(bad)])
    with pytest.raises(ImageError, match="several pages"):
        read_image(f"x.{suffix}")


def test_several_pictures_in_one_pnm_are_refused(good):
    Image.open(good).save("x.ppm")
    with pytest.raises(ImageError, match="several pages"):
        read_image(Path("x.ppm").read_bytes() * 2)


@pytest.mark.parametrize("suffix", [*LOSSLESS, "jpg"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.95])
def test_a_truncated_file_is_an_error(good, suffix, share):
    Image.open(good).save(path := Path(f"x.{suffix}"))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ImageError):
        read_image(path)


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_under_a_memory_cap(model, good, side):
    data = bytearray(good.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("huge.png").write_bytes(data)
    cap = "from resource import *; setrlimit(RLIMIT_DATA, (2**30, 2**30))\n"
    cap += "setrlimit(RLIMIT_CPU, (20, 20))"
    done = spawn("score", "huge.png", "--threads", 1, prelude=cap)
    assert (done.returncode, b"limit of 160,000,000 pixels" in done.stdout) == (2, True)


def test_odd_names_are_fitted_scored_drawn_and_stay_text(cli, train, tiny_yaml):
    for path, name in zip(sorted(train.iterdir()), NAMES, strict=False):
        path.rename(train / name)
    assert cli("fit", "--data", train, "-c", tiny_yaml).code == 0
    records = cli("heatmap", train, "-o", train / "maps", "--explain").records
    assert set(NAMES) <= {Path(record["path"]).name for record in records}
    assert all(os.path.exists(record["heatmap"]) for record in records)
    table = cli("score", train, "--format", "table").out
    assert len(table.splitlines()) == 1 + 24  # Our own heatmaps are not picked up.
    assert "[red]x[b].png" in table
    assert "\x1b" not in table


def test_a_messy_folder(cli, model, good):
    folder = Path("in")
    (folder / "sub").mkdir(parents=True)
    for name in (".DS_Store", "._a.png", "Thumbs.db", "notes.txt", "phone.heic"):
        (folder / name).write_text("BMW parts, P1 line")
    for name in ("a.png", "sub/no_suffix"):
        (folder / name).write_bytes(good.read_bytes())
    (folder / "sub/loop").symlink_to(folder.absolute())
    (folder / "sub/up").symlink_to(Path.cwd())
    (folder / "gone.png").symlink_to("nowhere")
    os.mkfifo(folder / "pipe.png")
    verdicts = {Path(r["path"]).name: r["verdict"] for r in cli("score", folder).records}
    assert verdicts == {
        "a.png": "ok",
        "no_suffix": "ok",
        "phone.heic": "error",
        "gone.png": "error",
        "pipe.png": "error",
    }


def test_no_picture_in_a_folder_is_passed_over_in_silence(cli, model, good):
    Path("in").mkdir()
    for name in ("cam1-202701040430.raw.png", "a-0123456789ab.overlay.png", "left.roi.png"):
        Path("in", name).write_bytes(good.read_bytes())
    Path("in/line.mp4").write_bytes(b"\0\0\0\x18ftypmp42" + bytes(50))
    Path("in/notes.txt").write_text("shift 2")
    outcome = cli("score", "in")
    assert sorted(record["verdict"] for record in outcome.records) == ["error", "ok", "ok", "ok"]
    assert "passed over 1 other file" in outcome.err


def test_a_thumbnail_gets_no_verdict(detector, bad):
    with pytest.raises(ImageError, match="too small to show a defect"):
        detector.score(Image.open(bad).resize((40, 40)))
    assert detector.score(Image.open(bad).resize((100, 100))).verdict == "anomaly"
