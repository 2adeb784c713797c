import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import holds, pixels_of, texture, write_images

from patchcore_cli import Detector, ImageError, PatchcoreError, extract, fit, update
from patchcore_cli.cache import cache_folder, path_key
from patchcore_cli.coreset import matrix
from patchcore_cli.demo import draw_part
from patchcore_cli.features.background import Background
from patchcore_cli.images.augment import Augmentation


def test_the_steps_give_the_same_model_byte_for_byte(cli, train, bad, tiny_yaml):
    shutil.copy(bad, train / "dirty.png")
    before = sorted(train.iterdir())
    assert cli("fit", "--data", train, "-c", tiny_yaml, "-o", "whole.patchcore").code == 0
    assert cli("extract", "--data", train, "-c", tiny_yaml, "--threads", 1).code == 0
    assert cli("subsample").code == 0
    assert cli("fit", "--features", "features", "--bank", "bank.safetensors").code == 0
    assert Path("model.patchcore").read_bytes() == Path("whole.patchcore").read_bytes()
    assert sorted(train.iterdir()) == before
    assert not (cache_folder() / "features" / path_key(train)).exists()
    facts = [
        cli("info", name, "--format", "json").json
        for name in ("features", "bank.safetensors", "model.patchcore")
    ]
    assert [fact["kind"] for fact in facts] == ["features", "bank", "model"]
    assert facts[2]["set_aside"] == [str(train / "dirty.png")]

    assert cli("subsample", "-c", "paper").refused("backbone")
    assert cli("fit", "--features", "features", "--bank", "bank.safetensors", "--size", 9).refused(
        "size"
    )
    (train / "dirty.png").unlink()
    assert cli("extract", "--data", train, "-c", tiny_yaml).code == 0
    assert cli("fit", "--features", "features", "--bank", "bank.safetensors").refused(
        "other features"
    )


def test_nothing_else_is_ever_replaced(cli, model, parts, train, tiny_yaml):
    Path("notes.txt").write_text("mine")
    options = ("--data", train, "-c", tiny_yaml)
    cli("extract", *options)
    for command in (
        ("fit", *options, "--force"),
        ("extract", *options),
        ("subsample",),
        ("export",),
        ("report", train),
        ("demo",),
    ):
        outcome = cli(*command, "-o", "notes.txt")
        assert outcome.refused("notes.txt")
    assert Path("notes.txt").read_text() == "mine"
    assert cli("extract", *options, "-o", train).refused("other files")
    assert cli("fit", *options).refused("was fitted from", "--force")
    assert cli("fit", *options, "--force").code == cli("fit", *options).code == 0
    assert cli("update", parts / "test/good").code == 0
    assert cli("fit", *options).refused("updated")


def test_bad_images_are_all_named_or_skipped(cli, train, tiny_yaml):
    (train / "empty.png").touch()
    (train / "cut.png").write_bytes((train / "000.png").read_bytes()[:900])
    outcome = cli("fit", "--data", train, "-c", tiny_yaml)
    assert outcome.refused("2 of 26", "--skip-bad")
    assert "empty.png" in outcome.err
    assert "cut.png" in outcome.err
    assert "24 images" in cli("fit", "--data", train, "-c", tiny_yaml, "--skip-bad").err


def test_copies_do_not_lower_the_threshold(train, tiny, plain, parts):
    config = plain.replace(ratio=1)
    before = fit(train, config=config).calibration.threshold.value
    for path in list(train.iterdir()):
        Image.open(path).save(path.with_suffix(".bmp"))
    assert fit(train, config=config).calibration.threshold.value == pytest.approx(before, 0.02)
    results = Detector(fit(train, config=tiny), tiny).score_many([parts / "test/good"])
    assert {result.verdict for result in results} == {"ok"}


def test_few_images_get_a_margin_and_one_needs_a_threshold(cli, train, tiny_yaml, good, bad):
    for path in sorted(train.iterdir())[4:]:
        path.unlink()
    said = cli("fit", "--data", train, "-c", tiny_yaml).err
    assert all(words in said for words in ("4 good parts", "rough figure", "only gross defects"))
    model = Detector.load("model.patchcore").model
    assert model.calibration.threshold.value > 1.05 * model.calibration.counted.max()
    for path in sorted(train.iterdir())[1:]:
        shutil.copy(train / "000.png", path)
    assert cli("fit", "--data", train, "-c", tiny_yaml).refused("--threshold")
    assert cli("fit", "--data", train, "-c", tiny_yaml, "--threshold", 7).code == 0
    assert cli("score", good).records[0]["threshold"] == 7


@pytest.mark.parametrize("size", [(150, 750), (4096, 256)])
def test_boxes_land_on_defects_in_any_shape_corners_and_seams_too(tiny, size):
    width, height = size
    detector = Detector(
        fit(write_images("in", [texture(*size, seed) for seed in range(10)]), config=tiny), tiny
    )
    assert detector.score(texture(*size, 99)).verdict == "ok"
    for x, y in [(15, 15), (width - 15, height - 15), (15, height - 15), (width // 2, height // 2)]:
        image = texture(*size, 99)
        image[y - 15 : y + 15, x - 15 : x + 15] = 0
        inspection = detector.inspect(image)
        box = inspection.result.regions[0].box
        assert holds(box, x, y)
        assert max(box[2] - box[0], box[3] - box[1]) < 260
        peak = np.unravel_index(inspection.map.heatmap().argmax(), image.shape)
        assert np.hypot(peak[0] - y, peak[1] - x) < 40
    with pytest.raises(ImageError, match="width / height"):
        detector.score(texture(height, width, 0))


def test_a_stray_picture_sets_neither_the_shape_nor_the_scale(train, tiny, detector):
    write_images(train / "strays", [texture(400, 100, 0), texture(2000, 2000, 0)])
    model = fit(train, config=tiny)
    assert model.extractor.framing == detector.model.extractor.framing
    assert {suspect.image for suspect in model.calibration.suspects} == {24, 25}


def test_a_crop_is_shown_as_uninspected(parts, tiny, bad):
    detector = Detector(fit(parts, config=tiny.replace(crop=0.75)), tiny)
    inside = np.zeros((128, 128), bool)
    inside[16:112, 16:112] = True
    np.testing.assert_array_equal(detector.inspect(bad).map.heatmap() > 0, inside)


def test_what_lies_outside_the_mask_never_counts(parts, tiny, good):
    mask = np.zeros((128, 128), np.uint8)
    mask[:, :61] = 255
    Image.fromarray(mask).save("roi.png")
    fit(parts, config=tiny.replace(roi="roi.png"))
    os.remove("roi.png")
    detector, image = Detector.load("model.patchcore"), pixels_of(good)
    image[:, 61:] = np.random.default_rng(0).integers(0, 256, (128, 67, 3))
    assert detector.score(image).score == detector.score(good).score
    image[55:70, 20:35] = (255, 0, 0)
    assert detector.score(image).verdict == "anomaly"
    assert not detector.inspect(image).map.mask()[:, 61:].any()
    Image.fromarray(mask * 0).save("roi.png")
    with pytest.raises(PatchcoreError, match="nothing to inspect"):
        fit(parts, config=tiny.replace(roi="roi.png"))


def test_roi_auto_ignores_dust_and_catches_missing_pieces(
    cli, parts, tiny_yaml, detector, good, monkeypatch
):
    outcome = cli("fit", "--data", parts, "-c", tiny_yaml, "--roi", "auto")
    assert "model.roi.png" in outcome.err
    assert pixels_of("model.roi.png").std() > 10
    auto, dusty = Detector.load("model.patchcore"), pixels_of(good)
    dusty[4:10, 4:10] = 255
    assert (detector.score(dusty).verdict, auto.score(dusty).verdict) == ("anomaly", "ok")
    monkeypatch.setenv("PATCHCORE_RUNTIME", "torch")
    maps = [each.inspect(dusty).map.heatmap() for each in (auto, Detector(auto.model))]
    np.testing.assert_allclose(*maps, atol=0.05)
    drawn = pixels_of(cli("heatmap", good).records[0]["heatmap"]).astype(int)
    brightness = drawn.sum(2) / pixels_of(good).astype(int).sum(2)
    assert (brightness[:6, :6].mean() < 0.5, brightness[60:68, 30:38].mean() > 0.95) == (True, True)
    broken, gone = pixels_of(good), np.broadcast_to(dusty[0, 20], dusty.shape)
    broken[40:75, 95:] = dusty[0, 20]
    assert {auto.score(image).verdict for image in (broken, gone)} == {"anomaly"}
    assert (
        Background.learn([np.dstack([texture(96, 96, seed)] * 3) for seed in range(8)], 0) is None
    )


def test_roi_auto_takes_a_shadow_for_background_and_outlasts_a_drift_in_the_light():
    ys, xs = np.indices((120, 120))
    reach = np.hypot(ys - 60, xs - 60)
    scene = np.where(reach < 25, 70, np.minimum(200, 145 + 1.2 * reach))[..., None].repeat(3, 2)
    background = Background.learn([scene.astype(np.uint8)], seed=0)
    for light, limit in ((1, 36), (1.15, 36), (0.85, 50)):  # The shadow ends at 46.
        near = background.near_part((light * scene).astype(np.uint8), (120, 120))
        assert near[reach < 25].all()
        assert not near[reach > limit].any()


def test_augmented_views_teach_turned_parts(tiny, plain):
    def bar(degrees):
        image = np.full((96, 96), 40, np.uint8)
        image[42:54, 12:84] = 220
        return np.array(
            Image.fromarray(image).rotate(degrees, Image.Resampling.BILINEAR, fillcolor=40)
        )

    folder = write_images("bars", map(bar, (0, 50, 100, 140)))
    config = plain.replace(views="auto", whiten=0)
    assert extract(folder, config=config).manifest.views == (16,) * 4
    single, augmented = (
        Detector(fit(folder, config=c), tiny) for c in (config.replace(views=1), config)
    )
    assert augmented.score(bar(25)).score < 0.7 * single.score(bar(25)).score
    upright = [np.dstack([bar(degrees)] * 3) for degrees in (0, 2, -2, 1)]
    assert Augmentation.plan(config, "abcd", 1, upright).rotate < 10
    flip = Augmentation(2, 0, True, 0, 0, {"0"}).changes("0")[0]
    np.testing.assert_array_equal(flip(bar(50)), bar(50)[:, ::-1])


def marked(seed):
    image = draw_part(np.random.default_rng(seed), 128, play=0)[0]
    image[58:70, 88:100] = (20, 60, 255)
    return image


@pytest.mark.parametrize("method", ["greedy", "random"])
def test_spilling_to_disk_changes_nothing(parts, tiny, method, monkeypatch):
    def digests(name):
        fitted = fit(parts, name, tiny.replace(method=method))
        return fitted.digest, update([parts / "test/good"], name, force=True).digest

    in_memory = digests("memory.patchcore")
    monkeypatch.setattr(matrix, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(matrix, "WINDOW_BYTES", 10**5)
    assert digests("disk.patchcore") == in_memory


def test_fitting_leaves_torchs_settings_as_they_were(parts, tiny):
    def settings():
        return torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()

    torch.set_num_threads(3)
    before = settings()
    Detector(fit(parts, config=tiny), tiny).score(parts / "test/good/000.png")
    update([parts / "test/good"], force=True)
    assert settings() == before


def test_keep_vouches_without_lifting_the_threshold(train, tiny, detector):
    write_images(train / "marked", [marked(0)])
    model = fit(train, config=tiny.replace(keep=[train / "marked"]))
    assert not model.calibration.suspects
    assert Detector(model, tiny).score(marked(0)).verdict == "ok"
    assert model.calibration.threshold.value < 1.3 * detector.threshold
    with pytest.raises(PatchcoreError, match="not among"):
        fit(train, config=tiny.replace(keep=["typo.png"]))


def test_audit_ranks_suspects_and_names_copies(cli, train, bad, tiny_yaml):
    shutil.copy(bad, train / "dirty.png")
    shutil.copy(train / "002.png", train / "copy.png")
    records = cli("audit", "--data", train, "-c", tiny_yaml, "--top", 2).records
    assert [(Path(r["path"]).name, r["suspect"]) for r in records if r["suspect"]] == [
        ("dirty.png", True)
    ]
    assert (pixels_of(records[0]["picture"]) == (255, 0, 0)).all(axis=2).any()
    assert {r["path"]: r["duplicate_of"] for r in records if r["duplicate_of"]} == {
        str(train / "copy.png"): str(train / "002.png")
    }
