"""`patchcore export`."""

import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o
from patchcore_cli.errors import PatchcoreError


@o.sets(*o.JUDGING)
def export(
    context: typer.Context,
    output: Annotated[Path, Option("--output", "-o", help="The ONNX file.")] = Path("model.onnx"),
    shape: Annotated[
        str | None, Option(metavar="WxH", help="The images' size; by default the training images'.")
    ] = None,
) -> None:
    """Write the whole detector as one ONNX graph.

    Example: patchcore export -o model.onnx
    """
    sides = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", shape or "")
    if shape and not sides:
        raise PatchcoreError(f"--shape {shape}: give the width and height, such as 900x600")
    loaded, settings = inputs.open_model(context)
    from patchcore_cli.export import export_onnx

    width, height = (int(sides[1]), int(sides[2])) if sides else loaded.extractor.framing.usual
    export_onnx(loaded, output, (width, height), loaded.calibration.threshold_for(settings).value)
    terminal.say(f"wrote {output}, for RGB images of {width}x{height}")
