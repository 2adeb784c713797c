import re

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import write_random_weights

from patchcore_cli import Config, PatchcoreError, load_config
from patchcore_cli.config_file import PRESETS
from patchcore_cli.features.extractor import Extractor
from patchcore_cli.features.framing import Framing
from patchcore_cli.features.graph import graph_of
from patchcore_cli.features.network import PatchNetwork, describe
from patchcore_cli.features.openvino_runtime import OpenVinoRuntime
from patchcore_cli.features.torch_runtime import TorchRuntime
from patchcore_cli.features.weights import pretrained_network
from patchcore_cli.images.pixel_range import PixelRange
from patchcore_cli.parallel import ThreadBudget


@pytest.mark.parametrize("backbone", ["test_vit", "test_efficientnet", "test_convnext"])
def test_openvino_and_torch_give_the_same_patches_when_tiled(backbone):
    config = Config(backbone=backbone, image_size=64, precision="float32")
    architecture = describe(config)
    framing = Framing.plan([(1400, 300)], config, architecture.cell, architecture.step)
    network = PatchNetwork(architecture, framing.tile)
    extractor = Extractor(
        architecture, framing, PixelRange(), network.weights(), graph_of(network, framing.tile)
    )
    canvas = np.random.default_rng(0).integers(0, 256, (*framing.canvas[::-1], 3), np.uint8)
    assert len(framing.cut(canvas)) > 1
    expected = TorchRuntime(extractor, "cpu").embed(canvas)
    found = OpenVinoRuntime(extractor, ThreadBudget(1)).embed(canvas)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_cached_graph_holds_nothing_of_the_weights_it_was_made_with():
    config = Config(backbone="test_resnet", image_size=64, precision="float32")
    architecture = describe(config)
    framing = Framing.plan([(64, 64)], config, architecture.cell, architecture.step)
    graph, other = graph_of(PatchNetwork(architecture, (64, 64)), (64, 64)), {}
    random = np.random.default_rng(0)
    for name, weight in PatchNetwork(architecture, (64, 64)).weights().items():
        other[name] = np.asarray(weight + random.uniform(0, 0.2, weight.shape), weight.dtype)
    extractor = Extractor(architecture, framing, PixelRange(), other, graph)
    canvas = random.integers(0, 256, (64, 64, 3), np.uint8)
    expected = TorchRuntime(extractor, "cpu").embed(canvas)
    np.testing.assert_allclose(
        OpenVinoRuntime(extractor, ThreadBudget(1)).embed(canvas), expected, atol=1e-5
    )


def test_the_paper_preset_pools_as_the_papers_code_does():
    network = PatchNetwork(describe(load_config("paper")), (64, 64))
    pixels = torch.randint(0, 256, (1, 64, 64, 3), dtype=torch.uint8)
    pooled = []
    for layer in network.backbone(
        ((pixels - network.pixel_mean) / network.pixel_std).permute(0, 3, 1, 2)
    ):
        windows = F.unfold(layer, 3, padding=1).view(1, -1, *layer.shape[2:])
        windows = F.interpolate(windows, (8, 8), mode="bilinear")
        pooled.append(F.adaptive_avg_pool1d(windows[0].flatten(1).T, 1024))
    expected = F.adaptive_avg_pool1d(torch.cat(pooled, dim=1), 1024)
    torch.testing.assert_close(network(pixels).flatten(0, 2), expected, atol=1e-4, rtol=1e-4)


def test_a_channels_last_backbone():
    architecture = describe(Config(backbone="swin_tiny_patch4_window7_224", layers=(1, 0)))
    patches = PatchNetwork(architecture, (112, 56))(torch.zeros(1, 56, 112, 3, dtype=torch.uint8))
    assert patches.shape == (1, 7, 14, 96 + 192)


def test_the_default_is_blocks_two_five_and_seven():
    assert describe(Config()).layers == (2, 5, 7)


@given(
    st.integers(20, 6000),
    st.integers(20, 4500),
    st.sampled_from([None, 12]),
    st.sampled_from([(14, 14), (8, 16)]),
)
def test_tiles_put_every_cell_back_in_its_place(width, height, min_defect, strides):
    framing = Framing.plan([(width, height)], Config(min_defect=min_defect), *strides)
    cell, numbers = framing.cell, np.arange(np.prod(framing.grid)).reshape(framing.grid)
    tiles = framing.cut(numbers.astype(np.int32).repeat(cell, 0).repeat(cell, 1))
    assert {tile.shape[::-1] for tile in tiles} == {framing.tile}
    grid = framing.join([tile[::cell, ::cell] for tile in tiles], np)
    np.testing.assert_array_equal(grid, numbers)
    assert np.sqrt(width * height / np.prod(framing.canvas)) < 4.5


@given(st.integers(40, 900), st.integers(40, 900), st.sampled_from([None, 0.8]))
def test_halving_gives_nearly_the_picture_of_the_wide_filter(width, height, crop):
    ramps = np.indices((height, width)).transpose(1, 2, 0) * 255.0 / (height, width)
    pixels = ramps[..., [0, 1, 0]].astype(np.uint8)
    config = Config(image_size=48, max_shrink=None, crop=crop)
    halved, plain = (
        Framing.plan([(width, height)], config.replace(resample=name), 4, 4).to_canvas(pixels)
        for name in ("halving", "bicubic")
    )
    np.testing.assert_allclose(halved, plain, atol=3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--backbone", "resnet19"], ["unknown backbone", "timm"]),
        (["--backbone", "resnet18.nonesuch"], ["unknown backbone"]),
        (["--backbone", "local-dir:/tmp"], ["unknown backbone"]),
        (["--layers", "layer9"], ["no layer layer9", "layer4"]),
        (["--weights", "nowhere.pth"], ["no weights file"]),
        (
            ["--backbone", "test_efficientnet", "--weights", "other.safetensors"],
            ["other.safetensors"],
        ),
    ],
)
def test_a_wrong_network_gets_one_line(cli, parts, tiny_yaml, options, words):
    write_random_weights("test_vit", "other.safetensors")
    assert cli("fit", "--data", parts, "-c", tiny_yaml, *options).refused(*words)


def test_weights_that_give_nan_stop_the_fit(cli, parts, tiny_yaml):
    weights = timm.create_model("test_resnet").state_dict()
    weights["bn1.running_var"][:] = -1
    weights["layer2.0.bn2.bias"][:] = torch.inf
    save_file(weights, "nan.safetensors")
    assert cli("fit", "--data", parts, "-c", tiny_yaml, "--weights", "nan.safetensors").refused(
        "NaN"
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_a_presets_weights_are_fetched_by_commit(preset, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, revision: asked.append(revision)
    )
    with pytest.raises(PatchcoreError):
        pretrained_network(describe(load_config(preset)), (224, 224), None)
    assert re.fullmatch("[0-9a-f]{40}", asked[0])
