"""make_sample.py FOLDER: stores a sample of the installed release's format, and what it answers."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

from patchcore_cli.demo import write_demo

SETTINGS = """
backbone: test_resnet
weights: weights.safetensors
layers: [1]
image_size: 64
views: 1
whiten: 1
max_size: 800
top_patches: 3
"""
KEPT = ("features", "bank.safetensors", "model.patchcore")
FACTS = ("threshold", "images", "distinct_images", "bank_rows", "defect_types", "updates")


def make(work):
    def run(command):
        program = [sys.executable, "-m", "patchcore_cli", *command.split()]
        return subprocess.check_output(program, cwd=work)

    def answers(options=""):
        lines = run(f"score added.png named.png --exit-zero {options}").splitlines()
        return [json.loads(line) for line in lines]

    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), work / "weights.safetensors")
    (work / "c.yaml").write_text(SETTINGS)
    (work / "names.csv").write_text("path,label\nnamed.png,chip")
    write_demo(work / "parts", train=14, size=128, play=0)
    test = work / "parts/test"
    shutil.copy(test / "stain/002.png", work / "added.png")
    shutil.copy(test / "chip/000.png", work / "named.png")
    shutil.copy(test / "stain/001.png", work / "parts/train/good/dirty.png")
    shutil.copy(work / "parts/train/good/000.png", work / "parts/train/good/copy.png")
    run("extract --data parts -c c.yaml")
    run("subsample")
    run("fit --features features --bank bank.safetensors")
    unlabelled = answers()
    run("label named.png --answers names.csv")
    fitted = answers()
    run("update added.png --force")
    facts = json.loads(run("info --format json"))
    (work / "rate.yaml").write_text("false_alarm_rate: 30%")
    return {
        "unlabelled": unlabelled,
        "fitted": fitted,
        "updated": answers(),
        "threshold at 30%": answers("-c rate.yaml")[0]["threshold"],
        "facts": {key: facts[key] for key in (*FACTS, "digest")},
        "set aside": [Path(path).name for path in facts["set_aside"]],
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        expected, output = make(Path(folder)), Path(sys.argv[1])
        output.mkdir()
        for name in (*KEPT, "added.png", "named.png"):
            shutil.move(Path(folder, name), output)
        (output / "expected.json").write_text(json.dumps(expected, indent=1))
