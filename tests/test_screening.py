"""Training sets as people have them: with defects, several products, bursts and copies."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import pixels_of, texture, write_images

from patchcore_cli import Detector, fit
from patchcore_cli.calibration.groups import Groups
from patchcore_cli.calibration.marks import Marks
from patchcore_cli.calibration.ranking import Ranking
from patchcore_cli.checks.bank import Bank
from patchcore_cli.demo import draw_part
from patchcore_cli.images import duplicates


def part(seed, play=0):
    return draw_part(np.random.default_rng([9, seed]), 128, play=play)[0]


def grained(seed):
    """With a surface of its own, as a real part has."""
    grain = texture(128, 128, seed)[..., None] / 150
    return (part(seed, play=1) * grain).clip(0, 255).astype(np.uint8)


def blotted(seed, place=None):
    image, random = part(seed), np.random.default_rng(seed)
    x, y = place or random.integers(25, 90, 2)
    image[y : y + 12, x : x + 12] = (20, 60, 255) if place else random.choice([0, 255], 3)
    return image


def noisy(image, seed):
    random = np.random.default_rng(seed)
    moved = np.roll(image, random.integers(-1, 2, 2), (0, 1))
    return (moved + random.normal(0, 2, image.shape)).clip(0, 255).astype(np.uint8)


def same_parts(photos):
    thumbnails = list(map(duplicates.thumbnail, photos))
    return duplicates.same_parts(thumbnails, [str(hash(p.tobytes())) for p in photos], 2)


@pytest.mark.parametrize(("count", "place"), [(1, None), (3, None), (10, None), (9, (88, 58))])
def test_plain_defects_are_set_aside_even_if_all_alike(train, tiny, count, place):
    write_images(train / "x", [blotted(seed, place) for seed in range(count)])
    model = fit(train, config=tiny)
    assert not model.learned[24:].any()
    assert model.learned[:24].sum() >= 23
    verdicts = [Detector(model, tiny).score(x).verdict for x in (blotted(99, place), part(99))]
    assert verdicts == ["anomaly", "ok"]


def test_with_too_many_defects_the_fit_stops_and_audit_shows_them(cli, train, tiny_yaml):
    write_images(train / "x", map(blotted, range(16)))
    options = ("--data", train, "-c", tiny_yaml)
    assert cli("fit", *options).refused("16 of 40", "train/x/", "audit", "--keep")
    assert not Path("model.patchcore").exists()
    assert sum(record["suspect"] for record in cli("audit", *options).records) == 16


def test_a_rare_variant_is_named_and_can_be_kept(cli, train, tiny_yaml):
    write_images(train / "x", [blotted(seed, (88, 58)) for seed in range(4)])
    new = write_images("new", [blotted(9, (88, 58))])
    said = cli("fit", "--data", train, "-c", tiny_yaml).err
    assert all(words in said for words in ("train/x/003.png", "train/x/000.png", "--keep"))
    assert cli("score", new).code == 1
    assert cli("fit", "--data", train, "-c", tiny_yaml, "--keep", train / "x").code == 0
    assert cli("score", new).code == 0


def test_two_products_are_judged_each_on_its_own_scale(cli, train, tiny_yaml, good, bad):
    def cloth(seed):
        rough = 150 + (3 + seed % 3) * (texture(128, 128, seed) - 150.0)
        return np.dstack([rough.clip(0, 255).astype(np.uint8)] * 3)

    write_images(train / "cloth", map(cloth, range(20)))
    said = cli("fit", "--data", train, "-c", tiny_yaml).err
    assert all(words in said for words in ("2 groups", "  cloth: 20 parts", "  train: 2"))
    torn = cloth(31)
    torn[50:80, 50:80] = (255, 0, 0)
    images = [good, bad, *sorted(write_images("new", [cloth(30), torn]).iterdir())]
    records = cli("score", *images).records
    assert [(r["group"], r["verdict"]) for r in records] == [
        (group, verdict) for group in ("train", "cloth") for verdict in ("ok", "anomaly")
    ]
    assert cli("score", good, "--format", "csv").out.splitlines()[1].count('"train"') == 1
    assert cli("update", "--bad", images[3]).code == cli("export").code == 0
    session = onnxruntime.InferenceSession("model.onnx")
    for image, record in zip(images, cli("score", *images).records, strict=True):
        (score,) = session.run(["score"], {"pixels": pixels_of(image)[None]})[0]
        assert score == pytest.approx(record["score"], 0.01)

    for path in (train / "cloth").iterdir():
        shutil.move(path, train / f"c{path.name}")
    assert cli("fit", "--data", train, "-c", tiny_yaml, "--force").code == 0
    groups = cli("info", "--format", "json").json["groups"]
    examples = [(group["name"], Path(group["example"]).name) for group in groups]
    assert (examples, groups[1]["parts"]) == ([("1", "000.png"), ("2", "c000.png")], 20)


@given(st.lists(st.integers(9, 60), min_size=1, max_size=4), st.integers(0, 99))
def test_groups_are_the_clusters_that_lie_far_apart(sizes, seed):
    random, truth = np.random.default_rng(seed), np.repeat(range(len(sizes)), sizes)
    points = (20 * np.eye(16)[truth] + random.normal(size=(len(truth), 16))).astype(np.float16)
    groups = Groups.find(points, range(len(points)), SimpleNamespace(rows=points))
    assert len({*zip(truth, groups.of_each(points), strict=True)}) == groups.count == len(sizes)


def test_parts_at_any_angle_are_one_group():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 300)
    ring = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float16)
    assert Groups.find(ring, range(300), SimpleNamespace(rows=ring)).count == 1


@pytest.mark.parametrize("cracked", [0, 8])
def test_a_faint_mark_that_recurs_is_kept_out_of_the_bank(cracked):
    def widened(cells):
        return np.convolve(cells, [1, 1, 1], "same") > 0

    random = np.random.default_rng(0)
    values = -np.sort(-random.normal(5, 0.5, (150, 24)))
    residuals = random.normal(size=(150, 24, 64))
    values[:cracked, :5] += 0.5
    residuals[:cracked, :5, 0] += 15
    patches = np.tile(np.arange(24), (150, 1))
    good = SimpleNamespace(
        parts=np.arange(150),
        config=SimpleNamespace(top_patches=6),
        index=SimpleNamespace(
            extractor=SimpleNamespace(cells=np.arange(24), with_neighbours=widened)
        ),
    )
    screening = SimpleNamespace(
        ranking=Ranking(None, None, patches, values, residuals),
        members=np.ones((1, 150), bool),
        is_open=np.arange(150) != 7,
        suspects=(),
    )
    sources = np.array([(image, 0, cell) for image in range(150) for cell in range(24)])
    bank = Marks.find(good, screening).removed_from(Bank(None, sources, sources, 0, 0, 0))
    dropped = {*map(tuple, sources.tolist())} - {*map(tuple, bank.sources.tolist())}
    cracks = {(image, 0, cell) for image in range(min(7, cracked)) for cell in range(6)}
    assert cracks <= dropped
    assert len(dropped) <= 1.1 * len(cracks)


def test_copies_are_one_part_however_they_were_saved_turned_or_flipped():
    photos = list(map(grained, range(24)))
    copies = [
        photos[0],
        cv2.imdecode(cv2.imencode(".jpg", photos[1], [cv2.IMWRITE_JPEG_QUALITY, 90])[1], 1),
        np.rot90(photos[2]).copy(),
        photos[3][::-1].copy(),
        np.array(Image.fromarray(photos[4]).rotate(20, Image.Resampling.BICUBIC)),
        noisy(0.8 * photos[5], 0),
        cv2.resize(photos[6], (256, 256), interpolation=cv2.INTER_CUBIC),
    ]
    assert same_parts(photos + copies) == [*range(24), *range(7)]


def test_a_steady_rigs_photos_are_not_copies():
    random, photos = np.random.default_rng(0), [part(0), part(1)]
    steady = [
        (photos[i % 2] + random.integers(0, 3, (128, 128, 3))).astype("u1") for i in range(30)
    ]
    assert same_parts(steady) == list(range(30))


def test_shuffled_bursts_are_found_with_few_comparisons(monkeypatch):
    gap, calls = duplicates._gaps, []
    monkeypatch.setattr(duplicates, "_gaps", lambda *pair: calls.append(1) or gap(*pair))
    truth = np.random.default_rng(0).permutation(np.arange(120) % 10)
    found = same_parts([noisy(part(which, play=1), at) for at, which in enumerate(truth)])
    assert found == [truth.tolist().index(which) for which in truth]
    assert len(calls) < duplicates.RANDOM_PAIRS + 4 * 120


def test_bursts_count_as_the_parts_that_they_show(cli, tiny_yaml):
    write_images("in", [noisy(part(at // 10, play=1), at) for at in range(30)])
    said = cli("fit", "--data", "in", "-c", tiny_yaml).err
    assert all(words in said for words in ("3 good parts, from 30 images", "only gross defects"))
    assert (
        cli("score", write_images("new", [noisy(part(s, play=1), s) for s in (5, 6, 7)])).code == 0
    )
