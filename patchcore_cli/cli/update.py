"""`patchcore update`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o
from patchcore_cli.cli.fit import summarise
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.text import counted


@o.sets("model", "skip_bad", "every", *o.HARDWARE)
def update(
    context: typer.Context,
    paths: Annotated[
        list[str] | None, typer.Argument(metavar="PATH...", help="Good images, folders, or -.")
    ] = None,
    bad: o.Bad = None,
    labels: Annotated[
        Path | None,
        Option(
            metavar="CSV|DIR",
            help="Reviewed images: a CSV file, or one subdirectory for each label.",
        ),
    ] = None,
    force: Annotated[
        bool,
        Option("--force", help="Add good images that look defective, or hide a known defect."),
    ] = False,
    undo: Annotated[bool, Option("--undo", help="Revert the last change to the model.")] = False,
    null: o.Null = False,
) -> None:
    """Teach a model good parts that it flagged, and defects that it missed.

    Example: patchcore update false_alarms/ --bad missed/
    """
    if undo + bool(paths or bad) + bool(labels) != 1:
        raise PatchcoreError(
            "give images to add (good ones, --bad or both), or --labels, or --undo"
        )
    loaded, settings = inputs.open_model(context)
    fitted = loaded.calibration
    if settings.threshold not in (None, fitted.threshold.value) or (
        settings.false_alarm_rate not in (None, fitted.rate)
    ):
        raise PatchcoreError("update cannot change the threshold or the false alarm rate; fit can")
    path = inputs.model_path(settings)
    with terminal.reporting() as progress:
        from patchcore_cli.store.revisions import undo_revision
        from patchcore_cli.training.update import update

        if undo:
            changed = undo_revision(path)
        elif labels:
            from patchcore_cli.analysis.review import apply_labels
            from patchcore_cli.data.label_sources import read_labels

            outcome = apply_labels(path, read_labels(labels), (), settings, progress, force=force)
            changed = outcome.model
        else:
            good = inputs.given_paths(paths or [], null)
            changed = update(good, path, settings, progress, bad=bad or (), force=force)
    summarise(changed, path)
    if labels:
        check_none_skipped(outcome.skipped, path)


def check_none_skipped(skipped: Sequence[Path], model_path: Path) -> None:
    if skipped:
        command = shlex.join(
            ["patchcore", "update", "-m", str(model_path), "--force", "--", *map(str, skipped)]
        )
        raise PatchcoreError(
            f"the other labels were applied, but not {counted(len(skipped), 'image')} labelled "
            f"good that the update limit refuses. Check each, and add it with: {command}"
        )
