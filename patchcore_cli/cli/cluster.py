"""`patchcore cluster`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o
from patchcore_cli.config import ClusterMethod
from patchcore_cli.text import counted

if TYPE_CHECKING:
    from patchcore_cli.analysis.cluster import Grouping
    from patchcore_cli.analysis.flagged import Defect


@o.sets(*o.JUDGING, "seed", "every", *o.HARDWARE)
def cluster(
    context: typer.Context,
    paths: o.Images,
    cluster_method: Annotated[
        ClusterMethod | None,
        Option(
            "--method",
            metavar="METHOD",
            help="agglomerative (the default), kmeans, minibatch, dbscan, birch, "
            "meanshift, affinity or spectral.",
        ),
    ] = None,
    clusters: Annotated[
        int | None, Option(metavar="K", help="By default the K with the best silhouette.")
    ] = None,
    everything: o.Everything = False,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the pictures.")] = Path(
        "clusters"
    ),
    style: o.ListFormat = None,
    null: o.Null = False,
) -> None:
    """Group the flagged images by their kind of defect.

    Example: patchcore cluster rejects/ --clusters 4
    """
    from patchcore_cli.analysis.cluster import check_settings, group
    from patchcore_cli.analysis.flagged import describe_images, descriptors
    from patchcore_cli.cli import listing
    from patchcore_cli.defects import contrasted
    from patchcore_cli.detector import Detector
    from patchcore_cli.render import plots, sheets

    loaded, settings = inputs.open_model(context)
    check_settings(settings)
    images = inputs.discover_image_paths(paths, null)
    with terminal.reporting() as progress:
        detector = Detector(loaded, settings, len(images))
        defects, results = describe_images(
            detector, images, progress, everything, draw=sheets.defect_crop
        )
    if defects:
        points = contrasted(descriptors(defects))
        grouping = group(points, settings, sweep=True)
        sheets.draw_clusters(defects, grouping, output)
        plots.plot_grouping(points, grouping, settings.cluster_method == "agglomerative", output)
        _print_clusters(defects, grouping, style)
        kinds = counted(len(grouping.representatives), "cluster")
        terminal.say(f"{counted(len(defects), 'image')} in {kinds}; pictures in {output}")
    else:
        terminal.say("no image was flagged; --all groups every image")
    listing.check_none_failed(results)


def _print_clusters(defects: "Sequence[Defect]", grouping: "Grouping", style: str | None) -> None:
    """A table goes cluster by cluster, and has room for only the highest affinity."""
    from patchcore_cli.cli import listing

    representatives = grouping.representatives
    rows: list[dict[str, Any]] = [
        {
            "path": defect.path,
            "cluster": int(grouping.labels[i]),
            "affinity": grouping.affinities[i].round(4).tolist(),
            "representative": i in representatives,
            "fits_no_group": bool(grouping.misfits[i]),
        }
        for i, defect in enumerate(defects)
    ]
    if listing.resolve(style) == "table":
        rows.sort(key=lambda row: (row["cluster"], not row["representative"]))
        for row in rows:
            row["affinity"] = terminal.percent(max(row["affinity"], default=None))
    listing.print_records(rows, list(rows[0]), style)
