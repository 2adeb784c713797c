"""`patchcore score`."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o

if TYPE_CHECKING:
    from patchcore_cli.detector import Inspection


@o.sets(*o.JUDGING, "every", *o.HARDWARE)
def score(
    context: typer.Context,
    paths: o.Images,
    style: Annotated[
        Literal["table", "jsonl", "csv", "junit"] | None,
        Option("--format", help="By default a table on a terminal, and otherwise jsonl."),
    ] = None,
    exit_zero: Annotated[
        bool, Option("--exit-zero", help="Exit 0 on an anomaly; an error is still 2.")
    ] = False,
    explain: o.Explain = False,
    null: o.Null = False,
) -> None:
    """Give a verdict on each image. Exits 1 if any is an anomaly, and 2 on an error.

    Example: patchcore score new.png
    """
    from patchcore_cli.analysis import explain as explaining
    from patchcore_cli.cli.listing import EXPLAINED, print_inspections

    images, count = inputs.image_paths(paths, null, answering=True)
    detector = inputs.open_detector(context, count)

    def reasons(inspection: "Inspection") -> dict[str, object]:
        if not explain:
            return {}
        return explaining.as_record(explaining.explain(inspection, detector.model), detector.model)

    flagged = print_inspections(detector, images, count, reasons, EXPLAINED * explain, style)
    if flagged and not exit_zero:
        raise terminal.Flagged
