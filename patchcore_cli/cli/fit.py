"""`patchcore fit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o
from patchcore_cli.errors import PatchcoreError

if TYPE_CHECKING:
    from patchcore_cli.store.model import Model


@o.sets(*o.FEATURES, "threshold", "false_alarm_rate", *o.BANK, "seed", "every", *o.HARDWARE)
def fit(
    context: typer.Context,
    data: o.Data = None,
    bad: o.Bad = None,
    features: Annotated[
        Path | None, Option(metavar="DIR", help="Start from extracted features.")
    ] = None,
    bank: Annotated[Path | None, Option(help="With --features: a bank chosen from them.")] = None,
    model: Annotated[
        Path | None,
        Option("--output", "-o", help="By default $PATCHCORE_MODEL, or else model.patchcore."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Overwrite the existing model file.")] = False,
) -> None:
    """Learn a model and its threshold from good images.

    Example: patchcore fit --data mvtec/bottle
    """
    from patchcore_cli.store.bank import BankFile
    from patchcore_cli.store.features import Features

    if features and any(context.params[key] for key in ("weights", "roi", "keep", "skip_bad")):
        raise PatchcoreError(
            "--weights, --roi, --keep and --skip-bad go with --data, or with extract"
        )
    extracted = Features.load(features) if features else None
    chosen = BankFile.load(bank) if bank else None
    settings = inputs.settings(
        context, (chosen or extracted.manifest).config if extracted else None
    )
    output = inputs.model_path(settings)
    with terminal.reporting() as progress:
        from patchcore_cli.coreset.process_group import ProcessGroup
        from patchcore_cli.training.fit import fit

        source = (data or None) if features else settings.data
        fitted = fit(
            source,
            output,
            settings,
            progress,
            features=extracted,
            bank=chosen,
            bad=bad or (),
            force=force,
        )
    if ProcessGroup.current().rank == 0:
        summarise(fitted, output)
        if fitted.extractor.background and not features:
            from patchcore_cli.render.sheets import draw_found_parts

            draw_found_parts(fitted, output.with_suffix(".roi.png"))
            terminal.say(f"{output.with_suffix('.roi.png')} shows what --roi auto inspects")


def summarise(model: "Model", path: Path) -> None:
    from patchcore_cli.analysis.summary import sentences

    first, *rest = sentences(model)
    for line in (f"Wrote {path}. {first}", *rest):
        terminal.say(line)
