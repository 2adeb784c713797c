"""From a command's arguments to its settings, its model and its images."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from patchcore_cli.config import FEATURE_KEYS, SCORE_KEYS, Config
from patchcore_cli.errors import PatchcoreError

if TYPE_CHECKING:
    from patchcore_cli.detector import Detector
    from patchcore_cli.store.model import Model

DEFAULT_MODEL = Path("model.patchcore")
LONGEST_PATH = 2**16


def settings(context: typer.Context, base: Config | None = None) -> Config:
    """Flags beat --config, which beats `base`. A flag sets the key that has its name."""
    config = base or Config()
    flags = {
        k: v
        for k, v in context.params.items()
        if k in Config.__struct_fields__ and v not in (None, ())
    }
    if source := context.params["config"]:
        from patchcore_cli.config_file import load_config

        config = load_config(source, config)
    if {"layers", "ratio", "false_alarm_rate"} & set(flags):
        from patchcore_cli.config_file import parse_value

        flags |= {
            key: parse_value(flags[key]) for key in ("ratio", "false_alarm_rate") if key in flags
        }
        if "layers" in flags:
            flags["layers"] = [parse_value(layer.strip()) for layer in flags["layers"].split(",")]
    return config.replace(**flags)


def model_path(config: Config) -> Path:
    return Path(config.model or os.environ.get("PATCHCORE_MODEL") or DEFAULT_MODEL)


def open_model(context: typer.Context, path: Path | None = None) -> tuple["Model", Config]:
    """The model that the options name, and the settings on top of its own."""
    from patchcore_cli.store.model import Model

    path = path or model_path(settings(context))
    model = Model.load(path)
    stored = model.config
    config = settings(context, stored.replace(threshold=None, false_alarm_rate=None))
    config.check_agrees(stored, FEATURE_KEYS + SCORE_KEYS, f"the model {path}")
    model.extractor.check_roi(config.roi)
    if config.checks != "auto":
        config.check_agrees(stored, ("checks",), f"the model {path}")
    if config.roi == "auto":
        config.check_agrees(stored, ("roi",), f"the model {path}")
    return model, config


def open_detector(
    context: typer.Context, expected: int | None, path: Path | None = None
) -> "Detector":
    from patchcore_cli.detector import Detector

    return Detector(*open_model(context, path), expected)


def image_paths(
    arguments: list[str], null: bool, answering: bool = False
) -> tuple[Iterable[str | Path], int | None]:
    """The images to work on, and their count unless they come from stdin or from videos."""
    from patchcore_cli.images.find import expand
    from patchcore_cli.images.video import is_video

    if "-" in arguments:
        return given_paths(arguments, null, answering), None
    paths = list(expand(arguments))
    return paths, None if any(map(is_video, paths)) else len(paths)


def discover_image_paths(arguments: list[str], null: bool) -> list[Path]:
    """The images to review or to label, without their masks."""
    from patchcore_cli.data.discovery import discover_images

    return [sample.path for sample in discover_images(map(Path, given_paths(arguments, null)))]


def given_paths(arguments: list[str], null: bool, answering: bool = False) -> Iterator[str]:
    """A command that is `answering` each line gets a pipe's blank lines: the writer may wait."""
    for argument in arguments:
        if argument != "-":
            yield argument
        elif sys.stdin is None:
            raise PatchcoreError("stdin is closed, so - names no images")
        else:
            yield from _from_stdin(null, blanks=answering and not sys.stdin.seekable())


def _from_stdin(null: bool, blanks: bool) -> Iterator[str]:
    from patchcore_cli.images.find import PICTURE_MAGIC

    end, rest, count = b"\0" if null else b"\n", b"", 0
    while True:
        chunk = os.read(sys.stdin.fileno(), LONGEST_PATH)  # Does not wait for more to arrive.
        if not count and PICTURE_MAGIC.match(rest + chunk):
            raise PatchcoreError("stdin holds an image, but - takes paths; name the image's file")
        if len(rest) > LONGEST_PATH or (b"\0" in chunk and not null):
            raise PatchcoreError(
                "stdin is not a list of paths, one a line; for find -print0 add -0"
            )
        *lines, rest = (rest + chunk).split(end)
        for line in lines if chunk else filter(None, [rest]):
            name = line if null else line.removeprefix(b"\xef\xbb\xbf").removesuffix(b"\r")
            if blanks or name.strip():
                count += 1
                yield os.fsdecode(name)
        if not chunk:
            break
    if not count:
        raise PatchcoreError("no image paths on stdin")
