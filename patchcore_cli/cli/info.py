"""`patchcore info`."""

from pathlib import Path
from typing import Annotated

import typer

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o


@o.sets()
def info(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(help="A model, a bank or a features folder.")
    ] = None,
    style: o.FactsFormat = "table",
) -> None:
    """Say what a file holds and what went into it.

    Example: patchcore info model.patchcore
    """
    from patchcore_cli.analysis.facts import facts_of

    facts = facts_of(file or inputs.model_path(inputs.settings(context)))
    if style == "table":
        del facts["config"]
        facts |= {key: "{}x{}".format(*facts[key]) for key in ("canvas", "tile") if key in facts}
    terminal.show_facts(facts, style == "json")
