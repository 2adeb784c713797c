import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist
from support import holds, pixels_of, spawn

from patchcore_cli import Config, Detector, ImageError, fit
from patchcore_cli.features.torch_runtime import TorchRuntime


def test_every_backend_and_runtime_matches_a_plain_oracle(plain, parts, monkeypatch):
    detector = Detector(fit(parts, config=plain))
    model, bank = detector.model, detector.model.bank
    paths = sorted(parts.glob("test/*/00[01].png"))
    canvases = [model.extractor.prepare(pixels_of(path)) for path in paths]
    patches = np.array([*map(TorchRuntime(model.extractor, "cpu").embed, canvases)], float)
    projected = (patches - bank.projection.mean) @ bank.projection.axes.T
    expected = [np.sort(cdist(p, bank.rows).min(1))[-3:].mean() for p in projected]
    command = ("score", "--format", "csv", *paths)
    through_faiss, through_numpy = (
        [float(line.split(b",")[2]) for line in spawn(*command, prelude=p).stdout.splitlines()[1:]]
        for p in ("", "import sklearn")
    )
    through_torch = [detector.score(path).score for path in paths]
    monkeypatch.setenv("PATCHCORE_RUNTIME", "torch")
    as_on_a_gpu = [result.score for result in Detector(model).score_many(paths)]
    for scores in (through_faiss, through_numpy, through_torch, as_on_a_gpu):
        np.testing.assert_allclose(scores, expected, rtol=1e-3)


def test_a_score_is_the_same_alone_in_a_batch_and_from_any_source(detector, parts, bad):
    paths = sorted(parts.glob("test/*/*.png"))
    results = list(detector.score_many([parts / "test"]))
    assert [result.path for result in results] == list(map(str, paths))
    assert [r.score for r in results] == pytest.approx(
        [detector.score(p).score for p in paths], 1e-5
    )
    assert (
        len({detector.score(source).score for source in (bad, Image.open(bad), pixels_of(bad))})
        == 1
    )


def test_score_many_accepts_one_source(detector, bad):
    """The paths have no separator: iterating over one would score the root directory."""
    Path("images").mkdir()
    for path in ("part.png", "images/part.png"):
        shutil.copy(bad, path)
    expected = [pytest.approx(detector.score(bad).score, rel=1e-5)]
    data = bad.read_bytes()
    for source in ("part.png", "images", Path("part.png"), data, Image.open(bad), pixels_of(bad)):
        assert [result.score for result in detector.score_many(source)] == expected
        inspected = detector.inspect_many(source, lambda inspection: inspection.result.score)
        assert [score for _, score in inspected] == expected


def test_score_many_accepts_array_batches(detector, good, bad):
    paths = [str(good), str(bad)]
    expected = pytest.approx([detector.score(path).score for path in paths], rel=1e-5)
    for batch in (np.stack([*map(pixels_of, paths)]), np.array(paths), np.array([good, bad])):
        assert [result.score for result in detector.score_many(batch)] == expected


@pytest.mark.parametrize(
    ("shape", "result_count"),
    [((128, 128), 1), ((128, 128, 1), 1), ((3, 128, 128), 3), ((500,), 1), ((2, 1, 9, 9, 3), 1)],
)
def test_score_many_gives_one_result_per_image_of_array(detector, shape, result_count):
    assert len(list(detector.score_many(np.zeros(shape, np.uint8)))) == result_count


def test_regions_exist_exactly_for_anomalies_and_agree_with_the_mask(detector, parts):
    for path in parts.glob("test/*/*.png"):
        score = detector.score(path).score
        for factor in (0.9, 0.999, 1.001):
            strict = Detector(detector.model, Config(threshold=score * factor, device="cpu"))
            inspection, result = strict.inspect(path), strict.score(path)
            whole = inspection.map.values(0)
            inspection = replace(
                inspection, map=replace(inspection.map, values=lambda _, w=whole: w)
            )
            assert result.verdict == ("anomaly" if factor < 1 else "ok")
            assert bool(result.regions) == inspection.map.mask().any() == (factor < 1)
            assert [r.box for r in result.regions] == [r.box for r, _ in inspection.map.regions()]
            for y, x in np.argwhere(inspection.map.mask()):
                assert any(holds(region.box, x, y) for region in result.regions)


def test_a_nan_is_never_ok(detector, good):
    bank = replace(detector.model.bank, rows=np.full_like(detector.model.bank.rows, np.nan))
    with pytest.raises(ImageError, match="finite"):
        Detector(replace(detector.model, bank=bank), Config(device="cpu")).score(good)
    with pytest.raises(ImageError, match="NaN"):
        detector.score(np.full((128, 128), np.nan))


def test_heatmaps_have_the_images_size_and_the_models_scale(cli, model, good, bad):
    outputs = {
        k: [r["heatmap"] for r in cli("heatmap", good, bad, "--kind", k).records]
        for k in ("overlay", "mask", "raw")
    }
    assert len({path for paths in outputs.values() for path in paths}) == 6  # Both are 000.png.
    calm, marked = (
        pixels_of(out).astype(int) - pixels_of(p)
        for out, p in zip(outputs["overlay"], (good, bad), strict=True)
    )
    assert np.abs(calm[:-18]).mean() < 1
    assert np.abs(marked[18:-18]).max() > 100
    assert (calm[-4:] != 0).any(axis=2).mean() > 0.9  # The legend.
    truth = pixels_of(bad.parents[2] / "ground_truth/stain/000_mask.png") > 0
    assert not pixels_of(outputs["mask"][0]).any()
    assert pixels_of(outputs["mask"][1])[truth].mean() > 200
    raw = np.load(outputs["raw"][1])
    assert (raw.shape, raw.dtype) == ((128, 128), np.float32)
    assert raw[truth].mean() > 2 * raw[~truth].mean()


def test_explain_names_a_real_training_patch(cli, plain, parts, bad):
    detector = Detector(fit(parts, config=plain))
    source = parts / "train/good/005.png"
    assert cli("score", source, "--explain").records[0]["similar"][0] == str(source)
    (record,) = cli("heatmap", bad, "--explain").records
    nearest, inspection = record["nearest"][0], detector.inspect(bad)
    cell = int(nearest["at"][1] * 24) * 24 + int(nearest["at"][0] * 24)
    patch = inspection.query.patches[inspection.map.values(0).argmax()]
    gap = np.linalg.norm(detector.inspect(nearest["image"]).query.patches[cell] - patch)
    assert gap == pytest.approx(record["regions"][0]["peak"], 1e-2)
    assert Path(record["explanation"]).stat().st_size > 10_000
