"""Damaged JPEG, JPEG of more than 8 bits, and data appended to an image file."""

import io
import re
import struct
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import write_video

from patchcore_cli import ImageError
from patchcore_cli.images.decode import read_image

EOI = b"\xff\xd9"
FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF"]
JPEG_OPTIONS = st.fixed_dictionaries(
    {
        "progressive": st.booleans(),
        "optimize": st.booleans(),
        "subsampling": st.sampled_from([0, 1, 2]),
        "restart_marker_blocks": st.sampled_from([0, 0, 3, 40]),
        "quality": st.sampled_from([60, 95]),
    }
)
MODES = st.sampled_from(["L", "RGB", "CMYK"])
SIZES = st.sampled_from([(75, 50), (449, 337)])  # Below and above MAX_SMALL_IMAGE_PIXELS.


def draw_image(size=(64, 48), mode="RGB", seed=0):
    generator = np.random.default_rng(seed)
    coarse = generator.integers(0, 220, (4, 5, 3), np.uint8)
    pixels = cv2.resize(coarse, size) + generator.integers(0, 30, (*size[::-1], 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def encode_image(image, image_format="JPEG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def insert_segment(data, marker, payload):
    return data[:2] + struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload + data[2:]


def assert_pixels_match_pillow(data, expected_data=None):
    image = Image.open(io.BytesIO(expected_data or data))
    expected = np.asarray(image if image.mode == "L" else image.convert("RGB"))
    np.testing.assert_array_equal(read_image(data), expected, strict=True)


def assert_read_fails(data, message):
    with pytest.raises(ImageError, match=message):
        read_image(data)


@given(SIZES, MODES, JPEG_OPTIONS, st.sampled_from([None, 0, 128, 255]))
def test_complete_jpeg_is_read_with_padding_and_flat_areas(size, mode, options, background):
    image = draw_image(size)
    if background is not None:
        image.paste((background,) * 3, (0, size[1] // 3, *size))
    data = encode_image(image.convert(mode), **options)
    assert_pixels_match_pillow(data)
    for padding in (bytes(500), b"\xff" * 9, b"\r\n--boundary\r\n", EOI):
        assert_pixels_match_pillow(data + padding, data)
    assert_pixels_match_pillow(data[:-2] + b"\xff\xff" + EOI, data)


@pytest.mark.parametrize("size", [(75, 50), (449, 337)])
def test_harmless_camera_deviations_are_read(size):
    data = encode_image(draw_image(size), restart_marker_rows=1)
    for padding in (b"\x12\x34\x56", bytes(700)):
        assert_pixels_match_pillow(data[:-2] + padding + EOI, data)
    assert_pixels_match_pillow(data.replace(b"\xff\xd1", b"\x12\x34\xff\xd1"), data)
    without_huffman_tables = data[: data.index(b"\xff\xc4")] + data[data.index(b"\xff\xdd") :]
    assert_pixels_match_pillow(without_huffman_tables, data)
    assert_pixels_match_pillow(encode_image(draw_image(size), keep_rgb=True))


@given(SIZES, MODES, JPEG_OPTIONS, st.floats(0.3, 0.99))
def test_truncated_jpeg_closed_with_eoi_is_an_error(size, mode, options, fraction):
    data = encode_image(draw_image(size, mode), **options)
    assert_read_fails(data[: int(fraction * len(data))] + EOI, "cut short")


@pytest.mark.parametrize("options", [{"progressive": True}, {"restart_marker_rows": 1}])
def test_jpeg_truncated_at_a_scan_or_restart_marker_is_an_error(options):
    data = encode_image(draw_image(), **options)
    offsets = [match.start() for match in re.finditer(rb"\xff[\xd0-\xd7\xda]", data)]
    assert len(offsets) >= 3
    for offset in offsets:
        assert_read_fails(data[:offset] + EOI, "cut short")


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"restart_marker_rows": 4}])
def test_jpeg_with_removed_or_zeroed_data_is_an_error(options):
    data = encode_image(draw_image((449, 337)), quality=95, **options)
    start = len(data) // 2
    assert_read_fails(data[:start] + data[start + 1500 :], "damaged")
    assert_read_fails(data[:start] + bytes(1500) + data[start + 1500 :], "damaged")
    assert_read_fails(data[:start].ljust(len(data) - 2, b"\0") + EOI, "damaged")
    assert_read_fails(data[:start].ljust(len(data), b"\0"), "damaged")
    assert_read_fails(data[:start] + data, "damaged")


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    ("bit_depth", "lossless"), [(12, False), (10, True), (12, True), (16, True)]
)
def test_deep_jpeg_keeps_its_counts_and_orientation(mode, bit_depth, lossless):
    counts = np.asarray(draw_image(mode=mode)).astype(np.uint16) << (bit_depth - 8) | 3
    data = imagecodecs.jpeg8_encode(
        counts, level=100, bitspersample=bit_depth, lossless=lossless, subsampling="444"
    )
    pixels = read_image(data)
    assert pixels.dtype == np.uint16
    np.testing.assert_allclose(pixels, counts, atol=0 if lossless else 5)
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = read_image(insert_segment(data, 0xE1, exif.tobytes()))
    np.testing.assert_array_equal(rotated, np.rot90(pixels, -1))
    assert_read_fails(data[: len(data) // 2] + EOI, "cut short")
    assert_read_fails(data * 2, "several pages or frames")


@pytest.mark.parametrize("first_format", FORMATS)
def test_concatenated_images_are_an_error_but_other_trailers_are_not(first_format):
    first = encode_image(draw_image(), first_format)
    for second_format in FORMATS:
        second = encode_image(draw_image(seed=1), second_format)
        # OpenJPEG itself fails on a second file type box.
        has_second_box = first_format == "JPEG2000" and second_format in ("JPEG2000", "AVIF")
        message = "several pages or frames" + "|cannot be decoded" * has_second_box
        for separator in (b"", bytes(33), b"\r\n--boundary\r\n\r\n"):
            assert_read_fails(first + separator + second, message)
    assert_read_fails(first + encode_image(draw_image((32, 24), seed=1)), "several pages")
    random_bytes = np.random.default_rng(0).bytes(5000)
    for trailer in (bytes(100), b"\n", random_bytes + b"\xff\xd8\xff" + random_bytes):
        np.testing.assert_array_equal(read_image(first + trailer), read_image(first))


def test_embedded_thumbnails_previews_gain_maps_and_motion_videos_are_accepted():
    image = draw_image()
    data = encode_image(image)
    thumbnail = encode_image(image.resize((32, 24)))
    gain_map = draw_image(seed=1)
    gain_map_xmp = b'xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/"'
    container_xmp = b'<Container:Item Item:Mime="image/jpeg"/>' * 2
    motion_video = write_video("motion.mov", [np.asarray(image)] * 3, "mjpeg", "yuvj444p")
    accepted_files = [
        insert_segment(data, 0xE1, b"Exif\0\0II*\0\x08\0\0\0" + bytes(6) + thumbnail),
        data + thumbnail,
        data + motion_video.read_bytes(),
        data + b"MotionPhoto_Data" + motion_video.read_bytes() + b"SEFT",
        encode_image(image, xmp=container_xmp) + encode_image(gain_map, xmp=gain_map_xmp),
        encode_image(image, "MPO", save_all=True, append_images=[gain_map.resize((48, 36))]),
        encode_image(image, "MPO", save_all=True, append_images=[gain_map.convert("L")]),
    ]
    for accepted in accepted_files:
        assert_pixels_match_pillow(accepted, data)
        assert_read_fails(accepted * 2, "several pages or frames")
    stereo_pair = encode_image(image, "MPO", save_all=True, append_images=[draw_image(seed=1)])
    assert_read_fails(stereo_pair, "several pages or frames")
    assert_read_fails(data + data[:300], "several pages or frames")


def test_score_reports_raw_mjpeg_and_truncated_jpeg(cli, model, detector, good, bad):
    normal, anomalous = (encode_image(Image.open(path), quality=95) for path in (good, bad))
    Path("input").mkdir()
    Path("input/line.mjpeg").write_bytes(normal + anomalous)
    Path("input/half.jpg").write_bytes(normal[: len(normal) // 2] + EOI)
    outcome = cli("score", "input")
    assert (outcome.code, [record["verdict"] for record in outcome.records]) == (2, ["error"] * 2)
    with pytest.raises(ImageError, match="concatenated"):
        detector.score(good.read_bytes() + bad.read_bytes())
