"""Which runtime runs the network."""

from collections.abc import Callable
from typing import Any

import numpy as np

from patchcore_cli.features.extractor import Extractor
from patchcore_cli.hardware import uses_gpu_code
from patchcore_cli.parallel import ThreadBudget


def embedder(
    extractor: Extractor, device: str, threads: ThreadBudget
) -> Callable[[np.ndarray], Any]:
    """From a (H, W, 3) uint8 canvas to (cells, D) float32 on the device, for any thread."""
    if uses_gpu_code(device):
        from patchcore_cli.features.torch_runtime import TorchRuntime

        return TorchRuntime(extractor, device, threads.count).embed
    from patchcore_cli.features.openvino_runtime import OpenVinoRuntime

    return OpenVinoRuntime(extractor, threads).embed
