"""The network's ONNX form, exported once and cached. It holds no weights, only their names."""

import logging
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import timm
import torch

from patchcore_cli.cache import cached
from patchcore_cli.errors import PatchcoreError, first_line
from patchcore_cli.features import network as network_module
from patchcore_cli.features.framing import Size
from patchcore_cli.features.network import PatchNetwork

if TYPE_CHECKING:
    import onnx

OPSET = 20


def graph_of(network: PatchNetwork, tile: Size) -> np.ndarray:
    source = b"".join(Path(file).read_bytes() for file in (network_module.__file__, __file__))
    facts = repr([network.architecture, tile, torch.__version__, timm.__version__])
    return cached("graphs", source + facts.encode(), lambda: _without_weights(network, tile))


def to_onnx(module: torch.nn.Module, pixels: torch.Tensor, outputs: list[str]) -> "onnx.ModelProto":
    """Export a module that takes an image like `pixels`, with its weights."""
    return _finish(_trace(module, pixels, outputs))


def _without_weights(network: PatchNetwork, tile: Size) -> bytes:
    program = _trace(network, torch.zeros(1, tile[1], tile[0], 3, dtype=torch.uint8), ["patches"])
    graph = program.model.graph
    # As inputs with no values, the weights cannot be folded into constants under other names.
    for name in sorted(set(network.state_dict()) & set(graph.initializers)):
        weight = graph.initializers.pop(name)
        weight.const_value = None
        graph.inputs.append(weight)
    model = _finish(program)
    used = {name for node in model.graph.node for name in node.input}
    for weight in [weight for weight in model.graph.input[1:] if weight.name not in used]:
        model.graph.input.remove(weight)
    return model.SerializeToString(deterministic=True)


def _trace(
    module: torch.nn.Module, pixels: torch.Tensor, outputs: list[str]
) -> "torch.onnx.ONNXProgram":
    for talkative in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(talkative).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (pixels,),
                input_names=["pixels"],
                output_names=outputs,
                opset_version=OPSET,
                dynamo=True,
                custom_translation_table={torch.ops.aten.linear.default: _linear},
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise PatchcoreError(f"this backbone has no ONNX form ({cause}); choose another") from error
    assert program is not None
    return program


def _finish(program: "torch.onnx.ONNXProgram") -> "onnx.ModelProto":
    program.optimize()
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]  # Stack traces, with this machine's paths.
    return model


def _linear(rows: Any, weight: Any, bias: Any = None) -> Any:
    """Gemm reads the weight as torch stores it. torch's own form transposes it on every load."""
    from onnxscript import opset20 as op

    outputs, inputs = weight.shape
    product = op.Gemm(
        op.Reshape(rows, op.Constant(value_ints=[-1, inputs])), weight, bias, transB=1
    )
    return op.Reshape(product, op.Constant(value_ints=[*rows.shape[:-1], outputs]))
