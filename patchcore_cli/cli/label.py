"""`patchcore label`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o
from patchcore_cli.cli.fit import summarise
from patchcore_cli.cli.update import check_none_skipped


@o.sets(*o.JUDGING, "every", *o.HARDWARE)
def label(
    context: typer.Context,
    paths: o.Images,
    answers: Annotated[
        Path | None,
        Option(
            metavar="CSV|DIR", help="Store these names: path and label columns, or named folders."
        ),
    ] = None,
    count: Annotated[int, Option(min=1, help="How many images to propose.")] = 12,
    everything: o.Everything = False,
    force: Annotated[
        bool, Option("--force", help="Learn an image named good even if it looks defective.")
    ] = False,
    null: o.Null = False,
) -> None:
    """Print a CSV of the defects worth naming; with --answers, learn them and their names.

    Example: patchcore label rejects/ > names.csv
    """
    from patchcore_cli.analysis import labels
    from patchcore_cli.analysis.flagged import describe_images
    from patchcore_cli.cli import listing
    from patchcore_cli.detector import Detector

    loaded, settings = inputs.open_model(context)
    images = list(map(str, inputs.discover_image_paths(paths, null)))
    if answers:
        from patchcore_cli.analysis.review import apply_labels
        from patchcore_cli.data.label_sources import read_labels

        path = inputs.model_path(settings)
        samples = read_labels(answers)
        with terminal.reporting() as progress:
            outcome = apply_labels(path, samples, images, settings, progress, everything, force)
        summarise(outcome.model, path)
        check_none_skipped(outcome.skipped, path)
        listing.check_none_failed(outcome.results)
        return
    with terminal.reporting() as progress:
        detector = Detector(loaded, settings, len(images))
        defects, results = describe_images(detector, dict.fromkeys(images), progress, everything)
    if defects:
        proposed = labels.propose(defects, loaded, count, settings)
        listing.print_records(
            [{"path": os.path.abspath(d.path)} for d in proposed], ("path", "label"), "csv"
        )
        terminal.say("fill in the label column, then run this again with --answers FILE")
    else:
        terminal.say("no image was flagged; --all takes every image")
    listing.check_none_failed(results)
