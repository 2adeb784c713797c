"""`patchcore demo`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o


@o.sets("seed")
def demo(
    context: typer.Context,
    output: Annotated[Path, Option("--output", "-o", help="The folder to fill.")] = Path("demo"),
    part: Annotated[
        Literal["flange", "tray", "board"],
        Option(help="A steel flange, a tray of loose pieces, or a circuit board."),
    ] = "flange",
    train: Annotated[int, Option(min=1, help="Good images to learn from.")] = 40,
    test: Annotated[int, Option(min=1, help="Test images of each kind.")] = 4,
    pixels: Annotated[int, Option(min=64, max=4096, help="The side of an image.")] = 448,
) -> None:
    """Draw sample parts: good ones, and defective ones with masks.

    Example: patchcore demo -o parts
    """
    from patchcore_cli.demo import write_demo

    count = write_demo(output, train, test, pixels, inputs.settings(context).seed, part=part)
    terminal.say(f"wrote {count} images to {output}; next: patchcore fit --data {output}")
