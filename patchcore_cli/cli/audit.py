"""`patchcore audit`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o
from patchcore_cli.text import counted, near


@o.sets(*o.FEATURES, "seed", "every", *o.HARDWARE)
def audit(
    context: typer.Context,
    data: o.Data = None,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the pictures.")] = Path(
        "audit"
    ),
    top: Annotated[
        int, Option(min=0, help="How many of the oddest to show, if there are fewer suspects.")
    ] = 10,
    style: o.ListFormat = None,
) -> None:
    """Rank the training images that look defective, and name the duplicates.

    Example: patchcore audit --data mvtec/bottle
    """
    from patchcore_cli.cli import listing

    settings = inputs.settings(context)
    with terminal.reporting() as progress:
        from patchcore_cli.analysis.audit import audit
        from patchcore_cli.render.sheets import draw_audit

        found = audit(data or settings.data or (), settings, top, progress)
    pictures = draw_audit(found, output)
    columns = ("path", "score", "suspect", "duplicate_of")
    rows = [
        {key: getattr(f, key) for key in columns} | {"picture": pictures.get(f.path)}
        for f in found.entries
    ]
    suspects, copies = (sum(bool(row[key]) for row in rows) for key in ("suspect", "duplicate_of"))
    if listing.resolve(style) == "table":
        rows = [
            row | {key: near(str(row[key])) for key in ("path", "duplicate_of") if row[key]}
            for row in rows
            if row["picture"] or row["duplicate_of"]
        ]
    listing.print_records(rows, (*columns, "picture"), style)
    terminal.say(
        f"{counted(len(found.entries), 'image')}: "
        f"{counted(suspects, 'suspect')}, {counted(copies, 'duplicate')}"
    )
