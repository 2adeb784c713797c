"""`patchcore extract`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o
from patchcore_cli.text import counted


@o.sets(*o.FEATURES, "seed", "every", *o.HARDWARE)
def extract(
    context: typer.Context,
    data: o.Data = None,
    output: Annotated[Path, Option("--output", "-o", help="The features folder.")] = Path(
        "features"
    ),
) -> None:
    """Write the patch features of good images to a folder.

    Example: patchcore extract --data mvtec/bottle -o features
    """
    settings = inputs.settings(context)
    with terminal.reporting() as progress:
        from patchcore_cli.training.extract import extract

        features = extract(data or settings.data or (), output, settings, progress)
    count = len(features.manifest.images)
    terminal.say(f"wrote {output}: {counted(count, 'image')}, {features.patches.sum():,} patches")
