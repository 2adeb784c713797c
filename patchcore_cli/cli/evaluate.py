"""`patchcore evaluate`."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o
from patchcore_cli.config import Config
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.text import counted

if TYPE_CHECKING:
    from patchcore_cli.analysis.evaluate import Scored
    from patchcore_cli.calibration.calibration import Threshold
    from patchcore_cli.data.datasets import Category
    from patchcore_cli.data.discovery import Sample

Minimum = Annotated[
    str | None, Option(metavar="SHARE", help="Exit 1 if below this, such as 0.95 or 95%.")
]


ROW_FIGURES = (
    "image_auroc",
    "average_precision",
    "pixel_auroc",
    "aupro",
    "false_alarm_rate",
    "recall",
)


@o.sets(*o.JUDGING, "every", *o.HARDWARE)
def evaluate(
    context: typer.Context,
    data: Annotated[
        list[str] | None,
        Option(metavar="DIR...", help="A data set category; or several, to fit and test each."),
    ] = None,
    good: Annotated[
        list[str] | None, Option(metavar="PATH...", help="Good test images, in place of --data.")
    ] = None,
    bad: Annotated[
        list[str] | None, Option(metavar="PATH...", help="Defective test images.")
    ] = None,
    style: o.FactsFormat = "table",
    plots: Annotated[
        Path | None, Option(metavar="DIR", help="Draw the ROC curve and the scores here.")
    ] = None,
    min_auroc: Minimum = None,
    min_recall: Minimum = None,
    set_threshold: Annotated[
        bool,
        Option("--set-threshold", help="Choose the threshold from these labels, and store it."),
    ] = False,
) -> None:
    """Measure a model on labelled images.

    Example: patchcore evaluate --data mvtec/bottle --min-auroc 99%
    """
    from patchcore_cli.analysis.evaluate import summarise
    from patchcore_cli.data import datasets
    from patchcore_cli.images.find import existing_paths

    gates = {
        "image_auroc": _share("--min-auroc", min_auroc),
        "recall": _share("--min-recall", min_recall),
    }
    given = context.params
    if data and (good or bad):
        raise PatchcoreError("give --data, or else --good and --bad")
    if set_threshold and (given["threshold"] is not None or given["false_alarm_rate"]):
        raise PatchcoreError("--set-threshold goes with neither --threshold nor --false-alarm-rate")
    settings = inputs.settings(context)
    if not (good or bad or settings.data):
        raise PatchcoreError("give a data set with --data, or images with --good and --bad")
    folders = [] if good or bad else existing_paths(settings.data or ())
    roots = [folder for folder in folders if not datasets.is_single_category(folder)]
    categories = [category for folder in folders for category in datasets.read_categories(folder)]
    if roots and (given["model"] or set_threshold):
        raise PatchcoreError(f"{roots[0]} has no test/ folder; name one category to use a model")
    if (roots or len(folders) > 1) and not (given["model"] or set_threshold):
        runs = _fit_and_test(categories, settings)
    else:
        samples = datasets.read_test_set(good or (), bad or ())
        samples += [sample for category in categories for sample in category.test]
        runs = {"": _test_model(context, samples, set_threshold)}
    figures = {name: asdict(summarise(*run)) for name, run in runs.items()}
    if "" in figures:
        _print_figures(figures[""], style == "json")
    else:
        _print_categories(figures, style == "json")
    if plots:
        from patchcore_cli.render.plots import plot_evaluation

        for name, (scored, level) in runs.items():
            plot_evaluation(scored, level.value, plots / name.replace("/", "-").lstrip("."))
    for key, least in gates.items():
        if least and any(row[key] is None for row in figures.values()):
            raise PatchcoreError(f"these images give no {key}; it needs good and defective ones")
    missed = [
        f"{name} {key} is {row[key]:.4f}, below {least:g}".strip()
        for name, row in figures.items()
        for key, least in gates.items()
        if least and row[key] < least
    ]
    for line in missed:
        terminal.say(line)
    if errors := sum(row["errors"] for row in figures.values()):
        unstored = ", and no threshold was stored" * set_threshold
        raise PatchcoreError(f"the figures leave out {counted(errors, 'test image')}{unstored}")
    if missed:
        raise terminal.Flagged


def _test_model(
    context: typer.Context, samples: "Sequence[Sample]", set_threshold: bool
) -> "tuple[Scored, Threshold]":
    from patchcore_cli.analysis.evaluate import score_samples, store_threshold

    detector = inputs.open_detector(context, len(samples))
    with terminal.reporting() as progress:
        scored = score_samples(detector, samples, progress)
    if not set_threshold or scored.errors:
        return scored, detector.threshold_record
    path = inputs.model_path(inputs.settings(context))
    return scored, store_threshold(path, detector.model, scored)


def _fit_and_test(
    categories: "Sequence[Category]", settings: Config
) -> "dict[str, tuple[Scored, Threshold]]":
    from patchcore_cli.analysis.benchmark import fit_and_score

    names = [category.name for category in categories]
    if len(set(names)) < len(names):
        names = [str(category.directory) for category in categories]
    terminal.say("fitting each category anew; no stored model is used or changed")
    with terminal.reporting() as progress:
        runs = zip(names, fit_and_score(categories, settings, progress), strict=True)
        return {name: (scored, model.calibration.threshold) for name, (_, model, scored) in runs}


def _share(flag: str, text: str | None) -> float:
    from patchcore_cli.config_file import parse_value

    value = parse_value(text or "0")
    if isinstance(value, str) or not 0 <= value <= 1:
        raise PatchcoreError(f"{flag} {text}: give a share, such as 0.95 or 95%")
    return float(value)


def _print_figures(figures: dict[str, Any], as_json: bool) -> None:
    if as_json:
        terminal.emit_json(figures)
        return
    facts: dict[str, Any] = figures | {
        key: [f"{terminal.cell_text(m['score']):6} {m['path']}" for m in figures[key]]
        for key in ("worst_false_alarms", "worst_misses")
    }
    rows = [
        [
            row["threshold"],
            f"{row['missed']:,} of {figures['defective']:,}",
            f"{row['false_alarms']:,} of {figures['good']:,}",
            "in use" * (row["threshold"] == figures["threshold"]),
        ]
        for row in facts.pop("thresholds")
    ]
    terminal.show_facts(facts, as_json)
    terminal.emit("")
    terminal.table(rows, ("threshold", "defects missed", "false alarms", ""))


def _print_categories(figures: dict[str, dict[str, Any]], as_json: bool) -> None:
    columns = {key: [row[key] for row in figures.values()] for key in ROW_FIGURES}
    means = {
        key: None if None in values else sum(values) / len(values)
        for key, values in columns.items()
    }
    if as_json:
        terminal.emit_json({**means, "categories": figures})
        return
    rows = [
        [name, *(terminal.percent(row[key]) for key in ROW_FIGURES)]
        for name, row in [*figures.items(), ("mean", means)]
    ]
    terminal.table(
        rows, ("category", "image AUROC", "AP", "pixel AUROC", "AUPRO", "false alarms", "recall")
    )
