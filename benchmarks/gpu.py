"""Correctness and speed on a GPU, on seeded random weights and demo images: no download, no faiss.

With the argument `cpu` it runs the same code at a small size, to check the benchmark itself.
"""

import os
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import timm
import torch
from coreset import compare
from measure import print_cpu, process, row, seconds
from PIL import Image
from safetensors.torch import save_file

from patchcore_cli import Config, Detector, fit, greedy_k_center, load_config
from patchcore_cli.demo import write_demo
from patchcore_cli.features.network import PatchNetwork, describe
from patchcore_cli.hardware import thread_count
from patchcore_cli.images.decode import read_image
from patchcore_cli.parallel import ordered_map

IS_SMALL = sys.argv[1:] == ["cpu"]
DEVICE = "cpu" if IS_SMALL else "cuda"
POINTS, TRAIN, MANY = (10_000, 4, 4) if IS_SMALL else (214_016, 209, 2048)
PATCHCORE = (sys.executable, "-m", "patchcore_cli")


def coreset() -> None:
    points = torch.randn(POINTS, 128, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    compare("Gaussian noise", points, POINTS // 10)
    if not IS_SMALL:
        many = torch.randn(10_000_000, 128, device=DEVICE)
        taken = seconds(lambda: greedy_k_center(many, 16_384))
        row("16,384 of 10 million points, s; GB", taken, torch.cuda.max_memory_allocated() / 1e9)


def speed(name: str, one: object, many: object, images: list) -> None:
    """Milliseconds for one image at a time, and images a second for many."""
    queue = (images * MANY)[:MANY]
    list(many(images))
    alone = np.median([seconds(lambda image=image: one(image)) for image in queue[:100]])
    row(f"{name}: ms; a second", 1e3 * alone, MANY / seconds(lambda: list(many(queue)), 3))


def ours(preset: str, parts: Path, files: list[Path]) -> None:
    config, model = load_config(preset), parts.with_name(f"{preset}.patchcore")
    torch.manual_seed(0)
    options = {"init_values": 0.1} if "vit" in config.backbone else {"zero_init_last": False}
    weights = model.with_suffix(".safetensors")
    save_file(timm.create_model(config.backbone, **options).state_dict(), weights)
    config = config.replace(weights=str(weights), device=DEVICE)
    fit(files[0].parent, parts.with_name("first.patchcore"), config, force=True)  # Fills the cache.
    command = ("fit", "--data", parts, "-c", preset, "--weights", weights, "-o", model)
    row(f"{preset}, fit: s; GB", *process(*PATCHCORE, *command, "--device", DEVICE))

    detector = Detector.load(model, device=DEVICE)
    found, expected = (
        np.array([result.score for result in each.score_many(files)])
        for each in (detector, Detector(detector.model, Config(device="cpu")))
    )
    np.testing.assert_allclose(found, expected, rtol=0.02)
    row(f"{preset}, largest gap from the CPU's scores, %", 100 * abs(found / expected - 1).max())
    speed(f"{preset}, arrays", detector.score, detector.score_many, list(map(read_image, files)))
    speed(f"{preset}, PNG files", detector.score, detector.score_many, files)
    command = (*PATCHCORE, "score", "-", "-m", model, "--device", DEVICE, "--exit-zero")
    lines = [f"{file}\n".encode() for file in files] * MANY
    first, whole = (process(*command, stdin=b"".join(lines[:n]))[0] for n in (1, 2 * MANY))
    row(f"{preset}, stdin: s for one; a second after", first, (2 * MANY - 1) / (whole - first))


def anomalibs_form(files: list[Path]) -> None:
    """Its default network and bank, in float32 and batches of 32, with no maps."""
    config = load_config("paper").replace(context=1.0)
    network = PatchNetwork(describe(config), (256, 256)).to(DEVICE)
    bank = torch.randn(POINTS // 10, 1536, device=DEVICE)

    def prepared(image: object) -> np.ndarray:
        return np.array(Image.fromarray(read_image(image)).resize((256, 256), Image.BILINEAR))

    def scores(batch: list[np.ndarray]) -> list[float]:
        patches = network(torch.from_numpy(np.stack(batch)).to(DEVICE)).flatten(0, 2)
        return torch.cdist(patches, bank).amin(1).view(len(batch), -1).amax(1).tolist()

    def many(images: list) -> list[float]:
        canvases = ordered_map(prepared, images, thread_count(None))
        return [s for batch in iter(lambda: [*islice(canvases, 32)], []) for s in scores(batch)]

    for name, images in (("arrays", list(map(read_image, files))), ("PNG files", files)):
        speed(f"anomalib's form, {name}", lambda image: scores([prepared(image)]), many, images)


if __name__ == "__main__":
    if not IS_SMALL and not torch.cuda.is_available():
        raise SystemExit("no GPU was found")
    os.environ["PATCHCORE_RUNTIME"] = "torch"  # So that the CPU's scores need no OpenVINO.
    print_cpu()
    row("device", "cpu" if IS_SMALL else torch.cuda.get_device_name(), torch.__version__)
    coreset()
    with tempfile.TemporaryDirectory() as work:
        write_demo(Path(work, "parts"), train=TRAIN, test=4, size=900)
        tests = [f for kind in ("good", "stain") for f in Path(work).glob(f"parts/test/{kind}/*")]
        for name in ("default", "fast"):
            ours(name, Path(work, "parts"), tests)
        anomalibs_form(tests)
