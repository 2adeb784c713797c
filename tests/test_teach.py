import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_images

from patchcore_cli import Detector, PatchcoreError, fit, update
from patchcore_cli.checks.ridge import RIDGE, KernelRidge
from patchcore_cli.data.discovery import discover_anomalies
from patchcore_cli.demo import draw_part
from patchcore_cli.store.model import Model
from patchcore_cli.training import teach


def part(seed):
    return draw_part(np.random.default_rng([5, seed]), 128, play=0)[0]


def faint(seed):
    image = part(seed).astype(int)
    image[58:68, 88:98] += (0, 0, 14)
    return image.clip(0, 255).astype(np.uint8)


def flagged(model, images):
    detector = Detector.load(model)
    return sum(detector.score(image).verdict == "anomaly" for image in images)


@pytest.fixture
def missed():
    return write_images("missed", map(faint, range(5)))


@given(st.integers(0, 99))
def test_held_out_likeness_matches_a_fit_without_that_part(seed):
    random = np.random.default_rng(seed)
    rows, owners = random.normal(size=(9, 3, 6)), random.integers(0, 6, 9)
    unit = rows / np.linalg.norm(rows, axis=2, keepdims=True)
    found = KernelRidge(rows[:6], rows[6:], owners[:6], owners[6:]).held_out(rows, owners)
    for image, owner in enumerate(owners):
        others, targets = unit[owners != owner].reshape(-1, 6), (np.arange(9) >= 6)[owners != owner]
        gram = (others @ others.T).clip(0) ** 2 + RIDGE * np.eye(len(others))
        expected = (unit[image] @ others.T).clip(0) ** 2 @ np.linalg.solve(gram, targets.repeat(3))
        np.testing.assert_allclose(found[image], expected, atol=1e-4)


def test_taught_defects_and_their_like_are_flagged_and_it_can_be_undone(cli, train, tiny, missed):
    fit(train, config=tiny)
    shutil.rmtree(train)
    model, others = Path("model.patchcore"), list(map(faint, range(10, 20)))
    before = model.read_bytes()
    assert flagged(model, others) <= 2
    said = cli("update", "--bad", missed / "000.png", "--bad", missed).err
    assert all(words in said for words in ("5 defective images, and flags 5", "Leaving each out"))
    assert flagged(model, missed.iterdir()) == 5
    assert flagged(model, map(part, range(10, 30))) <= 1
    assert flagged(model, others) >= 8
    assert cli("info", "--format", "json").json["taught"][0] == "missed/000.png"
    assert "already" in cli("update", "--bad", missed).err
    assert "changed nothing" in cli("update", "--undo").err
    assert cli("update", "--undo").code == 0
    assert model.read_bytes() == before


def test_teaching_survives_updates_and_guards_against_them(cli, model, missed):
    update(bad=missed)
    assert cli("update", write_images("fine", map(part, range(30, 34)))).code == 0
    assert flagged(model, missed.iterdir()) == 5
    before, copy = model.read_bytes(), write_images("copy", [faint(0)], "bmp")
    outcome = cli("update", copy)
    assert outcome.refused("known defect", "--force")
    assert all(words in outcome.err for words in ("missed/000.png passes", "though it was flagged"))
    assert cli("update", missed / "001.png").refused("was taught as a defect")
    assert cli("update", copy, "--bad", copy).refused("as good and as defective")
    assert model.read_bytes() == before
    assert cli("update", missed / "001.png", "--force").code == 0
    assert (len(Model.load(model).rejects), flagged(model, [faint(1)])) == (4, 0)


def test_a_good_image_taught_by_mistake_is_named_and_does_little_harm(cli, model):
    before = Model.load(model).calibration.threshold.value
    detector, parts = Detector.load(model), list(map(part, range(12)))
    calmest = min(parts, key=lambda image: detector.score(image).score)
    assert (
        "cannot tell mistake/000.png"
        in cli("update", "--bad", write_images("mistake", [calmest])).err
    )
    assert Model.load(model).calibration.threshold.value > 0.98 * before
    assert flagged(model, map(part, range(20, 40))) <= 1


def test_a_training_image_that_is_taught_is_unlearned(cli, train, tiny_yaml):
    hidden = write_images(train / "x", map(faint, range(2)))
    assert cli("fit", "--data", train, "-c", tiny_yaml, "--no-screen").code == 0
    assert cli("score", hidden).code == 0
    assert "had been learned as good" in cli("update", "--bad", hidden).err
    model = Model.load(Path("model.patchcore"))
    assert flagged("model.patchcore", hidden.iterdir()) == 2
    sources = model.bank.sources[:, 0], model.checks["layout"].images, model.checks["colour"].images
    assert np.concatenate(sources).max() == 23


def test_fit_takes_rejects_even_inside_the_training_folder(cli, train, tiny_yaml, missed):
    rejects, options = shutil.move(missed, train / "rejects"), ("--data", train, "-c", tiny_yaml)
    said = cli("fit", *options, "--bad", rejects).err
    assert all(words in said for words in ("from 24 images", "5 defective images, and flags 5"))
    outcome = cli("evaluate", "--bad", rejects, write_images("new", [faint(9)]), "--format", "json")
    assert (outcome.json["trained_on"], outcome.json["defective"]) == (5, 1)
    shutil.rmtree(rejects)
    assert cli("fit", *options).refused("was taught", "--force")


def test_masks_say_where_the_defect_is(model, parts, bad):
    mask = parts / "ground_truth/stain/000_mask.png"
    samples = discover_anomalies([bad, parts / "test/good/000.png"])
    assert [sample.mask for sample in samples] == [mask, None]
    Path("rejects").mkdir()
    image = faint(0)
    image[20:30, 50:60] = 0  # A plainer flaw, which is not the one meant.
    write_images("rejects", [image])
    unmasked = update(bad="rejects", model=shutil.copy(model, "other.patchcore"))
    shutil.move(
        next(write_images("m", [np.any(faint(0) != part(0), 2)]).iterdir()), "rejects/000_mask.png"
    )
    assert [sample.path for sample in discover_anomalies("rejects")] == [Path("rejects/000.png")]
    masked = update(bad="rejects")
    assert unmasked.taught.masks.all()
    assert 0 < masked.taught.masks.sum() < 10
    scores = [Detector(each).score(faint(1)).score for each in (masked, unmasked)]
    assert scores[0] > scores[1]


def test_what_cannot_be_taught_is_refused(cli, model, parts, plain, missed, monkeypatch):
    assert cli("update", "--bad", parts / "test").refused("named like good")
    assert cli("update", "--bad", "typo").refused("no such file")
    assert cli("update", "--bad", missed, "--undo").refused("--labels")
    assert cli("fit", "--data", parts, "-c", "paper", "--bad", missed).refused("surface")
    monkeypatch.setattr(teach, "MOST_REJECTS", 4)
    assert cli("update", "--bad", missed).refused("at most 4")
    fit(parts, config=plain, force=True)
    with pytest.raises(PatchcoreError, match="fit it again"):
        update(bad=missed)


def test_names_and_verdicts_agree(cli, model, missed, bad):
    before, rare = model.read_bytes(), write_images("rare", [part(77)]) / "000.png"
    rows = ["missed/000.png,NG,tint", "missed/001.png,Defective,", f"{rare},OK,"]
    Path("labels.csv").write_text("\n".join(["path,verdict,defect_type", *rows]))
    for command in (("update", "--labels"), ("label", missed, "--answers")):
        assert cli(*command, "labels.csv").code == 0
        records = cli("score", missed / "000.png", missed / "001.png", rare).records
        assert [record["verdict"] for record in records] == ["anomaly", "anomaly", "ok"]
        facts = cli("info", "--format", "json").json
        assert (facts["defect_types"], facts["added"]) == (["tint"], [str(rare.absolute())])
        assert cli("update", "--undo").code == 0
        assert model.read_bytes() == before
    Path("labels.csv").write_text(f"path,label\n{bad},good")
    assert cli("update", "--labels", "labels.csv").refused("looks defective")
    Path("labels.csv").write_text(f"path,label\n{bad},goood")
    assert cli("update", "--labels", "labels.csv").refused("unclear")
