"""The options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

from patchcore_cli.config import Device, Sampler

Command = Callable[..., None]

Data = Annotated[
    list[str] | None,
    Option(metavar="PATH...", help="Good images, or folders: DIR/train/good, or else all of DIR."),
]
Bad = Annotated[
    list[str] | None,
    Option(metavar="PATH...", help="Defective images, or folders of them, to teach the model."),
]
Images = Annotated[
    list[str],
    typer.Argument(metavar="PATH...", help="Images, videos, folders, or - for paths on stdin."),
]
Null = Annotated[
    bool, Option("--null", "-0", help="Paths on stdin end in NUL, as from find -print0.")
]
FactsFormat = Annotated[Literal["table", "json"], Option("--format", help="How to print.")]
ListFormat = Annotated[
    Literal["table", "jsonl", "csv"] | None,
    Option("--format", help="By default a table on a terminal, and otherwise jsonl."),
]
Everything = Annotated[bool, Option("--all", help="Take every image, not only the flagged ones.")]
Explain = Annotated[bool, Option("--explain", help="Add the nearest good patches and images.")]


def _option(kind: Any, text: str, metavar: str | None = None, *names: str) -> tuple[Any, ...]:
    return kind, text, metavar, names


# Each sets the config key of its name. `inputs.settings` reads them.
SETTINGS: dict[str | None, dict[str, tuple[Any, ...]]] = {
    None: {
        "config": _option(
            str,
            "A YAML file, or default, fast, accurate or paper.",
            "FILE|PRESET",
            "--config",
            "-c",
        ),
        "model": _option(
            Path,
            "The model; by default $PATCHCORE_MODEL, or else model.patchcore.",
            None,
            "--model",
            "-m",
        ),
        "threshold": _option(float, "Flag scores above this, whatever the good images say."),
        "false_alarm_rate": _option(
            str, "The share of good parts that may be flagged; 2% by default.", "RATE"
        ),
    },
    "Features": {
        "backbone": _option(str, "A timm CNN or ViT."),
        "layers": _option(str, "Numbers or names, with commas; the first sets the grid."),
        "weights": _option(Path, "The backbone's weights, in place of a download."),
        "image_size": _option(int, "The network sees about this squared in pixels."),
        "bayer": _option(
            str,
            "Demosaic raw images: rggb, bggr, grbg or gbrg; or mono, if they are gray.",
            "PATTERN",
        ),
        "min_defect": _option(float, "The smallest flaw that matters; sets the scale.", "PIXELS"),
        "roi": _option(str, "Inspect only where MASK is white, or only the part.", "MASK|auto"),
        "keep": _option(list[Path], "Vouch for a rare good image or folder."),
        "skip_bad": _option(bool, "Go on without unusable images.", None, "--skip-bad"),
    },
    "Bank": {
        "method": _option(Sampler, "How to choose the bank; greedy by default."),
        "ratio": _option(str, "The share of patches to keep.", "R"),
        "size": _option(int, "The number of patches to keep.", "K"),
        "screen": _option(bool, "Set aside training images that look defective."),
        "restarts": _option(int, "Runs of k-means to take the best of."),
        "elkan": _option(bool, "Elkan's variant of k-means.", None, "--elkan"),
    },
    "Run": {
        "every": _option(int, "Of a video, take every Nth frame.", "N"),
        "seed": _option(int, "Fixes every random choice; 0 by default."),
        "device": _option(Device, "Where to compute; auto by default."),
        "threads": _option(int, "By default all the cores we may use."),
    },
}
FEATURES = tuple(SETTINGS["Features"])
BANK = ("method", "ratio", "size", "screen")
JUDGING = ("model", "threshold", "false_alarm_rate")
HARDWARE = ("device", "threads")


def sets(*keys: str) -> Callable[[Command], Command]:
    """Give a command `--config`, and the options that set those config keys."""
    hints = {
        key: Annotated[
            kind | None, Option(*names, help=text, metavar=metavar, rich_help_panel=panel)
        ]
        for panel, options in SETTINGS.items()
        for key, (kind, text, metavar, names) in options.items()
        if key in (*keys, "config")
    }

    def decorate(command: Command) -> Command:
        @wraps(command)
        def call(**given: Any) -> None:
            command(**{key: value for key, value in given.items() if key not in hints})

        own, keyword = (
            inspect.signature(command).parameters.values(),
            inspect.Parameter.KEYWORD_ONLY,
        )
        added = (
            inspect.Parameter(k, keyword, default=None, annotation=h) for k, h in hints.items()
        )
        call.__dict__["__signature__"] = inspect.Signature([*own, *added])
        call.__annotations__ = command.__annotations__ | hints
        return call

    return decorate
