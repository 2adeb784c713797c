import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from support import ROOT, pixels_of, spawn

from patchcore_cli import Config, Detector, PatchcoreError
from patchcore_cli.store import container
from patchcore_cli.store.model import Model
from patchcore_cli.store.records import split

SAMPLES = sorted((ROOT / "tests/formats").glob("v*"))


each_sample = pytest.mark.parametrize("folder", SAMPLES, ids=lambda folder: folder.name)


def assert_answers(cli, expected, words=("verdict", "defect_type")):
    for found, then in zip(cli("score", "added.png", "named.png").records, expected, strict=True):
        assert [found.get(key) for key in words] == [then.get(key) for key in words]
        for key in ("score", "threshold"):
            assert found[key] == pytest.approx(then[key], 1e-3)
        assert [r["box"] for r in found["regions"]] == [r["box"] for r in then["regions"]]


@each_sample
def test_a_stored_model_opens_whole(cli, folder, good):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    expected = json.loads((folder / "expected.json").read_text())
    assert [expected[when][0]["verdict"] for when in ("fitted", "updated")] == ["anomaly", "ok"]
    assert_answers(cli, expected["updated"])
    facts = cli("info", "--format", "json").json
    assert {key: facts[key] for key in expected["facts"]} == expected["facts"]
    assert [Path(path).name for path in facts["set_aside"]] == expected["set aside"] != []
    assert facts["format"] == int(folder.name[1:])
    lenient = Detector.load("model.patchcore", false_alarm_rate=0.3)
    # 0.2.0 let the false alarm that the update had added raise the threshold at other rates.
    corrected = {"v2": 1.1157541275024414}
    assert lenient.threshold == corrected.get(folder.name, expected["threshold at 30%"])

    assert cli("export").code == 0
    pixels = {"pixels": pixels_of("named.png")[None]}
    (score,) = onnxruntime.InferenceSession("model.onnx").run(["score"], pixels)
    assert score[0] == pytest.approx(expected["updated"][1]["score"], 1e-3)

    assert cli("update", good, "--force").code == cli("update", "--undo").code == 0
    assert_answers(cli, expected["updated"])
    assert b"/tmp" not in Path("model.patchcore").read_bytes()
    shutil.copy(folder / "model.patchcore", ".")
    assert cli("update", "--undo").code == 0
    assert_answers(cli, expected["fitted"])


@each_sample
def test_stored_features_and_banks_give_the_same_model(cli, folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    answers = json.loads((folder / "expected.json").read_text())
    expected = answers.get("unlabelled", answers["fitted"])
    level = ("--threshold", expected[0]["threshold"])  # A new fit sets its own by today's rule.
    for bank in (["--bank", "bank.safetensors"], []):
        assert cli("fit", "--features", "features", *bank, *level, "--force").code == 0
        assert_answers(cli, expected, ["verdict"])


def test_no_file_names_the_machines_folders_yet_images_are_found(
    cli, parts, tiny_yaml, monkeypatch
):
    home = Path("users/alice").absolute()
    shutil.copytree(parts, home / "job/parts")
    shutil.copy(parts / "test/good/000.png", home)
    monkeypatch.setenv("HOME", str(home))
    assert cli("extract", "--data", home / "job/parts", "-c", tiny_yaml).code == 0
    assert cli("subsample").code == cli("fit", "--features", "features").code == 0
    assert cli("update", home / "000.png", "--force").code == 0
    for file in ("model.patchcore", "bank.safetensors", "features/manifest.json"):
        assert b"alice" not in Path(file).read_bytes()
    assert b"005.png" not in container.to_json(container.label_of(Path("model.patchcore"))).encode()

    def most_similar(image, model):
        return Path(cli("score", image, "--explain", "-m", model).records[0]["similar"][0])

    image = Path("parts/train/good/005.png")
    assert most_similar(home / "job" / image, "model.patchcore") == home / "job" / image
    moved = Path(shutil.move(home / "job", "moved")).absolute()
    monkeypatch.setenv("PATCHCORE_CACHE", "another machine's")
    assert most_similar(moved / image, "model.patchcore") == image
    assert most_similar(moved / image, shutil.copy("model.patchcore", moved)) == moved / image


def test_this_format_has_a_sample():
    assert f"v{container.VERSION}" in [folder.name for folder in SAMPLES]


def test_any_flipped_byte_is_detected(model):
    whole = model.read_bytes()
    header, random = 8 + int.from_bytes(whole[:8], "little"), np.random.default_rng(0)
    places = [*range(12), *random.integers(header, size=500), *random.integers(len(whole), size=50)]
    for place in [*places, header - 1, len(whole) - 1]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << random.integers(8)
        model.write_bytes(damaged)
        with pytest.raises(PatchcoreError):
            Model.load(model)


def test_foreign_cut_and_newer_files(cli, model, good, monkeypatch):
    Path("empty").touch()
    Path("cut").write_bytes(model.read_bytes()[:-1])
    safetensors.numpy.save_file({"x": np.zeros(3)}, "foreign")
    for name in ("empty", "cut", "foreign", good):
        assert cli("score", good, "-m", name).refused("damaged or is not a patchcore model")
    assert cli("score", good, "-m", SAMPLES[0] / "bank.safetensors").refused("is a patchcore bank")
    loaded = Model.load(model)
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 99)
        loaded.save(model)
    assert cli("score", good).refused("made by a newer version", "format 99", "upgrade")


def test_a_damaged_shard_or_manifest_is_reported(cli):
    for pattern in ("shard-*", "manifest.json"):
        shutil.copytree(SAMPLES[0] / "features", "features", dirs_exist_ok=True)
        path = next(Path("features").glob(pattern))
        path.write_bytes(path.read_bytes().replace(b"2", b"3", 1))
        assert cli("subsample").refused("damaged")


@pytest.mark.parametrize("absolute", [False, True])
def test_a_graph_cannot_read_other_files(detector, good, absolute):
    extractor = detector.model.extractor
    graph = onnx.load_from_string(extractor.graph.tobytes())
    graph.graph.input.remove(next(each for each in graph.graph.input if each.name == "pixel_mean"))
    tensor = graph.graph.initializer.add(
        name="pixel_mean", data_type=onnx.TensorProto.FLOAT, dims=[3], data_location="EXTERNAL"
    )
    Path("secret").write_bytes(extractor.weights["pixel_mean"].tobytes())
    tensor.external_data.add(
        key="location", value=str(Path("secret").absolute()) if absolute else "secret"
    )
    model = replace(
        detector.model,
        extractor=replace(extractor, graph=np.frombuffer(graph.SerializeToString(), np.uint8)),
    )
    with pytest.raises(PatchcoreError, match="refused"):
        Detector(model, Config(device="cpu")).score(good)


def test_a_model_is_plain_safetensors_and_strided_arrays_survive(model):
    assert safetensors.numpy.load_file(model)["bank/rows"].dtype == np.float16
    strided = np.arange(12, dtype=np.float32).reshape(3, 4).T
    container.save(Path("x"), "test", {"x": strided})
    np.testing.assert_array_equal(container.load(Path("x"), "test", dict)[0]["x"], strided)


def test_the_bank_has_a_limit(cli, parts):
    assert cli("fit", "--data", parts, "--size", 2_000_000).refused("size", "1000000")


@pytest.mark.parametrize("part", ["settings", "checks", "calibration"])
def test_a_part_from_a_later_release_is_not_damage(cli, model, good, part):
    plain, tensors = split(Model.load(model))
    record = plain | tensors
    container.save(model, "model", record)
    assert cli("score", good).code == 0
    record[part]["sharpen"] = 2
    container.save(model, "model", record)
    assert cli("score", good).refused("made by a newer version")


WATCH_MAPS = """
import os, sys
def check(event, details):
    if event in ("os.remove", "os.rename"):
        with open("/proc/self/maps") as maps:
            mapped = {line.split(maxsplit=5)[-1].strip() for line in maps}
        paths = {os.path.realpath(path) for path in details[:2] if not isinstance(path, int)}
        if paths & mapped:
            os._exit(99)
sys.addaudithook(check)
"""


def test_nothing_is_replaced_or_deleted_while_it_is_mapped(model, parts, tiny_yaml):
    """Windows forbids it."""
    control = f"import numpy; kept = numpy.memmap('{model}'); os.rename('{model}', '{model}')"
    assert spawn("info", prelude=WATCH_MAPS + control).returncode == 99
    commands = [
        ["fit", "--data", str(parts), "-c", str(tiny_yaml)],
        ["evaluate", "--data", str(parts), "--set-threshold"],
        ["label", str(parts / "test"), "--answers", str(parts / "test")],
        ["update", str(parts / "test/good"), "--force"],
        ["update", "--undo"],
        *(["extract", "--data", str(parts), "-c", str(tiny_yaml), "--layers", n] for n in "12"),
        *[["subsample"]] * 2,
    ]
    every = f"from patchcore_cli.cli.main import run; assert not any(map(run, {commands}))"
    assert spawn("info", prelude=WATCH_MAPS + every).returncode == 0
