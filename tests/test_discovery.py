"""Masks among images, and the layouts of public data sets."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import pixels_of, texture, write_images

from patchcore_cli.data.discovery import discover_images
from patchcore_cli.store.model import Model

NAME_PAIRS = [
    ("{}.png", "{}_mask.png"),
    ("{}.png", "{}-mask.jpg"),
    ("{}.png", "maske_{}.bmp"),
    ("{}.png", "masks/{}.png"),
    ("{}.jpg", "{}.png"),
    ("{}.bmp", "{}.bmp_label.png"),
    ("img_{}.png", "label_{}.png"),
    ("{}_image.png", "{}_ground_truth.png"),
    ("{}.png", "{}seg.png"),
    ("bilder/{}.png", "掩码/{}.png"),
]


def write_image(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(cv2.imencode(Path(path).suffix, image)[1])
    return Path(path)


def write_defects(parts, directory, image_name, mask_name):
    pairs = {}
    for path in sorted((parts / "test/stain").iterdir()):
        mask = pixels_of(parts / f"ground_truth/stain/{path.stem}_mask.png").astype(bool)
        image = write_image(Path(directory, image_name.format(path.stem)), cv2.imread(str(path)))
        pairs[image] = write_image(
            Path(directory, mask_name.format(path.stem)), mask * np.uint8(255)
        )
    return pairs


def discover_pairs(*sources):
    return {sample.path: sample.mask for sample in discover_images(map(Path, sources))}


def draw_disc(value=255, channels=()):
    return cv2.circle(np.zeros((128, 128, *channels), np.uint8), (60, 60), 20, value, -1)


@pytest.mark.parametrize(("image_name", "mask_name"), NAME_PAIRS)
def test_mask_is_paired_with_its_image(parts, image_name, mask_name):
    pairs = write_defects(parts, "bad", image_name, mask_name)
    for image in pairs:
        image.with_suffix(".json").write_text("{}")
    expected = {image: mask.absolute() for image, mask in pairs.items()}
    assert discover_pairs("bad") == discover_pairs(*pairs, *pairs.values()) == expected


@pytest.mark.parametrize(
    "mask",
    [
        draw_disc(1),
        draw_disc((0, 0, 128), (3,)),
        draw_disc((0, 0, 255, 255), (4,)),
        cv2.GaussianBlur(draw_disc(), (0, 0), 1.5),
        draw_disc(0),
    ],
    ids=["ids", "color", "alpha", "soft", "empty"],
)
def test_mask_is_recognized_by_its_content(mask):
    image = write_image("bad/a.jpg", texture(128, 128, 0))
    write_image("bad/a.png", mask)
    assert discover_pairs("bad") == {image: Path("bad/a.png").absolute()}


def test_images_that_resemble_masks_by_name_or_content_are_images():
    fragment = texture(128, 128, 2) * (draw_disc() > 0)
    images = {
        "solder.png": texture(128, 128, 0),
        "solder_mask.png": texture(128, 128, 1),
        "scratch/000.png": texture(128, 128, 3),
        "fragment/000.png": fragment,
        "on_white/000.png": 255 - fragment,
        "lamp_off/000.png": draw_disc(0),
        "silhouette/a.png": draw_disc(),
        "silhouette/a_2.png": draw_disc(),
    }
    paths = [write_image(Path("bad", name), image) for name, image in images.items()]
    assert discover_pairs("bad") == dict.fromkeys(paths)


def test_every_command_counts_images_and_uses_masks(cli, model, parts, tiny_yaml):
    write_defects(parts, "set/test/stain", "{}.png", "{}-mask.png")
    for arguments in (("--bad", "set/test"), ("--data", "set")):
        outcome = cli("evaluate", *arguments, "--format", "json")
        assert (outcome.json["defective"], outcome.json["aupro"] > 0.8) == (4, True)
        assert "read 4 files as masks" in outcome.err
    assert len(cli("cluster", "set", "--all").records) == 4
    assert "4 images" in cli("report", "set").err
    fit = ("fit", "--data", parts, "-c", tiny_yaml, "--force", "--bad")
    for command in (("update", "--labels"), fit):
        assert cli(*command, "set/test").code == 0
        masks = Model.load(model).taught.masks
        assert (len(masks), masks.all(axis=1).any()) == (4, False)
    for data in ("set/test/stain", "set/test/stain/*"):
        assert cli("fit", "--data", data, "-c", tiny_yaml, "--force").refused("defect mask")


def test_mvtec_ad_2_layout(cli, model, parts):
    shutil.copytree(parts / "test/good", "can/test_public/good")
    shutil.copytree(parts / "test/stain", "can/test_public/bad")
    shutil.copytree(parts / "ground_truth/stain", "can/test_public/ground_truth/bad")
    shutil.copytree(parts / "test/chip", "can/test_private")
    for arguments in (("--bad", "can/test_public"), ("--data", "can")):
        outcome = cli("evaluate", *arguments, "--format", "json")
        assert (outcome.json["good"], outcome.json["recall_by_type"]) == (4, {"bad": 1})
        assert outcome.json["aupro"] > 0.8
    assert "test_private is not used" in outcome.err


def test_real_iad_layout(cli, parts, tiny_yaml):
    for path in (parts / "train/good").iterdir():
        write_images(f"root/usb/OK/S{path.stem}", [pixels_of(path)])
    write_defects(parts, "root/usb/NG/AK", "S{0}/usb_{0}.bmp", "S{0}/usb_{0}.png")
    assert "from 24 images" in cli("fit", "--data", "root/usb", "-c", tiny_yaml).err
    metrics = cli("evaluate", "--data", "root/usb", "--format", "json").json
    assert (metrics["trained_on"], metrics["recall_by_type"]) == (24, {"AK": 1})
    outcome = cli("evaluate", "--data", "root", "-c", tiny_yaml, "--format", "json")
    metrics = outcome.json["categories"]["usb"]
    assert (metrics["good"], metrics["defective"], metrics["aupro"] > 0.8) == (6, 4, True)


def test_mask_prefers_the_image_with_its_own_name_and_type():
    names = [
        f"{defect_type}/{stem}.png" for defect_type in ("chip", "dent") for stem in ("a", "a_2")
    ]
    for index, name in enumerate(names):
        write_image(f"set/images/{name}", texture(128, 128, index))
        write_image(f"set/masks/{name}", draw_disc())
    expected = {Path("set/images", name): Path("set/masks", name).absolute() for name in names}
    assert discover_pairs("set") == expected


def test_images_below_a_directory_named_ground_truth_are_images():
    paths = [write_image(f"ground_truth/{name}/0.png", texture(64, 64, 0)) for name in "ab"]
    assert discover_pairs("ground_truth") == dict.fromkeys(paths)


def test_mask_of_a_binary_image_is_recognized():
    traces = np.kron(
        np.random.default_rng(0).random((16, 16)) > 0.5, np.full((8, 8), 255, np.uint8)
    )
    image = write_image("bad/a.bmp", traces)
    write_image("bad/a.png", draw_disc())
    assert discover_pairs("bad") == {image: Path("bad/a.png").absolute()}


def test_region_of_interest_is_not_a_defect_mask(cli, train, tiny_yaml):
    roi = write_image(train / "001_roi.png", np.pad(np.full((120, 120), 255, np.uint8), 4))
    outcome = cli("fit", "--data", train, "-c", tiny_yaml, "--roi", roi)
    assert (outcome.code, "24 training images" in outcome.err) == (0, True)
