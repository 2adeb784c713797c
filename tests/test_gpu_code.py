"""The code that a GPU runs, run without one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT

from patchcore_cli import PatchcoreError, hardware
from patchcore_cli.cuda_graphs import Replayed

ON_SIMULATED_GPU = """
import gc, json, sys
gc.set_threshold(50_000)
import simulated_gpu
from patchcore_cli import hardware
hardware.choose_device = lambda asked: str(simulated_gpu.DEVICE)
sys.modules["openvino"] = sys.modules["faiss"] = None
from patchcore_cli.cli.main import run
for number, command in enumerate(json.loads(sys.argv[1])):
    with open(f"{number}.out", "w") as sys.stdout:
        assert run(command) == 0, command
"""


@pytest.fixture(scope="module")
def commands(parts, bad, tiny_yaml, home):
    """Every patch goes into the bank, so that no near tie decides a score."""
    train, test = shutil.copytree(parts / "train/good", home / "dirty"), parts / "test"
    for path in sorted(train.iterdir())[17:]:  # The simulated device is slow.
        path.unlink()
    shutil.copy(bad, train / "dirty.png")
    config = home / "whole.yaml"
    text = tiny_yaml.read_text().replace("image_size: 96", "image_size: 64")
    config.write_text(text.replace("max_size: 1500", "max_size: 6400"))
    steps = [
        ("extract", "--data", train, "-c", config),
        ("subsample", "--size", 200, "--method", "minibatch", "--no-screen"),
        ("subsample",),
        ("fit", "--features", "features", "--bank", "bank.safetensors", "-o", "steps.patchcore"),
        ("fit", "--data", train, "-c", config),
        ("score", test, "--exit-zero", "-m", "steps.patchcore"),
        ("audit", "--data", train, "-c", config),
        ("evaluate", "--data", parts, "--format", "json"),
        ("update", test / "good"),
        ("heatmap", test, "--kind", "raw", "--explain"),
    ]
    return [list(map(str, step)) for step in steps]


def outcomes(printed):
    """Whatever must not depend on the runtime, as numbers."""
    scored, audited, drawn = ([*map(json.loads, printed[n].splitlines())] for n in (5, 6, 9))
    figures = json.loads(printed[7])
    return {
        "scores": [record[key] for record in scored for key in ("score", "threshold")],
        "audit": [(r["score"], r["suspect"]) for r in sorted(audited, key=lambda r: r["path"])],
        "figures": [figures[key] for key in ("image_auroc", "aupro", "recall")],
        "updated": [record["score"] for record in drawn if record["regions"]],
        "maps": [np.load(record["heatmap"]).max() for record in drawn if record["regions"]],
    }


def test_both_runtimes_and_a_simulated_gpu_agree(cli, commands, monkeypatch, tmp_path):
    def in_folder(name, run):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        return outcomes(run())

    def here():
        done = [cli(*command) for command in commands]
        assert [outcome.err for outcome in done if outcome.code] == []
        return [outcome.out for outcome in done]

    def simulated():
        env = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "PATCHCORE_DEBUG": "1"}
        program = [sys.executable, "-c", ON_SIMULATED_GPU, json.dumps(commands)]
        subprocess.run(program, env=env, check=True, timeout=280)
        return [Path(f"{number}.out").read_text() for number in range(len(commands))]

    usual, others = in_folder("usual", here), [in_folder("simulated", simulated)]
    monkeypatch.setenv("PATCHCORE_RUNTIME", "torch")
    monkeypatch.setattr("patchcore_cli.inference.Graph.run", None)
    for other in (*others, in_folder("torch", here)):
        for key, expected in usual.items():
            assert len(expected) > 2
            np.testing.assert_allclose(other[key], expected, rtol=0.01, err_msg=key)


def test_the_simulated_gpu_refuses_what_a_real_one_would():
    program = """
import pytest, torch
from simulated_gpu import DEVICE
there = torch.ones(3, device=DEVICE)
assert (there + there).cpu().tolist() == [2, 2, 2]
pytest.raises(RuntimeError, lambda: there + torch.ones(3))
pytest.raises((TypeError, RuntimeError), there.numpy)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT / "tests", check=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
def test_a_card_that_cannot_compute_is_passed_over_with_the_reason(
    cli, parts, tiny_yaml, monkeypatch
):
    monkeypatch.setattr(hardware, "gpu_count", lambda: 1)
    fit = ("fit", "--data", parts, "-c", tiny_yaml, "--device")
    outcome = cli(*fit, "auto")
    assert (outcome.code, "staying on the CPU: the GPU cannot be used (" in outcome.err) == (
        0,
        True,
    )
    assert cli(*fit, "cuda").refused("cannot be used", "--device cpu")


def test_running_out_of_memory_names_a_way_on():
    def too_large(_):
        raise torch.OutOfMemoryError

    with pytest.raises(PatchcoreError, match="out of memory; use --device cpu"):
        Replayed(too_large, "meta", 1, 1)(np.ones(3))


def test_an_unknown_runtime_is_refused(cli, model, good, monkeypatch):
    monkeypatch.setenv("PATCHCORE_RUNTIME", "tensorrt")
    assert cli("score", good).refused("PATCHCORE_RUNTIME")


def test_a_tensor_on_another_kind_of_device_is_worked_on_the_cpu():
    program = """
import torch, patchcore_cli as p
from simulated_gpu import DEVICE
points = torch.randn(50, 3)
assert (p.greedy_k_center(points.to(DEVICE), 9) == p.greedy_k_center(points, 9)).all()
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT / "tests", check=True)
