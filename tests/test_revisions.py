"""The threshold and `--undo` under any sequence of changes to a model."""

import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, write_images

from patchcore_cli import Config
from patchcore_cli.calibration.threshold import estimate_threshold
from patchcore_cli.demo import draw_part
from patchcore_cli.store.model import Model

RATES = sorted({0.0199, 0.02, 0.0201, 0.021, *np.geomspace(1e-4, 0.5, 60).tolist()})


def assert_non_increasing(thresholds):
    assert all(later <= earlier for earlier, later in pairwise(thresholds))


def compute_thresholds(model_path):
    calibration = Model.load(Path(model_path)).calibration
    return [calibration.threshold_for(Config(false_alarm_rate=rate)).value for rate in RATES]


def write_parts(directory, generator, tint=0):
    images = [draw_part(generator, 128, play=0)[0].astype(int) for _ in range(3)]
    for image in images:
        image[58:68, 88:98, 2] += tint
    return write_images(directory, [image.clip(0, 255).astype(np.uint8) for image in images])


@given(st.integers(2, 600), st.integers(0, 999), st.floats(0.5, 5))
def test_estimate_never_rises_with_the_rate(count, seed, tail_index):
    scores = np.sort(1 + 0.1 * np.random.default_rng(seed).pareto(tail_index, count))
    assert_non_increasing([estimate_threshold(scores, rate, 0.1) for rate in RATES])


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_changes_keeps_the_threshold_monotonic_and_can_be_undone(
    cli, model, parts, seed
):
    generator = np.random.default_rng(seed)
    commands = [
        ("update", write_parts("normal", generator), "--force"),
        ("update", write_parts("false_alarms", generator, tint=40), "--force"),
        ("update", "--bad", write_parts("missed", generator, tint=-20)),
        ("update", "--labels", write_parts("labels/tint", generator, tint=-70).parent, "--force"),
        ("update", parts / "train/good/000.png"),
    ]
    sequence = [commands[index] for index in generator.permutation(len(commands))]
    set_threshold = ("evaluate", "--good", parts / "test/good", "--bad", "new", "--set-threshold")
    write_parts("new", generator, tint=80)
    sequence.insert(3 + seed, set_threshold)
    expected_path = Path("expected.patchcore")
    for command in sequence:
        before = Model.load(model)
        assert cli(*command).code == 0
        after = model.read_bytes()
        assert_non_increasing(compute_thresholds(model))
        # Only one earlier state is stored, and an empty update does not displace it.
        is_empty = Model.load(model).updates[-1].is_empty
        (before if is_empty else replace(before, previous=None)).save(expected_path)
        assert cli("update", "--undo").code == 0
        assert model.read_bytes() == expected_path.read_bytes()
        model.write_bytes(after)


def test_added_false_alarms_do_not_raise_the_threshold_at_any_rate(cli, model):
    fitted = compute_thresholds(model)
    added = write_parts("false_alarms", np.random.default_rng(0), tint=60)
    assert cli("update", added, "--force").code == 0
    # The new bank rows also move the scores of the fitted images a little.
    np.testing.assert_array_less(compute_thresholds(model), 1.05 * np.array(fitted))


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_threshold_of_a_released_model_never_rises_with_the_rate(version):
    assert_non_increasing(compute_thresholds(ROOT / "tests/formats" / version / "model.patchcore"))


def test_undo_reverts_a_stored_threshold_and_keeps_the_update_before_it(cli, model, parts, bad):
    assert cli("update", "--bad", bad).code == 0
    before = cli("score", parts / "test").records
    assert cli("evaluate", "--data", parts, "--set-threshold").code == 0
    assert cli("score", bad).records[0]["threshold"] != before[0]["threshold"]
    assert cli("update", "--undo").code == 0
    for record, expected in zip(cli("score", parts / "test").records, before, strict=True):
        assert record | {"model": None} == expected | {"model": None}


def test_undo_of_an_empty_update_keeps_the_update_before_it(cli, model, bad):
    original = model.read_bytes()
    assert cli("update", bad, "--force").code == 0
    updated = model.read_bytes()
    assert "already" in cli("update", bad).err
    for expected in (updated, original):
        assert cli("update", "--undo").code == 0
        assert model.read_bytes() == expected


def test_second_fit_needs_force_to_drop_anomalies_or_a_threshold(cli, parts, tiny_yaml):
    fit = ("fit", "--data", parts, "-c", tiny_yaml)
    stain = shutil.copy(parts / "test/stain/000.png", "stain.png")
    chip = shutil.copy(parts / "test/chip/000.png", "chip.png")
    assert cli(*fit, "--bad", stain, "--threshold", 1.3).code == 0
    before = Path("model.patchcore").read_bytes()
    assert cli(*fit, "--bad", chip, "--threshold", 1.3).refused("stain.png", "--force")
    assert cli(*fit, "--bad", chip, stain).refused("threshold 1.3", "--force")
    assert Path("model.patchcore").read_bytes() == before
    assert cli(*fit, "--bad", chip, stain, "--threshold", 1.3).code == 0
