"""make_golden.py OUTPUT_DIRECTORY: fit models with pretrained weights and record their scores.

Run it with the release whose scores are to be recorded. A model is stored without the backbone's
weights; `restore_model` adds them again, and the model's checksum proves that the result is the
file that the release wrote.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import cv2
import huggingface_hub
import numpy as np
import safetensors.numpy
import safetensors.torch

from patchcore_cli import Detector
from patchcore_cli.checks.check import loaded
from patchcore_cli.demo import write_demo
from patchcore_cli.features.weights import REVISIONS

WEIGHT_PREFIX = "extractor/weights/backbone."
RESULT_FIELDS = ("verdict", "score", "threshold", "reason", "group", "defect_type", "warnings")
# 112 dimensions exceed the 96 columns of the neighbor search and the 64 of the global descriptor.
BANK_SETTINGS = "dimensions: 112\nmax_size: 384\nviews: 1\n"


def run_command(command):
    subprocess.run([sys.executable, "-m", "patchcore_cli", *command.split()], check=True)


def fit_model(arguments, settings):
    Path("config.yaml").write_text(settings + BANK_SETTINGS)
    run_command(f"fit -c config.yaml {arguments}")


def fit_count():
    """DINOv2 on loose pieces, where the count check applies."""
    write_demo(Path("tray"), train=24, test=1, size=252, part="tray")
    fit_model("--data tray", "image_size: 252\nlayers: [5]\n")
    return sorted(Path("tray/test").glob("*/000.png"))


def fit_labelled():
    """DINOv2 with a supervised head, defect types and an update."""
    write_demo(Path("board"), train=14, test=3, size=168, part="board")
    fit_model("--data board", "image_size: 168\nlayers: [2, 7]\n")
    rows = [
        f"board/test/{name}/00{i}.png,{name}" for name in ("scratch", "tarnish") for i in (1, 2)
    ]
    Path("labels.csv").write_text("\n".join(["path,label", "board/test/good/001.png,good", *rows]))
    run_command("update --labels labels.csv --force")
    return sorted(Path("board/test").glob("*/000.png"))


def fit_groups():
    """ResNet-18 on two products."""
    for part in ("flange", "board"):
        write_demo(Path(part), train=12, test=1, size=128, part=part)
        shutil.copytree(f"{part}/train/good", f"products/{part}")
    fit_model("--data products", "preset: fast\nimage_size: 128\n")
    names = ("flange/test/good", "flange/test/stain", "board/test/good", "board/test/missing")
    return [Path(name, "000.png") for name in names]


def fit_tiles():
    """ResNet-18 on tiles, with a region of interest and the spot check."""
    write_demo(Path("flange"), train=8, test=1, size=224)
    cv2.imwrite("roi.png", cv2.circle(np.zeros((224, 224), np.uint8), (112, 112), 108, 255, -1))
    fit_model("--data flange --roi roi.png --min-defect 6", "preset: fast\nimage_size: 160\n")
    return sorted(Path("flange/test").glob("*/000.png"))


def load_pretrained_weights(backbone):
    """The published tensors by name, with matrices rounded as under `precision: bfloat16`."""
    path = huggingface_hub.hf_hub_download(
        f"timm/{backbone}", "model.safetensors", revision=REVISIONS[backbone]
    )
    return {
        name: (tensor.bfloat16().half() if tensor.ndim > 1 else tensor).numpy()
        for name, tensor in safetensors.torch.load_file(path).items()
    }


def read_container(path):
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata(), safetensors.numpy.load_file(path)


def get_backbone(metadata):
    return json.loads(metadata["patchcore"])["record"]["extractor"]["architecture"]["backbone"]


def strip_model(model_path, stripped_path):
    metadata, tensors = read_container(model_path)
    pretrained = load_pretrained_weights(get_backbone(metadata))
    sources = {}
    for name in list(tensors):
        source = name.removeprefix(WEIGHT_PREFIX).removeprefix("model.")
        if source in pretrained and np.array_equal(pretrained[source], tensors[name]):
            sources[name] = source
            del tensors[name]
    safetensors.numpy.save_file(tensors, stripped_path, metadata | {"sources": json.dumps(sources)})


def restore_model(stripped_path, model_path):
    metadata, tensors = read_container(stripped_path)
    pretrained = load_pretrained_weights(get_backbone(metadata))
    sources = json.loads(metadata.pop("sources"))
    tensors |= {name: pretrained[source] for name, source in sources.items()}
    safetensors.numpy.save_file(tensors, model_path, metadata)


def measure_scores(model_path, image_paths):
    """For each image: the result, its anomaly map, and the raw score of each check."""
    detector = Detector.load(model_path, device="cpu")
    records = {}
    for path in image_paths:
        inspection = detector.inspect(path)
        findings = loaded(detector.model.checks, inspection.query.index)(inspection.query)
        coarse_map = cv2.resize(inspection.map.heatmap(), (4, 4), interpolation=cv2.INTER_AREA)
        records[path.name] = {
            **{field: getattr(inspection.result, field) for field in RESULT_FIELDS},
            "boxes": [region.box for region in inspection.result.regions],
            "map": [round(value, 5) for value in coarse_map.ravel().tolist()],
            "checks": {key: float(finding.score) for key, finding in findings.items()},
        }
    return json.loads(json.dumps(records))


def write_case(fit_case, output_directory):
    output_directory.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for path in fit_case():
            shutil.copy(path, output_directory / f"{path.parts[0]}-{path.parent.name}.png")
        strip_model("model.patchcore", output_directory / "model.safetensors")
        scores = measure_scores("model.patchcore", sorted(output_directory.glob("*.png")))
        calibration = Detector.load("model.patchcore").model.calibration
    # The tests state each check's tolerance as a fraction of the scale that normalizes it.
    scales = {key: scale.unit for key, scale in calibration.scales[0].findings.items()}
    expected = {"check_scales": scales, "images": scores}
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    for fit_case in (fit_count, fit_labelled, fit_groups, fit_tiles):
        write_case(fit_case, Path(sys.argv[1], fit_case.__name__.removeprefix("fit_")).absolute())
