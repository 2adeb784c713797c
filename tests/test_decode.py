import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from patchcore_cli import ImageError, PatchcoreError
from patchcore_cli.images.decode import read_image, read_mask

SEEDS = st.integers(0, 2**16)
LAYOUTS = st.fixed_dictionaries(
    {
        "byteorder": st.sampled_from("<>"),
        "bigtiff": st.booleans(),
        "tile": st.sampled_from([None, (16, 16)]),
        "rowsperstrip": st.sampled_from([None, 5]),
        "compression": st.sampled_from([None, "lzw", "zlib", "packbits", "zstd"]),
    }
)


def noise(channels=3, bits=8, seed=0):
    """Holds black and white, and has sides that fill no byte or tile."""
    shape = (21, 35) if channels == 1 else (21, 35, channels)
    pixels = np.random.default_rng(seed).integers(0, 2**bits, shape)
    pixels[0, 0], pixels[0, 1] = 0, 2**bits - 1
    return pixels.astype(np.min_scalar_type(2**bits - 1))


def photo():
    y, x = np.mgrid[:48, :64]
    return np.dstack([x * 4, y * 5, 255 - x * 2 - y * 2]).astype(np.uint8)


def saved(image, kind, **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, kind, **options
    )
    return file.getvalue()


def tiff(pixels, photometric=None, planar=False, **options):
    file = io.BytesIO()
    if pixels.ndim == 3:
        options["planarconfig"] = "separate" if planar else "contig"
        pixels = np.moveaxis(pixels, 2, 0) if planar else pixels
    photometric = photometric or ("rgb" if pixels.ndim == 3 else "minisblack")
    tifffile.imwrite(file, pixels, photometric=photometric, **options)
    return file.getvalue()


def pages(*pictures):
    """Each is pixels and the writer's options."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for pixels, options in pictures:
            writer.write(pixels, photometric="rgb", **options)
    return file.getvalue()


def pnm(pixels, white, plain=False):
    kind = (3 if pixels.ndim == 3 else 2) + (0 if plain else 3)
    head = b"P%d\n# a note\n%d %d\n%d\n" % (kind, pixels.shape[1], pixels.shape[0], white)
    if plain:
        return head + " ".join(map(str, pixels.ravel())).encode()
    return head + pixels.astype(">u2" if white > 255 else "u1").tobytes()


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def assert_reads(source, expected):
    np.testing.assert_array_equal(read_image(source), expected, strict=True)


def assert_near(source, expected, levels):
    pixels = read_image(source)
    assert (pixels.shape, pixels.dtype) == (expected.shape, expected.dtype)
    assert np.abs(pixels.astype(float) - expected).mean() < levels


@given(SEEDS, LAYOUTS, st.sampled_from([1, 3]), st.sampled_from([8, 16, 32]), st.booleans())
def test_any_tiff_layout_gives_its_samples(seed, layout, channels, bits, planar):
    pixels = noise(channels, bits, seed)
    shares = (pixels / (2**32 - 1)).astype(np.float32)
    assert_reads(tiff(pixels, planar=planar, **layout), shares if bits == 32 else pixels)
    assert_reads(tiff(shares, planar=planar, **layout), shares)


@given(SEEDS, LAYOUTS, st.sampled_from([8, 16]), st.booleans())
def test_three_grey_bands_are_three_channels(seed, layout, bits, planar):
    pixels = noise(3, bits, seed)
    assert_reads(tiff(pixels, "minisblack", planar, **layout), pixels)
    assert_reads(tiff(~pixels, "miniswhite", planar, **layout), pixels)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("bits", [1, 2, 4, 8, 10, 12, 14, 16, 32])
def test_grey_of_any_depth_with_white_or_black_at_zero(bits, order):
    counts, white = noise(1, bits), 2**bits - 1
    if bits <= 8:
        expected = counts * np.uint8(255 // white)
        expected = np.dstack([expected] * 3) if bits == 1 else expected
    elif bits == 32:
        expected = (counts / white).astype(np.float32)
    else:
        expected = counts if (bits, order) == (12, "<") else counts << (16 - bits)
    for kind, stored in (("minisblack", counts), ("miniswhite", white - counts)):
        stored = stored.astype(bool) if bits == 1 else stored
        if 8 < bits < 16 and order == ">":  # tifffile packs after it has swapped the bytes.
            digits = (stored[..., None] >> np.arange(bits)[::-1]) & 1
            rows = np.packbits(digits.reshape(len(stored), -1), axis=1).tobytes()
            data = tiff(stored, kind, bitspersample=bits, byteorder=order)[: -len(rows)] + rows
        else:
            data = tiff(stored, kind, bitspersample=bits, byteorder=order)
        assert_reads(data, expected)


def test_32_bit_counts_are_kept_or_refused():
    counts = noise(1, 16)
    assert_reads(tiff(counts.astype(np.uint32)), counts)
    with pytest.raises(ImageError, match="uint32 samples"):
        read_image(tiff(counts.astype(np.uint32) * 2))


@pytest.mark.parametrize("compression", ["group3", "group4", "tiff_ccitt", "tiff_lzw"])
def test_compressed_bilevel_tiff(compression):
    image = Image.fromarray(noise(1, 1).astype(bool))
    assert_reads(saved(image, "TIFF", compression=compression), np.asarray(image.convert("RGB")))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("scale", [1, 256, 257])
def test_a_palette_tiff(bits, scale):
    colours = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
    indices = noise(1, bits)
    data = tiff(indices, "palette", colormap=colours.T * np.uint16(scale), bitspersample=bits)
    assert_reads(data, colours[indices])


@given(SEEDS, LAYOUTS, st.booleans())
def test_cmyk_at_8_and_16_bits(seed, layout, planar):
    inks = noise(4, 8, seed)
    expected = np.asarray(Image.frombytes("CMYK", (35, 21), inks.tobytes()).convert("RGB"))
    assert_reads(tiff(inks, "separated", planar, **layout), expected)
    deep = noise(4, 16, seed)
    light = (65535.0 - deep[..., :3]) * (1 - deep[..., 3:] / 65535)
    assert_reads(tiff(deep, "separated", planar, **layout), light.round().astype(np.uint16))


@pytest.mark.parametrize("tile", [None, (32, 32)])
def test_ycbcr_and_jpeg_in_tiff(tile):
    assert_near(tiff(photo(), compression="jpeg", tile=tile), photo(), 2)
    ycbcr = np.asarray(Image.fromarray(photo()).convert("YCbCr"))
    for planar in (False, True):
        assert_near(tiff(ycbcr, "ycbcr", planar, subsampling=(1, 1), tile=tile), photo(), 2)
    turned = tiff(ycbcr, "ycbcr", subsampling=(1, 1), tile=tile, extratags=[(274, "H", 1, 3)])
    assert_near(turned, photo()[::-1, ::-1], 2)


@pytest.mark.parametrize("marks", [{}, {"subfiletype": 1}])
def test_thumbnails_and_pyramids_are_passed_over(marks):
    main, half, quarter = (photo(), {}), (photo()[::2, ::2], marks), (photo()[::4, ::4], marks)
    for order in ([main, half, quarter], [quarter, main], [quarter, main, half]):
        assert_reads(pages(*order), photo())
    assert_reads(pages((photo(), {"subifds": 2}), half, quarter), photo())
    assert_reads(pages((quarter[0], {"subifds": 1, **marks}), main), photo())


def test_stacks_are_refused():
    main, other = (photo(), {}), (~photo(), {})
    stack = np.stack([noise(1)] * 5)
    files = [
        pages(main, main),
        pages(main, (photo()[::4, ::4], {"subfiletype": 1}), other),
        pages(main, (~photo()[::2, ::2], {})),
        pages(main, (photo()[:10], {})),
        pages((photo(), {"subifds": 1}), other),
        pnm(noise(1), 255) + pnm(noise(3)[:5], 255),
        pnm(noise(1), 255, plain=True) + b"\n" + pnm(noise(1), 255),
    ]
    for options in ({"imagej": True, "truncate": True}, {"truncate": True}, {"volumetric": True}):
        tifffile.imwrite(file := io.BytesIO(), stack, **options)
        files.append(file.getvalue())
    for data in files:
        with pytest.raises(ImageError, match="several pages"):
            read_image(data)
    with pytest.raises(ImageError, match="cut short"):
        read_image(files[0][: len(pages(main))])


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation(orientation):
    image, exif = Image.fromarray(noise()), exif_of(orientation)
    image.info["exif"] = exif.tobytes()
    expected = np.asarray(ImageOps.exif_transpose(image))
    for kind in ("PNG", "WEBP", "TIFF"):
        data = saved(noise(), kind, exif=exif, lossless=True)
        assert_reads(data, expected)
        assert_reads(Image.open(io.BytesIO(data)), expected)
    tag, block = [(274, "H", 1, orientation)], chunk(b"eXIf", exif.tobytes()[6:])
    for scale in (np.uint8(1), np.uint16(257)):
        assert_reads(tiff(noise() * scale, extratags=tag, compression="lzw"), expected * scale)
        png = imagecodecs.png_encode(noise() * scale)
        for place in (33, -12):
            assert_reads(png[:place] + block + png[place:], expected * scale)


def test_a_tag_of_the_wrong_type_leaves_the_orientation():
    tags = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4)
    plain = read_image(saved(photo(), "JPEG"))
    assert_reads(saved(photo(), "JPEG", exif=exif), np.rot90(plain, -1))


@given(st.binary(max_size=40), st.sampled_from([b"", b"II*\0\x08\0\0\0"]))
def test_broken_exif_leaves_the_pixels(junk, head):
    for kind in ("JPEG", "PNG", "WEBP"):
        data = saved(photo(), kind, exif=b"Exif\0\0" + head + junk)
        assert_reads(data, read_image(saved(photo(), kind)))


@given(SEEDS, st.sampled_from([1, 3]), st.sampled_from([8, 9, 12, 16]), st.booleans())
def test_jpeg_2000_keeps_every_bit(seed, channels, bits, bare):
    counts = noise(channels, bits, seed)
    data = imagecodecs.jpeg2k_encode(
        counts, bitspersample=bits, reversible=True, codecformat="j2k" if bare else "jp2"
    )
    assert_reads(data, counts << (-bits % 8))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("bits", [10, 12])
def test_avif_keeps_every_bit(channels, bits):
    counts = noise(channels, bits)
    data = imagecodecs.avif_encode(counts, level=100, bitspersample=bits, speed=10)
    assert_reads(data, np.rint(counts / (2**bits - 1) * 65535).astype(np.uint16))


@given(SEEDS, st.sampled_from([1, 3]), st.sampled_from([8, 16]), st.booleans())
def test_png_keeps_every_bit(seed, channels, bits, with_alpha):
    pixels = noise(channels, bits, seed)
    opaque = np.full((21, 35), 2**bits - 1, pixels.dtype)
    data = imagecodecs.png_encode(np.dstack([pixels, opaque]) if with_alpha else pixels)
    is_widened = with_alpha and (channels, bits) == (1, 8)
    assert_reads(data, np.dstack([pixels] * 3) if is_widened else pixels)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("white", [1, 15, 100, 255, 256, 1000, 4095, 65535])
def test_pnm_of_any_maxval(white, channels, plain):
    counts = noise(channels, 16).astype(int) % (white + 1)
    full = 4095 if (white, channels) == (4095, 3) else 65535 if white > 255 else 255
    expected = np.rint(counts / white * full).astype(np.min_scalar_type(full))
    assert_reads(pnm(counts, white, plain), expected)


def with_extra(extra):
    """Sources of every kind with this (21, 35) uint8 as a further channel."""
    colour, grey = np.dstack([noise(), extra]), np.dstack([noise(1), extra])
    for pixels in (colour, grey):
        deep, kind = pixels * np.uint16(257), "rgb" if pixels is colour else "minisblack"
        yield from (pixels, deep, pixels / 255, Image.fromarray(pixels))
        for samples in (pixels, deep):
            yield imagecodecs.png_encode(samples)
            yield imagecodecs.jpeg2k_encode(samples, reversible=True)
            yield tiff(samples, kind, extrasamples=["unassalpha"])
            yield tiff(samples, kind, planar=True, extrasamples=["unspecified"], compression="lzw")
    yield from (saved(colour, kind, lossless=True) for kind in ("BMP", "WEBP", "AVIF"))
    yield tiff(np.dstack([noise(), extra * 0, extra]), "minisblack")
    yield tiff(np.dstack([noise(4), extra]), "separated", extrasamples=["unassalpha"])


def test_a_further_channel_is_dropped_only_if_constant():
    extra = np.full((21, 35), 255, np.uint8)
    for source in with_extra(extra):
        assert read_image(source).shape in ((21, 35), (21, 35, 3))
    assert_reads(np.dstack([noise(), extra * 0]), noise())
    extra[10, 5:20] = 0
    for source in with_extra(extra):
        with pytest.raises(ImageError, match=r"extra channel that varies.*flatten"):
            read_image(source)


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_a_transparent_colour_counts_only_if_it_is_used(mode):
    image = Image.fromarray(noise(1, 4)).convert(mode)
    unused, used = (
        saved(image, "PNG", transparency=(n,) * 3 if mode == "RGB" else n) for n in (16, 3)
    )
    for source in (unused, Image.open(io.BytesIO(unused))):
        assert_reads(source, read_image(image))
    for source in (used, Image.open(io.BytesIO(used))):
        with pytest.raises(ImageError, match="transparency"):
            read_image(source)


FILES = {
    "png": lambda: imagecodecs.png_encode(noise(3, 16)),
    "tiff": lambda: tiff(noise(3, 16), planar=True),
    "lzw": lambda: tiff(noise(), compression="lzw", tile=(16, 16)),
    "jpeg in tiff": lambda: tiff(photo(), compression="jpeg"),
    "jp2": lambda: imagecodecs.jpeg2k_encode(noise(3, 16), reversible=True),
    "avif": lambda: imagecodecs.avif_encode(noise(3, 10), bitspersample=10, speed=10),
    "pnm": lambda: pnm(noise(3, 10), 1023),
    "plain pnm": lambda: pnm(noise(3, 10), 1023, plain=True),
    "bmp": lambda: saved(np.dstack([noise(), noise(1) * 0]), "BMP"),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_cut_anywhere_is_an_error_and_prints_nothing(kind, capfd):
    data = FILES[kind]()
    for end in np.linspace(4, len(data) - 8, 25).astype(int):
        with pytest.raises(ImageError):
            read_image(data[:end])
    assert capfd.readouterr() == ("", "")


@given(
    st.sampled_from(["1", "L", "P", "LA", "RGB", "RGBA"]), st.integers(1, 40), st.integers(-1, 90)
)
def test_both_png_decoders_give_the_same_pixels_or_an_error(mode, width, damage):
    data = bytearray(saved(Image.fromarray(noise()[:, :width]).convert(mode), "PNG"))
    if damage % 3 == 0:
        data[damage % len(data)] ^= 1
    outcomes = []
    for is_alone in (False, True):
        try:
            outcomes.append(read_image(bytes(data), is_alone).tolist())
        except ImageError:
            outcomes.append(None)
    assert outcomes[0] == outcomes[1]
    assert (outcomes[0] is None) == (damage % 3 == 0)


def retagged(data, **values):
    with tifffile.TiffFile(file := io.BytesIO(data)) as opened:
        for name, value in values.items():
            opened.pages[0].tags[name].overwrite(value)
    return file.getvalue()


def test_a_missing_tile_is_an_error():
    data = tiff(noise(1)[:16, :32], tile=(16, 16))
    for counts in ((256, 0), (256,)):
        with pytest.raises(ImageError, match="damaged"):
            read_image(retagged(data, TileByteCounts=counts))


@pytest.mark.parametrize(
    "values",
    [
        {"ImageWidth": 13_000, "ImageLength": 13_000},
        {"TileWidth": 60_000, "TileLength": 60_000},
        {"ImageWidth": 10_000, "ImageLength": 10_000, "SamplesPerPixel": 100},
    ],
)
def test_a_huge_tiff_is_refused_by_its_header(values):
    with pytest.raises(ImageError, match="limit of 160,000,000"):
        read_image(retagged(tiff(noise(), tile=(16, 16), metadata=None), **values))


def test_a_new_process_imports_little_and_prints_nothing():
    png = saved(noise(), "PNG")
    Path("a.png").write_bytes(png[:33] + chunk(b"gAMA", bytes(4)) + png[33:])
    Path("b.jpg").write_bytes(saved(noise(), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0"))
    Path("c.tif").write_bytes(tiff(noise(), extratags=[(274, "H", 1, 99)], compression="lzw"))
    code = (
        "import sys; from patchcore_cli.images.decode import read_image as read;"
        "read('a.png'); read('b.jpg'); print({'tifffile', 'torch'} & set(sys.modules));"
        "read('c.tif')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, b"set()", b"")


def drawing(first=255, second=255, scale=1):
    """A disc and, well apart from it, a bar; drawn finer and shrunk if `scale` is above 1."""
    pixels = np.zeros((96 * scale, 160 * scale), np.uint16 if max(first, second) > 255 else "u1")
    cv2.circle(pixels, (35 * scale, 45 * scale), 22 * scale, first, -1)
    pixels[21 * scale : 70 * scale, 115 * scale : 134 * scale + scale // 3] = second
    return cv2.resize(pixels, (160, 96), interpolation=cv2.INTER_AREA)


MEANT = drawing() > 0


def mask_in(image, kind="PNG", **options):
    Path("mask").write_bytes(saved(image, kind, **options))
    return read_mask("mask")


@given(st.sampled_from([31, 255, 65535]).flatmap(lambda top: st.tuples(*[st.integers(1, top)] * 3)))
def test_regions_may_carry_any_ids(ids):
    pixels = drawing(*ids[:2]).astype(np.min_scalar_type(max(ids)))
    pixels[30:60, 134:150] = pixels[90, 5:60] = pixels[2, 2] = ids[2]
    np.testing.assert_array_equal(mask_in(pixels), pixels > 0)


def test_regions_may_carry_colours():
    image = Image.fromarray(drawing(1, 2)).convert("P")
    image.putpalette([0, 0, 0, 0, 0, 60, 255, 255, 0])
    np.testing.assert_array_equal(mask_in(image), MEANT)


@pytest.mark.parametrize(
    ("ink", "paper"), [("white", "white"), ("black", "black"), ("red", "black"), ("red", "white")]
)
def test_a_mask_may_be_drawn_on_transparency(ink, paper):
    layers = (Image.new("RGB", (160, 96), name) for name in (ink, paper))
    image = Image.composite(*layers, Image.fromarray(MEANT))
    image.putalpha(Image.fromarray(drawing()))
    np.testing.assert_array_equal(mask_in(image), MEANT)
    np.testing.assert_array_equal(mask_in(np.dstack([drawing(), drawing() | 255])), MEANT)


@pytest.mark.parametrize("quality", [50, 75, 95])
@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
@pytest.mark.parametrize("second", [255, 128, 60])
def test_a_lossy_mask_loses_its_ringing(kind, quality, second):
    mask = mask_in(drawing(255, second), kind, quality=quality)
    np.testing.assert_array_equal(mask[:, :80], MEANT[:, :80])
    assert (mask != MEANT).sum() <= (0 if second == 255 else 10)


def test_soft_edges_are_cut_at_half():
    for soft in (drawing(scale=4), *(cv2.GaussianBlur(drawing(), (0, 0), s) for s in (1, 4))):
        np.testing.assert_array_equal(mask_in(soft), soft > 127)
    np.testing.assert_array_equal(mask_in(drawing(255, 51, 4)), drawing(scale=4) > 127)


def test_plain_and_lifted_masks():
    for value in (0, 1, 255):
        assert (mask_in(np.full((8, 8), value, np.uint8)) == bool(value)).all()
    np.testing.assert_array_equal(mask_in(drawing().clip(16, 235)), MEANT)


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (np.dstack([drawing(255, 0), ~drawing(0, 255)]), "alpha channel mark different"),
        (drawing(1, 2) + 1, "no black"),
        (np.dstack([drawing() | 255, ~drawing(), ~drawing()]), "no black"),
        (np.tile(np.arange(256, dtype=np.uint8), (32, 1)), "grey areas"),
    ],
)
def test_an_ambiguous_mask_is_refused(pixels, cause):
    with pytest.raises(PatchcoreError, match=f"the mask mask: .*{cause}.*white regions on black"):
        mask_in(pixels)
