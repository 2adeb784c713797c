"""With pretrained weights, and with real images where PATCHCORE_DATA names them."""

import json
import os
import re
import shlex
import shutil
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import replace
from glob import glob
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support import blocks, holds, pixels_of, shell, spawn, texture, write_images

from patchcore_cli import Config, Detector, fit, load_config
from patchcore_cli.analysis.summary import sentences
from patchcore_cli.calibration.calibration import Threshold
from patchcore_cli.cli.main import run
from patchcore_cli.demo import write_demo
from patchcore_cli.store.model import Model

MANUAL = [
    line
    for page in ("tutorial.md", "mistakes.md")
    for block in blocks(page, "sh")
    for line in block.strip().split("\n")
]


def run_line(line):
    """In this process, since loading torch for each command would take longer than the work."""
    words = [name for word in shlex.split(line) for name in sorted(glob(word)) or [word]]
    if words[0] != "patchcore":
        return shell(line)
    with TemporaryFile("w+") as screen, redirect_stdout(screen), redirect_stderr(screen):
        # To save time, the audit runs on the quicker network.
        code = run([*words[1:], *["-c", "fast"] * (words[1] == "audit")])
        screen.seek(0)
        printed = screen.read()
    assert code == 0, printed
    return printed


@pytest.fixture(scope="module")
def begun(home, pretrained):
    """A folder after the manual's `demo` and `fit`, and what those printed."""
    (home / "tutorial").mkdir()
    with chdir(home / "tutorial"):
        return Path.cwd(), [run_line(line) for line in MANUAL[:2]]


@pytest.fixture(scope="module")
def real(home, begun):
    """More of the demo's test images, and the tutorial's model."""
    write_demo(home / "real", train=1, test=6, size=448)
    return home / "real", begun[0] / "model.patchcore"


def test_the_tutorial_and_the_python_example(begun):
    def wording(text):
        return re.sub(r"[\d.]+%?|\s", "", text)

    shutil.copytree(begun[0], ".", dirs_exist_ok=True)
    printed = [*begun[1], *map(run_line, MANUAL[2:])]
    fitted, scored, _ = blocks("tutorial.md", "text")
    assert wording(fitted) in wording(printed[1])
    assert wording(scored) in wording(printed[2])
    assert json.loads(printed[-1])["defect_type"] == "stain"
    names = {}
    exec(blocks("python.md", "python")[0], names)
    assert names["heatmap"].shape == (448, 448)


def test_the_demo_is_judged_right_and_alike_on_any_device(cli, real, monkeypatch):
    parts, model = real
    figures = cli("evaluate", "--data", parts, "-m", model, "--format", "json").json
    assert (figures["false_alarms"], figures["recall"]) == (0, 1)
    assert figures["aupro"] > 0.95
    images = sorted(parts.glob("test/*/00[01].png"))
    usual = [record["score"] for record in cli("score", *images, "-m", model).records]
    assert Detector.load(model).score(images[0]).score == pytest.approx(usual[0], 1e-4)
    older_cpu = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    lines = spawn("score", *images, "-m", model, env=older_cpu).stdout.splitlines()
    in_float32 = [json.loads(line)["score"] for line in lines]
    assert in_float32 == pytest.approx(usual, 0.02)
    monkeypatch.setenv("PATCHCORE_RUNTIME", "torch")
    as_on_a_gpu = [result.score for result in Detector.load(model).score_many(images)]
    assert as_on_a_gpu == pytest.approx(in_float32, 1e-3)


def test_a_loose_threshold_gets_advice_unless_the_parts_are_very_alike(real):
    model = Model.load(real[1]).with_threshold(Threshold(1.6, "user"))
    for fixed, is_advised in ((0.3, True), (0.9, False)):
        checks = model.checks | {"layout": replace(model.checks["layout"], fixed=fixed)}
        said = sentences(replace(model, checks=checks))[-1]
        assert ("may miss faint defects" in said) == is_advised


def verdicts(detector, images):
    return [(result.verdict, result.reason) for result in detector.score_many(images)]


@pytest.mark.usefixtures("pretrained")
def test_a_tray_with_a_piece_too_few_or_too_many():
    write_demo(Path("tray"), train=36, test=10, size=336, part="tray")
    detector = Detector(fit("tray"))
    assert set(verdicts(detector, ["tray/test/good"])) == {("ok", None)}
    for kind in ("missing", "extra"):
        assert verdicts(detector, [f"tray/test/{kind}"]).count(("anomaly", "count")) >= 9


@pytest.mark.usefixtures("pretrained")
def test_a_board_with_pieces_missing_or_swapped_in_any_ordinary_light():
    write_demo(Path("board"), train=36, test=4, size=336, part="board")
    detector = Detector(fit("board"))
    slope = np.linspace(0.95, 1, 336)[:, None]
    for light in (1, 0.8, 1.2, slope, np.array([1, 1, 0.92])):
        photos = (pixels_of(path) * light for path in Path("board/test/good").iterdir())
        relit = [photo.round().clip(0, 255).astype(np.uint8) for photo in photos]
        assert set(verdicts(detector, relit)) == {("ok", None)}
    for path in Path("board/ground_truth").glob("*/*"):
        result = detector.score(f"board/test/{path.parent.name}/{path.name[:3]}.png")
        reasons = {"scratch": ["surface"], "tarnish": ["colour"]}
        assert result.reason in reasons.get(path.parent.name, ["layout", "missing", "count"])
        assert any(holds(result.regions[0].box, x, y) for y, x in np.argwhere(pixels_of(path)))


def test_clustering_finds_the_demos_kinds_and_their_number(cli, real):
    records = cli("cluster", real[0] / "test", "-m", real[1]).records
    pairs = {(Path(record["path"]).parent.name, record["cluster"]) for record in records}
    assert (len(pairs), {cluster for _, cluster in pairs}) == (3, {0, 1, 2})


def test_a_kind_that_was_never_named_is_unknown(cli, real):
    parts, model = real
    shutil.copy(model, "model.patchcore")
    for kind in ("chip", "stain"):
        Path("named", kind).mkdir(parents=True)
        for name in ("000.png", "001.png"):
            shutil.copy(parts / "test" / kind / name, Path("named", kind))
    assert cli("label", parts / "test/chip", parts / "test/stain", "--answers", "named").code == 0
    kinds = ("chip", "stain", "scratch")
    records = cli("score", *(parts / "test" / kind / "005.png" for kind in kinds)).records
    assert [record["defect_type"] for record in records] == ["chip", "stain", "unknown"]


@pytest.mark.usefixtures("pretrained")
def test_a_vit_sees_nothing_outside_the_mask():
    Image.fromarray(np.tri(200, dtype=np.uint8) * 255).save("roi.png")
    config = Config(roi="roi.png", image_size=112, views=1)
    detector = Detector(
        fit(write_images("in", [texture(200, 200, s) for s in range(4)]), config=config)
    )
    image, noise = (
        texture(200, 200, 9),
        np.random.default_rng(0).integers(0, 256, (200, 200), np.uint8),
    )
    assert detector.score(np.where(np.tri(200), image, noise)).score == detector.score(image).score


@pytest.mark.usefixtures("pretrained")
def test_a_twelve_pixel_flaw_in_a_tiled_image():
    folder = write_images("in", [texture(1400, 700, seed) for seed in range(5)], "bmp")
    detector = Detector(fit(folder, config=Config(min_defect=12, views=1)))
    image = texture(1400, 700, 9)
    assert detector.score(image).verdict == "ok"
    image[500:512, 694:706] = 70
    assert holds(detector.score(image).regions[0].box, 700, 506)


@pytest.mark.skipif("PATCHCORE_DATA" not in os.environ, reason="needs PATCHCORE_DATA")
@pytest.mark.usefixtures("pretrained")
def test_bottle_and_its_export(cli):
    bottle = Path(os.environ["PATCHCORE_DATA"], "mvtec/bottle")
    half = sorted(bottle.glob("train/good/*"))[::2]
    results = list(Detector(fit(half, config=load_config("fast"))).score_many([bottle / "test"]))
    flagged = [
        "good" in Path(result.path).parts for result in results if result.verdict == "anomaly"
    ]
    assert flagged.count(True) <= 1
    assert flagged.count(False) >= 61
    assert cli("export").code == 0
    session = onnxruntime.InferenceSession("model.onnx")
    for result in results[::4]:
        score, anomaly = session.run(["score", "anomaly"], {"pixels": pixels_of(result.path)[None]})
        assert (score[0], anomaly[0]) == (
            pytest.approx(result.score, 0.02),
            result.verdict == "anomaly",
        )
