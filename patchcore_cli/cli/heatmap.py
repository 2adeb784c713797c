"""`patchcore heatmap`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from patchcore_cli.cli import inputs
from patchcore_cli.cli import options as o

if TYPE_CHECKING:
    from patchcore_cli.detector import Inspection


@o.sets(*o.JUDGING, "every", *o.HARDWARE)
def heatmap(
    context: typer.Context,
    paths: o.Images,
    kind: Annotated[
        Literal["overlay", "mask", "raw"],
        Option(help="The photo in colour, the regions, or floats in .npy."),
    ] = "overlay",
    output: Annotated[Path, Option("--output", "-o", help="The folder to write to.")] = Path(
        "heatmaps"
    ),
    style: o.ListFormat = None,
    explain: o.Explain = False,
    null: o.Null = False,
) -> None:
    """Draw where each image is odd, at its own size.

    Example: patchcore heatmap new.png -o heatmaps
    """
    from patchcore_cli.analysis import explain as explaining
    from patchcore_cli.cli.listing import EXPLAINED, print_inspections
    from patchcore_cli.render import heatmaps, panels, pictures

    images, count = inputs.image_paths(paths, null, answering=True)
    detector = inputs.open_detector(context, count)
    loaded = detector.model

    def draw(inspection: "Inspection") -> dict[str, object]:
        drawn = str(heatmaps.write_heatmap(inspection, loaded, kind, output))
        if not explain:
            return {"heatmap": drawn}
        reasons = explaining.explain(inspection, loaded)
        sheet = pictures.signed_png(panels.explanation_sheet(inspection, reasons, loaded))
        result = inspection.result
        path = pictures.write_for(str(result.path), output, "explain.png", sheet, result.frame)
        return {"heatmap": drawn, "explanation": str(path), **explaining.as_record(reasons, loaded)}

    columns = ("heatmap", *("explanation", *EXPLAINED) * explain)
    print_inspections(detector, images, count, draw, columns, style)
