"""Pretrained weights. Their download is the only connection that patchcore ever opens."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import huggingface_hub
import timm
import torch
from huggingface_hub import constants as hub_constants

from patchcore_cli.errors import PatchcoreError, first_line
from patchcore_cli.features.extractor import Architecture
from patchcore_cli.features.framing import Size
from patchcore_cli.features.network import PatchNetwork

log = logging.getLogger(__name__)

# The presets' weights by commit, so that a new upload cannot change what a preset means.
REVISIONS = {
    "vit_small_patch14_reg4_dinov2.lvd142m": "c04b5193082a8d5b0c4856c7937384a48136c5de",
    "vit_base_patch14_reg4_dinov2.lvd142m": "3b06466a5548c52b8b98822e1390987695fcbf82",
    "resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "wide_resnet50_2.tv_in1k": "343c5fa59ca8a131e0cdf42144a641b36a0387c2",
}
# huggingface_hub reads its environment variables into these constants when it is imported.
HUB_SETTINGS = {
    "HF_HUB_DISABLE_TELEMETRY": True,
    "HF_HUB_USER_AGENT_ORIGIN": None,
    # The Xet client reports transfers itself, from a session that the host program may have made.
    "HF_HUB_DISABLE_XET": True,
}

_hub_settings_lock = threading.Lock()


def pretrained_network(architecture: Architecture, tile: Size, weights: str | None) -> PatchNetwork:
    if weights is None:
        return PatchNetwork(architecture, tile, _download(architecture.backbone))
    if not Path(weights).is_file():
        raise PatchcoreError(f"no weights file at {weights}; check --weights")
    network = PatchNetwork(architecture, tile, weights)
    # For some families timm loads loosely, and would leave the network random without a word.
    given = {
        t.flatten()[0].item() for t in timm.models.load_state_dict(weights).values() if t.ndim > 1
    }
    loaded = [t.flatten()[0].item() in given for t in network.backbone.parameters() if t.ndim > 1]
    if sum(loaded) < len(loaded) / 2:
        raise PatchcoreError(
            f"{weights} holds no weights of {architecture.backbone}; check --backbone"
        )
    # Checked here, because OpenVINO's activations can turn NaN into 0.
    if not network(torch.zeros(1, tile[1], tile[0], 3, dtype=torch.uint8)).isfinite().all():
        raise PatchcoreError(f"the network gives NaN with {weights}; check --weights")
    return network


def _download(backbone: str) -> str:
    source = timm.get_pretrained_cfg(backbone)
    if source is None or not source.hf_hub_id:
        raise PatchcoreError(f"timm has no pretrained weights for {backbone}; give --weights FILE")
    name = source.hf_hub_filename or "model.safetensors"
    revision = REVISIONS.get(backbone)
    cached = huggingface_hub.try_to_load_from_cache(source.hf_hub_id, name, revision=revision)
    if isinstance(cached, str):
        return cached
    log.info("downloading the weights of %s", backbone)
    try:
        with _disable_hub_telemetry():
            return str(huggingface_hub.hf_hub_download(source.hf_hub_id, name, revision=revision))
    except Exception as error:  # The hub and its HTTP client have dozens of their own.
        raise PatchcoreError(
            f"cannot download {backbone} ({first_line(error)[:80]}); go online, or copy "
            f"{name} from huggingface.co/{source.hf_hub_id} and give it as --weights"
        ) from error


@contextmanager
def _disable_hub_telemetry() -> Iterator[None]:
    """Apply `HUB_SETTINGS` and silence the hub's warnings, then restore the host's settings."""
    hub_logger = logging.getLogger("huggingface_hub")
    with _hub_settings_lock, ExitStack() as restoration:
        restoration.callback(hub_logger.setLevel, hub_logger.level)
        hub_logger.setLevel(logging.ERROR)
        for name, value in HUB_SETTINGS.items():
            restoration.callback(setattr, hub_constants, name, getattr(hub_constants, name, None))
            setattr(hub_constants, name, value)
        yield
