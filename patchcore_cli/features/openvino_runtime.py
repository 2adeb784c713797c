"""Running an extractor on a CPU, with no torch."""

import io
from typing import Any

import numpy as np
import xxhash

from patchcore_cli.errors import PatchcoreError, first_line
from patchcore_cli.features.extractor import Extractor
from patchcore_cli.inference import Graph, has_bfloat16, ops, ov
from patchcore_cli.parallel import ThreadBudget


class OpenVinoRuntime:
    def __init__(self, extractor: Extractor, threads: ThreadBudget) -> None:
        self._extractor, self._threads = extractor, threads
        is_halved = extractor.architecture.precision == "bfloat16"
        key = xxhash.xxh3_128(extractor.graph.data)
        for name, weight in sorted(extractor.weights.items()):
            key.update(repr([name, weight.dtype, weight.shape]).encode())
            key.update(weight.ravel().data)
        self._graph = Graph(self._network, key.hexdigest(), is_halved)

    def embed(self, canvas: np.ndarray) -> np.ndarray:
        """(H, W, 3) uint8 to (cells, D) float32."""
        tiles = (np.array(tile[None]) for tile in self._extractor.framing.cut(canvas))
        grids = [self._graph.run(self._threads.each, tile)[0] for tile in tiles]
        return self._extractor.patches_of(grids, np)

    def _network(self) -> Any:
        """The stored graph, with a constant in place of each input that is a weight."""
        graph = self._extractor.graph.tobytes()
        try:
            if b"location" in graph:  # The key under which ONNX names another file to read.
                raise ValueError("it names another file")
            reader = ov.frontend.FrontEndManager().load_by_framework("onnx")
            network = reader.convert(reader.load(io.BytesIO(graph)))
            pixels, *holes = network.get_parameters()
            for hole in holes:
                weight = self._extractor.weights[hole.friendly_name]
                ov.utils.replace_node(hole, _constant(weight, hole.get_element_type()))
            return ov.Model(network.get_results(), [pixels])
        except Exception as error:  # Its errors share no other base.
            raise PatchcoreError(
                f"the model's network is refused ({first_line(error)}); fit the model again"
            ) from error


def _constant(weight: np.ndarray, kind: Any) -> Any:
    """A matrix of bfloat16 values stays in that form, which halves what a new process loads."""
    if weight.dtype != np.float16 or not has_bfloat16():
        return ops.convert(ops.constant(weight), kind)
    widened = ops.convert(ops.constant(weight.astype(np.float32), ov.Type.bf16), kind)
    widened.get_rt_info()["decompression_0"] = ""  # Keeps OpenVINO from widening it beforehand.
    return widened
