"""`patchcore subsample`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from patchcore_cli.cli import inputs, terminal
from patchcore_cli.cli import options as o
from patchcore_cli.text import counted


@o.sets(*o.BANK, "restarts", "elkan", "seed", *o.HARDWARE)
def subsample(
    context: typer.Context,
    source: Annotated[
        Path,
        typer.Argument(metavar="FEATURES|POINTS.npy", help="A features folder, or a plain matrix."),
    ] = Path("features"),
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="By default bank.safetensors, or picked.npy for a matrix."),
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw each method's choice to this PNG.")] = None,
) -> None:
    """Choose a memory bank from features, or rows from a matrix.

    Example: patchcore subsample features --ratio 10%
    """
    from patchcore_cli.files import check_signed
    from patchcore_cli.store.features import Features

    features = None if source.is_file() or source.suffix == ".npy" else Features.load(source)
    settings = inputs.settings(context, features.manifest.config if features else None)
    output = output or Path("bank.safetensors" if features else "picked.npy")
    if plot:
        check_signed(plot, "picture")
    with terminal.reporting() as progress:
        from patchcore_cli.training import subsample as step

        if features:
            bank = step.subsample(features, output, settings, progress).bank
            count, note = len(bank.rows), f"next: patchcore fit --features {source} --bank {output}"
        else:
            chosen = step.subsample_matrix(source, output, settings, progress)
            count = len(chosen.rows)
            note = f"covering radius {chosen.radius:.4g}, inertia {chosen.inertia:.4g}"
        if plot:
            from patchcore_cli.analysis.coverage import compare_samplers
            from patchcore_cli.render.plots import plot_samplers

            plot_samplers(compare_samplers(features or source, count, settings), plot)
    terminal.say(f"wrote {output}: {counted(count, 'row')}; {note}")
