"""These need a GPU, and no download, faiss or OpenVINO."""

import gc
import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_greedy, pixels_of, write_random_weights

from patchcore_cli import Config, Detector, PatchcoreError, fit, greedy_k_center
from patchcore_cli.cuda_graphs import Replayed
from patchcore_cli.demo import write_demo
from patchcore_cli.features import torch_runtime

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _the_cpu_runs_torch(monkeypatch):
    monkeypatch.setenv("PATCHCORE_RUNTIME", "torch")


@pytest.fixture
def on_gpu(tiny):
    return tiny.replace(device="cuda", threads=8)


@pytest.mark.parametrize("rounded", [False, True])
def test_greedy(rounded):
    points = np.random.default_rng(0).normal(size=(20_000, 64)).astype(np.float32)
    points = points[:, :3].round() if rounded else points
    assert_greedy(points, greedy_k_center(torch.from_numpy(points).cuda(), 1500).tolist(), 1e-3)


def test_thresholds_agree_with_the_cpu_and_a_fit_repeats(parts, tiny, on_gpu):
    on_cpu, first, second = (fit(parts, config=each) for each in (tiny, on_gpu, on_gpu))
    assert Detector(first).threshold == pytest.approx(Detector(on_cpu).threshold, rel=0.05)
    assert first.digest == second.digest


@pytest.mark.parametrize(
    "kind", ["usual", "paper", "mask", "background", "tiles", "taught", "two products"]
)
def test_every_kind_of_model_scores_as_on_the_cpu(kind, parts, train, on_gpu, tmp_path):
    Image.fromarray(np.pad(np.full((96, 96), 255, np.uint8), 16)).save("mask.png")
    settings = {
        "paper": {"checks": ["distance"], "reweight": True},
        "mask": {"roi": "mask.png"},
        "background": {"roi": "auto"},
        "tiles": {"min_defect": 3},
    }
    if kind == "two products":
        write_demo(tmp_path / "boards", train=20, test=1, size=128, part="board")
        shutil.copytree("boards/train/good", train / "boards")
    bad = [parts / "test/stain"] if kind == "taught" else []
    model = fit(train, config=on_gpu.replace(**settings.get(kind, {})), bad=bad)
    images = [parts / "test", *tmp_path.glob("boards/test"), np.zeros((128, 128, 3), np.uint8)]
    expected, found = (
        list(Detector(model, Config(device=device)).score_many(images))
        for device in ("cpu", "cuda")
    )
    assert [r.score for r in found] == pytest.approx([r.score for r in expected], rel=0.01)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.group, ours.warnings) == (theirs.group, theirs.warnings)
        if theirs.score > 1.05 * theirs.threshold:
            assert (ours.reason, bool(ours.regions)) == (theirs.reason, True)


def test_scores_hold_to_the_bit_while_other_models_come_and_go(parts, on_gpu):
    model, images = fit(parts, config=on_gpu), list(map(pixels_of, parts.glob("test/*/*")))
    detector, held = Detector(model, on_gpu), []
    alone = [detector.score(image).score for image in images]

    def reload():
        for _ in range(12):
            assert Detector(model, on_gpu).score(images[0]).score == alone[0]
            gc.collect()
            torch.cuda.empty_cache()
            held.append(torch.cuda.memory_reserved())

    with ThreadPoolExecutor(1) as pool:
        reloading = pool.submit(reload)
        while not reloading.done():
            assert [result.score for result in detector.score_many(images * 8)] == alone * 8
    reloading.result()
    assert held[-1] < held[3] + 2**27


def test_an_image_that_overflows_half_precision_gets_full_precision(parts, tiny, monkeypatch):
    extractor = fit(parts, config=tiny.replace(precision="bfloat16")).extractor
    canvas, grids = np.full((96, 96, 3), 255, np.uint8), torch_runtime._grids

    def overflowing(network, tiles, half):
        return grids(network, tiles, half) / (tiles.amin() < 255 if half else 1)

    expected = torch_runtime.TorchRuntime(extractor, "cpu").embed(canvas)
    monkeypatch.setattr(torch_runtime, "_grids", overflowing)
    runtime = torch_runtime.TorchRuntime(extractor, "cuda:0")
    assert runtime.half
    torch.testing.assert_close(runtime.embed(canvas).cpu(), expected, atol=1e-3, rtol=0.01)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit"])
def test_float32_results_ignore_host_tf32_and_autocast(backbone, parts, on_gpu, bad):
    weights = write_random_weights(backbone, "weights.safetensors")
    config = on_gpu.replace(backbone=backbone, weights=weights, precision="float32")
    expected = fit(parts, config=config)
    reference = Detector(expected, Config(device="cpu")).inspect(bad)
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cuda", torch.float16):
            model = fit(parts, config=config)
            inspection = Detector(model, config).inspect(bad)
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert model.digest == expected.digest
    patches = reference.query.embedding.patches
    error = (inspection.query.embedding.patches.cpu() - patches).norm() / patches.norm()
    assert error < 1e-5  # TF32 and float16 round each factor by up to 5e-4.
    assert inspection.result.score == pytest.approx(reference.result.score, rel=1e-3)


@pytest.mark.parametrize("has_scored", [False, True])
def test_forked_process_gets_cuda_error(has_scored, parts, on_gpu, good):
    fit(parts, "model.patchcore", on_gpu)
    detector = Detector.load("model.patchcore", device="cuda")
    if has_scored:
        detector.score(good)

    def assert_errors():
        with pytest.raises(PatchcoreError, match="spawn"):
            detector.score(good)
        with pytest.raises(PatchcoreError, match="spawn"):
            list(detector.score_many(good))
        with pytest.raises(PatchcoreError, match="spawn"):
            Detector.load("model.patchcore")
        assert Detector.load("model.patchcore", device="cpu").score(good).verdict == "ok"

    child = multiprocessing.get_context("fork").Process(target=assert_errors, daemon=True)
    child.start()
    child.join(timeout=60)
    assert child.exitcode == 0
    assert detector.score(good).verdict == "ok"


def test_running_out_of_memory_is_a_clear_error_and_spoils_nothing(parts, on_gpu, good):
    def too_large_in_a_capture(values):
        size = 2**40 if torch.cuda.is_current_stream_capturing() else 1
        return [(values + 1).new_empty(size)]

    with pytest.raises(PatchcoreError, match="out of memory"):
        Replayed(too_large_in_a_capture, "cuda:0", 1, 1)(np.ones(3))
    assert Detector(fit(parts, config=on_gpu), on_gpu).score(good).verdict == "ok"
