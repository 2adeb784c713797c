"""The whole detector as one ONNX graph."""

from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image
from torch import Tensor, nn

from patchcore_cli.checks.backend import Backend
from patchcore_cli.checks.check import Query, loaded
from patchcore_cli.checks.maps import enlarging_matrix
from patchcore_cli.checks.planes import padded, pooled
from patchcore_cli.checks.search import Index
from patchcore_cli.checks.torch_backend import TorchBackend
from patchcore_cli.errors import ImageError, PatchcoreError
from patchcore_cli.features.extractor import stretch
from patchcore_cli.features.framing import Framing, Size
from patchcore_cli.features.graph import to_onnx
from patchcore_cli.features.torch_runtime import network_of
from patchcore_cli.files import check_signed, signature, write_signed
from patchcore_cli.images.pixel_range import FULL_SCALE
from patchcore_cli.images.samples import check_size
from patchcore_cli.store.model import Model

BAND = 128  # Lines of the canvas that one product makes.
HALF_WORD = 2**11  # Pillow's weights have 22 bits.


def export_onnx(model: Model, path: Path, size: Size, level: float) -> None:
    check_signed(path, "export")
    extractor, values = model.extractor, model.extractor.pixel_range
    if extractor.background is not None:
        raise PatchcoreError(
            "one graph cannot express --roi auto; fit without it, or use patchcore score"
        )
    try:
        check_size(size[0] * size[1])
        extractor.framing.check_size(size)
    except ImageError as error:
        raise PatchcoreError(f"the shape {error}") from error
    dtype = "uint8" if values.is_plain else values.types[-1]
    example = torch.zeros(1, size[1], size[0], 3, dtype=getattr(torch, dtype))
    detector = _WholeDetector(model, size, FULL_SCALE[dtype], level).eval()
    graph = to_onnx(detector, example, ["score", "anomaly", "map"])
    _prevent_softmax_fusion(graph.graph)
    graph.producer_name = signature("export")
    facts = {
        "model": model.digest,
        "threshold": repr(level),
        "input_layout": "NHWC",
        "input_channels": "RGB",
        "input_size": "{}x{}".format(*size),
        "input_type": dtype,
        "input_black": f"{values.black * FULL_SCALE[dtype]:g}",
        "input_white": f"{values.white * FULL_SCALE[dtype]:g}",
    }
    for key, value in facts.items():
        graph.metadata_props.add(key=key, value=value)
    write_signed(path, graph.SerializeToString(), "export")


def _prevent_softmax_fusion(graph: onnx.GraphProto) -> None:
    """OpenCV mistakes any division by ReduceSum(Exp) for a softmax, and then rejects the graph."""
    exponentials = {node.output[0] for node in graph.node if node.op_type == "Exp"}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "ReduceSum" and node.input[0] in exponentials:
            name = node.output[0]
            node.output[0] = f"{name}_sum"
            graph.node.insert(index + 1, onnx.helper.make_node("Identity", node.output, [name]))


class _TracedBackend(TorchBackend):
    """With no scratch memory, and no choice that depends on the data."""

    def __init__(self) -> None:
        super().__init__("cpu")
        self.prunes = False

    nearest, _partial_squares = Backend.nearest, Backend._partial_squares


class _WholeDetector(nn.Module):
    """`Extractor.prepare` and `PatchMap.heatmap` in torch, around the network and the checks."""

    def __init__(self, model: Model, size: Size, full_scale: int, threshold: float) -> None:
        super().__init__()
        self.extractor = extractor = model.extractor
        self.network = network_of(extractor)
        self.index = Index(model.bank, extractor, _TracedBackend())
        self.run_checks, self.judge = loaded(model.checks, self.index), model.calibration.judge
        self.threshold = threshold
        self.black, self.gain = extractor.pixel_range.black_and_gain(full_scale)
        self.roi = None if extractor.roi is None else torch.tensor(stretch(extractor.roi, size))
        self.halvings = extractor.framing.resizing(size)[0]
        self.bands = [_resizing_bands(extractor.framing, size, axis) for axis in (0, 1)]
        self.enlarge = [torch.tensor(enlarging_matrix(extractor.framing, size, a)) for a in (0, 1)]

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        extractor, planes = self.extractor, pixels.float()[0].permute(2, 0, 1)  # (3, H, W)
        if self.roi is not None:
            planes = planes * self.roi
        if (self.black, self.gain) != (0, 1):
            planes = ((planes - self.black) * self.gain).round().clamp(0, 255)
        for _ in range(self.halvings):
            rows, columns = planes.shape[1:]
            even = padded(planes, 1, torch)[
                :, 1 : 1 + rows + rows % 2, 1 : 1 + columns + columns % 2
            ]
            planes = (pooled(even, 2, torch.add) / 4 + 0.5).floor()
        for bands in self.bands:
            planes = torch.cat([_resized(planes, *band) for band in bands], 2).transpose(1, 2)
        embedding = extractor.embedding(planes.permute(1, 2, 0), self._embed)
        query = Query(self.index, embedding)
        judged = self.judge(query, self.run_checks(query), self.threshold)
        grid = extractor.on_grid(judged.map(0), torch)
        heatmap = (self.enlarge[1] @ grid @ self.enlarge[0].T)[None]
        score = judged.score[None]
        return (
            score,
            ~(score <= self.threshold),
            heatmap if self.roi is None else heatmap * self.roi,
        )

    def _embed(self, canvas: Tensor) -> Tensor:
        tiles = torch.stack(self.extractor.framing.cut(canvas))
        return self.extractor.patches_of(self.network(tiles).unbind(), torch)


def _resized(planes: Tensor, start: int, high: Tensor, low: Tensor) -> Tensor:
    """Pillow's sums in whole numbers. Half of each weight at a time, float32 holds them exactly.

    One pixel that was rounded the other way can move a fully whitened score by 1%.
    """
    part = planes[..., start : start + len(high)]
    total = part @ high + (part @ low / HALF_WORD).floor()
    return (total / HALF_WORD + 0.5).floor().clamp(0, 255)


def _resizing_bands(framing: Framing, size: Size, axis: int) -> list[tuple[int, Tensor, Tensor]]:
    """Pillow's weights along x or y, read off by resizing single lit pixels."""
    _, halved, view, method = framing.resizing(size)
    (start, end), side, lines = view[axis::2], halved[axis], []
    for first in range(0, side, BAND):
        lit = Image.fromarray(np.eye(min(BAND, side - first), side, first, np.int32) * HALF_WORD**2)
        box = (start, 0, end, lit.height)
        lines.append(np.asarray(lit.resize((framing.canvas[axis], lit.height), method, box)))
    bands = []
    for weights in torch.tensor(np.vstack(lines)).split(BAND, dim=1):
        used = weights.any(1).nonzero()[:, 0].tolist()
        band = weights[used[0] : used[-1] + 1]
        bands.append((used[0], (band // HALF_WORD).float(), (band % HALF_WORD).float()))
    return bands
