"""Each check by itself, on the small random network. `test_real.py` has them on real weights."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.special import softmax
from support import holds, pixels_of, spawn, texture, write_images

from patchcore_cli import Detector, fit, update
from patchcore_cli.checks import planes
from patchcore_cli.checks.check import loaded
from patchcore_cli.checks.surface import SEARCH_COLUMNS
from patchcore_cli.demo import write_demo


def findings_of(detector, image):
    query = detector.inspect(image).query
    return loaded(detector.model.checks, query.index)(query)


def drawn(home, part, config):
    write_demo(home / part, train=32, test=4, size=128, part=part)
    return home / part, Detector(fit(home / part, home / f"{part}.patchcore", config), config)


@pytest.fixture(scope="module")
def board(home, tiny):
    return drawn(home, "board", tiny)


@pytest.fixture(scope="module")
def tray(home, tiny):
    return drawn(home, "tray", tiny.replace(views="auto", min_defect=8))


def test_the_surface_matches_a_plain_oracle(detector, bad):
    check, rows = detector.model.checks["surface"], detector.model.bank.rows.astype(float)
    expected = []
    for patch in detector.inspect(bad).query.patches:
        near = np.argsort(cdist([patch[:SEARCH_COLUMNS]], rows[:, :SEARCH_COLUMNS])[0])[:8]
        squares = np.square(patch - rows[near]).sum(1)
        weights = softmax(-squares / (0.2 * squares.mean()))
        whitened = check.whiteners[-1] @ (patch - weights @ rows[near])
        expected.append(np.linalg.norm(whitened) / (weights @ check.leeway[near]))
    finding = findings_of(detector, bad)["surface.surface"]
    assert np.isclose(finding.map(0), expected, 1e-3).mean() > 0.99  # Ties may fall either way.
    assert float(finding.score) == pytest.approx(np.sort(expected)[-3:].mean(), 1e-3)


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 5))
def test_the_filters_match_scipy(side, rows, columns):
    values = np.random.default_rng(side).normal(size=(2, side * rows, side * columns))
    expected = ndimage.maximum_filter(values, (1, 2 * side + 1, 2 * side + 1), mode="nearest")
    np.testing.assert_array_equal(planes.filtered(values, side, np.maximum, np), expected)
    expected = values.reshape(2, rows, side, columns, side).sum((2, 4))
    np.testing.assert_allclose(planes.pooled(values, side, np.add), expected)


def test_the_training_images_decide_which_checks_apply(board, tray, tiny):
    grey = fit(write_images("grey", [texture(96, 96, seed) for seed in range(6)]), config=tiny)
    assert list(grey.checks) == ["surface", "layout"]
    assert list(board[1].model.checks) == ["surface", "layout", "colour"]
    assert list(tray[1].model.checks) == ["surface", "layout", "colour", "count", "spot"]
    assert board[1].model.checks["layout"].fixed > 0.8 > tray[1].model.checks["layout"].fixed


def test_the_checks_can_be_chosen(cli, parts, tiny_yaml, good):
    def fit_with(line):
        Path("c.yaml").write_text(
            f"{tiny_yaml.read_text()}{line}".replace("tiny.", f"{tiny_yaml.parent}/tiny.")
        )
        return cli("fit", "--data", parts, "-c", "c.yaml")

    assert fit_with("checks: [surface, colour]").code == 0
    assert cli("info", "--format", "json").json["checks"] == [
        "colour",
        "misplaced colour",
        "surface",
    ]
    assert fit_with("checks: layout").refused("surface or distance")
    assert fit_with("checks: [surface, color]").refused("colour")
    assert fit_with("checks: surface\nreweight: true").refused("reweight")
    assert cli("score", good, "-c", "c.yaml").refused("reweight")


@pytest.mark.parametrize("part", ["board", "tray"])
def test_a_held_out_score_is_like_a_new_images_and_unlike_a_remembered_one(request, part):
    folder, detector = request.getfixturevalue(part)
    new, known = (
        [findings_of(detector, path) for path in sorted(folder.glob(f"{split}/good/*"))[:4]]
        for split in ("test", "train")
    )
    for key, held_out in detector.model.calibration.held_out.scores.items():
        fresh, remembered = (np.median([float(f[key].score) for f in fs]) for fs in (new, known))
        assert 0.6 < fresh / np.median(held_out) < 1.5, key
        assert remembered < np.median(held_out[:4]), key


def test_a_missing_piece_is_shown_where_it_belongs_beside_a_good_part(cli, board):
    folder, detector = board
    for record in cli(
        "heatmap", folder / "test/missing", "-m", detector.model.file, "--explain"
    ).records:
        mask = pixels_of(folder / "ground_truth/missing" / f"{Path(record['path']).stem}_mask.png")
        y, x = np.argwhere(mask).mean(0)
        assert record["reason"] in ("layout", "missing", "misplaced colour")
        assert holds(record["regions"][0]["box"], x, y)
        assert np.hypot(*(128 * np.array(record["nearest"][0]["at"]) - (x, y))) < 14
        assert Path(record["nearest"][0]["image"]).parent == folder / "train/good"


def test_colours_in_each_others_place_are_wrong_and_other_light_is_not(board):
    folder, detector = board

    def standing(image, reason):
        key = f"colour.{reason}"
        return (
            detector.model.calibration.scales[0]
            .findings[key]
            .apply(float(findings_of(detector, image)[key].score))
        )

    for path in folder.glob("test/colour/*"):
        assert standing(path, "misplaced colour") > 10 > standing(path, "colour")
    photo = pixels_of(folder / "test/good/000.png")
    assert standing(photo[..., [1, 0, 2]], "colour") > 10
    for light in (0.8, 1.2, np.array([1, 1, 0.92])):
        relit = (photo * light).clip(0, 255).astype(np.uint8)
        assert max(standing(relit, reason) for reason in ("colour", "misplaced colour")) < 1


def test_a_small_spot_on_a_large_busy_picture(tiny):
    def picture(seed):
        pattern = cv2.resize(texture(150, 100, 0), (1200, 800), interpolation=cv2.INTER_CUBIC)
        busy = 6 * (pattern - 150.0) + texture(1200, 800, seed) - 30
        return np.roll(busy, seed % 3, 1).clip(0, 255).astype(np.uint8)

    folder = write_images("in", map(picture, range(13)), "bmp")
    config = tiny.replace(min_defect=12, layers=[3], image_size=256, max_size=500)
    detector = Detector(fit(folder, config=config), tiny)
    assert detector.score(picture(20)).verdict == "ok"
    for x, y, shade in ((100, 90, 255), (602, 410, 0), (1150, 760, 255)):
        image = picture(20)
        image[y - 6 : y + 6, x - 6 : x + 6] = shade
        result = detector.score(image)
        assert (result.reason, holds(result.regions[0].box, x, y)) == ("spot", True)


@pytest.mark.parametrize(("part", "kind"), [("board", "colour"), ("tray", "extra")])
def test_an_added_image_passes_every_check_and_the_other_defects_do_not(request, part, kind):
    folder, detector = request.getfixturevalue(part)
    added, other = pixels_of(folder / "test" / kind / "000.png"), folder / "test/missing/000.png"
    added[30:38, 60:68] = (255, 0, 255)
    model = update(
        [write_images("more", [added])], shutil.copy(detector.model.file, "."), force=True
    )
    after = Detector(model)
    assert (detector.score(added).verdict, after.score(added).verdict) == ("anomaly", "ok")
    findings = findings_of(after, added)
    for key, scale in model.calibration.scales[0].findings.items():
        assert scale.apply(float(findings[key].score)) < 0, key
    assert after.score(other).score > 0.8 * detector.score(other).score


def test_every_check_gives_the_same_on_every_backend_and_exported(cli, tray, monkeypatch):
    folder, detector = tray
    paths, model = sorted(folder.glob("test/*/000.png")), detector.model.file
    program = f"""
import json
from patchcore_cli import Detector
from patchcore_cli.checks.check import loaded
detector = Detector.load({model!r})
for path in {list(map(str, paths))}:
    query = detector.inspect(path).query
    findings = loaded(detector.model.checks, query.index)(query).values()
    print(json.dumps([float(finding.score) for finding in findings]), flush=True)
"""
    expected = [[float(f.score) for f in findings_of(detector, path).values()] for path in paths]
    for prelude in ("", "import sklearn"):
        lines = spawn("--version", prelude=prelude + program).stdout.splitlines()[:-1]
        np.testing.assert_allclose(list(map(json.loads, lines)), expected, 5e-3)
    assert cli("export", "-m", model).code == 0
    session = onnxruntime.InferenceSession("model.onnx")
    for path in paths:
        (score,) = session.run(["score"], {"pixels": pixels_of(path)[None]})
        assert score[0] == pytest.approx(detector.score(path).score, 5e-3)


@pytest.mark.parametrize(("count", "size"), [(3, (96, 96)), (20, (96, 96)), (4, (640, 16))])
def test_flat_images_and_few_of_them(tiny, count, size):
    def flat(shade):
        image = np.full((*size[::-1], 3), (shade, 90, 200 - shade), np.uint8)
        image[:, 3 * shade - 180 :] += 30  # Or they would all be copies.
        return image

    config = tiny.replace(min_defect=12, layers=[3])
    detector = Detector(fit(write_images("in", map(flat, range(60, 60 + count))), config=config))
    spotted = flat(61)
    spotted[2:14, 20:32] = 255
    assert [detector.score(image).verdict for image in (flat(61), spotted)] == ["ok", "anomaly"]
