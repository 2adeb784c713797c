"""Running an extractor through torch, on a GPU."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from patchcore_cli.cuda_graphs import Replayed
from patchcore_cli.features.extractor import Extractor
from patchcore_cli.features.network import PatchNetwork
from patchcore_cli.forking import openmp_owner
from patchcore_cli.torch_precision import enforce_float32

BATCH = 16  # Tiles of one image. Images share no batch, so none can move another's rounding.
# Of a patch's distance from the mean patch. bfloat16 itself moves it by more.
HALF_TOLERANCE = 0.02


def network_of(extractor: Extractor) -> PatchNetwork:
    network = PatchNetwork(extractor.architecture, extractor.framing.tile)
    network.load_state_dict({name: torch.tensor(w) for name, w in extractor.weights.items()})
    return network


class TorchRuntime:
    def __init__(self, extractor: Extractor, device: str, threads: int = 1) -> None:
        openmp_owner.claim()  # The network runs with torch's own thread count.
        self._network, self._device = network_of(extractor).to(device), device
        self._patches = partial(_patches, self._network, extractor)
        allows_half = extractor.architecture.precision != "float32" and device.startswith("cuda")
        self.half = allows_half and self._half_holds(extractor)
        work = partial(self._patches, half=self.half)
        self._replayed = Replayed(work, device, len(extractor.cells), threads)

    def embed(self, canvas: np.ndarray) -> Tensor:
        """(H, W, 3) uint8 to (cells, D) float32. An image that overflows gets full precision."""
        patches, is_finite = self._replayed(canvas)
        if self.half and not is_finite:
            return self._patches(torch.tensor(canvas).to(self._device), half=False)[0]
        return patches

    def _half_holds(self, extractor: Extractor) -> bool:
        """Try a fixed picture, so that the choice never depends on what is being scored."""
        width, height = extractor.framing.tile
        blocks = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        probe = torch.from_numpy(blocks.repeat(8, 0).repeat(8, 1)[None, :height, :width])
        full, half = (
            _grids(self._network, probe.to(self._device), half).flatten(0, 2)
            for half in (False, True)
        )
        return bool((full - half).norm() < HALF_TOLERANCE * (full - full.mean(0)).norm())


def _patches(
    network: PatchNetwork, extractor: Extractor, canvas: Tensor, half: bool
) -> tuple[Tensor, Tensor]:
    """And whether all are finite."""
    batches = torch.stack(extractor.framing.cut(canvas)).split(BATCH)
    grids = [grid for tiles in batches for grid in _grids(network, tiles, half)]
    patches = extractor.patches_of(grids, torch)
    return patches, patches.sum().isfinite()


def _grids(network: PatchNetwork, tiles: Tensor, half: bool) -> Tensor:
    with enforce_float32(), torch.autocast("cuda", torch.float16, enabled=half):
        return network(tiles).float()
