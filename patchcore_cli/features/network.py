"""The one definition of the embedder: a timm backbone from uint8 pixels to a grid of patches."""

import logging
import re
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from patchcore_cli.config import Config
from patchcore_cli.errors import PatchcoreError, first_line
from patchcore_cli.features.extractor import PAPER_WIDTH, Architecture
from patchcore_cli.features.framing import Size


class PatchNetwork(nn.Module):
    """(n, H, W, 3) uint8 to (n, H / cell, W / cell, D) float32."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, architecture: Architecture, tile: Size, weights: str | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        self.grid = (tile[1] // architecture.cell, tile[0] // architecture.cell)
        self.backbone = _create(architecture.backbone, architecture.layers, tile, weights)
        self.channels_last = str(getattr(self.backbone, "output_fmt", "")).endswith("NHWC")
        for name in ("mean", "std"):
            self.register_buffer(
                f"pixel_{name}", 255 * torch.tensor(self.backbone.pretrained_cfg[name])
            )
        self.pools = nn.ModuleList(
            _paper_pool(channels)
            if architecture.context == "paper"
            else _Context(architecture.context)
            for channels in architecture.channels
        )
        self.eval().requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        planes = pixels.permute(0, 3, 1, 2).float()  # (n, 3, H, W)
        layers = self.backbone(
            (planes - self.pixel_mean[:, None, None]) / self.pixel_std[:, None, None]
        )
        grids = []
        for layer, pool in zip(layers, self.pools, strict=True):
            grid = layer.permute(0, 3, 1, 2) if self.channels_last else layer  # (n, C, h, w)
            grid = self._to_grid(pool(grid.float()))
            grids.append(F.normalize(grid, dim=1) if self.architecture.normalize else grid)
        return torch.cat(grids, dim=1).permute(0, 2, 3, 1)

    def _to_grid(self, layer: Tensor) -> Tensor:
        factor = layer.shape[2] // self.grid[0]
        if factor > 1:
            layer = F.avg_pool2d(layer, factor)
        if tuple(layer.shape[2:]) != self.grid:
            layer = F.interpolate(layer, self.grid, mode="bilinear")
        return layer

    def weights(self) -> dict[str, np.ndarray]:
        """For bfloat16 the matrices are rounded to it, so that every device has the same ones."""
        is_halved = self.architecture.precision == "bfloat16"
        return {
            name: (tensor.bfloat16().half() if is_halved and tensor.ndim > 1 else tensor).numpy()
            for name, tensor in self.state_dict().items()
        }


class _Context(nn.Module):
    """Mix into each patch a share of the mean of its 3x3 neighbourhood."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, grid: Tensor) -> Tensor:
        if self.share == 0:
            return grid
        mean = F.avg_pool2d(grid, 3, stride=1, padding=1, count_include_pad=False)
        return mean if self.share == 1 else grid + self.share * (mean - grid)


def _paper_pool(channels: int) -> nn.Conv2d:
    """The paper's unfolding and two adaptive poolings are linear, so one grouped convolution."""
    group, rest = divmod(channels, PAPER_WIDTH)
    if rest:
        raise PatchcoreError(
            f"context: paper needs layers of 512n channels, not {channels}; use context: 1"
        )
    pool = nn.Conv2d(channels, PAPER_WIDTH, 3, padding=1, groups=PAPER_WIDTH, bias=False)
    kernel = F.adaptive_avg_pool1d(torch.eye(9 * group), 2).mean(dim=1)
    pool.weight.data[:] = kernel.view(group, 3, 3)
    return pool


def describe(config: Config) -> Architecture:
    """Resolve the config's backbone, layers and context against timm."""
    name = _full_name(config.backbone)
    with torch.device("meta"):  # Shapes only.
        stages = _create(name, None).feature_info.info
    strides = [int(layer["reduction"]) for layer in stages]
    is_vit = len(set(strides)) == 1
    if config.layers:
        layers = [
            _layer_index(layer, [str(i["module"]) for i in stages], name) for layer in config.layers
        ]
    elif is_vit:
        layers = [len(strides) // 4 - 1, len(strides) // 2 - 1, len(strides) * 2 // 3 - 1]
    else:
        layers = [int(np.abs(np.log2(np.array(strides) / stride)).argmin()) for stride in (16, 8)]
    ordered = sorted({layer % len(strides) for layer in layers})
    return Architecture(
        backbone=name,
        layers=tuple(ordered),
        channels=tuple(int(stages[layer]["num_chs"]) for layer in ordered),
        cell=strides[layers[0]],
        step=max(strides[layer] for layer in ordered),
        normalize=config.normalize,
        context=(0.5 if is_vit else 1.0) if config.context == "auto" else config.context,
        precision=config.precision,
    )


def _layer_index(layer: int | str, names: list[str], backbone: str) -> int:
    if layer in names:
        return names.index(str(layer))
    if isinstance(layer, int) and -len(names) <= layer < len(names):
        return layer
    known = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
    raise PatchcoreError(f"{backbone} has no layer {layer}; its layers are {known}")


def _full_name(name: str) -> str:
    """With its weights' tag. No prefix passes, so a model file cannot name a URL or a folder."""
    if not (re.fullmatch(r"[\w.-]+", name) and timm.is_model(name)):
        raise PatchcoreError(f"unknown backbone {name}; give a name from timm.list_models()")
    try:
        source = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise PatchcoreError(f"unknown backbone {name}: {first_line(error)}") from error
    return f"{name.partition('.')[0]}.{source.tag}" if source and source.tag else name


def _create(
    name: str, layers: tuple[int, ...] | None, tile: Size | None = None, weights: str | None = None
) -> Any:
    options: dict[str, Any] = {"features_only": True}
    if layers is not None:
        options["out_indices"] = layers
    if tile and getattr(timm.get_pretrained_cfg(_full_name(name)), "fixed_input_size", False):
        options["img_size"] = (tile[1], tile[0])
    if weights:
        options |= {
            "pretrained": True,
            "pretrained_cfg_overlay": {"file": weights, "custom_load": False},
        }
    logging.getLogger("timm").setLevel(logging.ERROR)
    try:
        return timm.create_model(name, **options)
    except Exception as error:  # Each family of networks fails in its own way.
        given = f" from {weights}" if weights else ""
        raise PatchcoreError(
            f"cannot build {name}{given}: {first_line(error)}; check --backbone and --weights"
        ) from error
