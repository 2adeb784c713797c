"""Reading settings from a preset or a YAML file."""

import difflib
import os
import re
from pathlib import Path
from typing import Any

import yaml

from patchcore_cli.config import Config
from patchcore_cli.errors import PatchcoreError, first_line
from patchcore_cli.files import open_regular

MAX_BYTES = 256_000
MAX_DEPTH = 8
KEYS = ("preset", *Config.__struct_fields__)
PATH_KEYS = ("data", "model", "weights", "roi", "keep")
LIST_KEYS = ("layers", "keep")
PRESETS = ("default", "fast", "accurate", "paper")


def load_config(source: str | os.PathLike[str], base: Config | None = None) -> Config:
    """The settings of a preset or a YAML file, on top of `base` or the defaults."""
    config = base or Config()
    if source in PRESETS:
        # A preset is a whole recipe, so what it leaves out is as in `default`.
        recipe = _read(preset_path("default"))[0] | _read(preset_path(str(source)))[0]
        return config.replace(**recipe)
    path = Path(source)
    values, lines = _read(path)
    if (preset := values.pop("preset", None)) is not None:
        if preset not in PRESETS:
            raise PatchcoreError(f"{path}:{lines['preset']}: the presets are {', '.join(PRESETS)}")
        config = load_config(preset, config)
    for key, value in values.items():
        try:
            config.replace(**{key: value})
        except PatchcoreError as error:
            raise PatchcoreError(f"{path}:{lines[key]}: {error}") from None
    return config.replace(**values)


def preset_path(name: str) -> Path:
    package = Path(__file__).parent
    # The wheel carries the checkout's configs/ inside the package.
    home = package if (package / "configs").is_dir() else package.parent
    return home / "configs" / f"{name}.yaml"


def parse_value(text: str) -> Any:
    """A number as people type it: 1e-2, or 1%. Other text stays as it is."""
    if re.fullmatch(r"[+-]?\d+", text):
        return int(text)
    number = re.fullmatch(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(%?)", text.strip())
    return float(number[1]) / (100 if number[2] else 1) if number else text


def _read(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The file's values, and the line of each."""
    root = _compose(path)
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    if root is None or root.value == "":
        return values, lines
    if not isinstance(root, yaml.MappingNode):
        raise PatchcoreError(f"{path}: expected lines of the form `key: value`")
    for key_node, node in root.value:
        key, line = str(key_node.value).replace("-", "_"), key_node.start_mark.line + 1
        if key in values:
            raise PatchcoreError(f"{path}:{line}: {key} is already set on line {lines[key]}")
        if key not in KEYS:
            nearest = difflib.get_close_matches(key.lower()[:50], KEYS, n=1, cutoff=0)[0]
            raise PatchcoreError(f"{path}:{line}: unknown key {key[:50]}; did you mean {nearest}?")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise PatchcoreError(f"{path}:{line}: {key} takes plain values, not nested ones")
        found = [_scalar(key, item, path.parent) for item in items]
        if key in LIST_KEYS or (key == "checks" and found != ["auto"]):
            values[key] = [value for value in found if value is not None]
        else:
            values[key] = found if isinstance(node, yaml.SequenceNode) else found[0]
        lines[key] = line
    return values, lines


def _scalar(key: str, node: yaml.ScalarNode, folder: Path) -> Any:
    if node.tag.endswith(":null"):
        return None
    if key in PATH_KEYS and (key, node.value) != ("roi", "auto"):
        return str(folder / os.path.expanduser(node.value))
    if node.tag.endswith(":bool"):
        return yaml.SafeLoader.bool_values.get(node.value.lower(), node.value)
    return parse_value(node.value)


def _compose(path: Path) -> yaml.Node | None:
    try:
        with open_regular(path) as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PatchcoreError(
            f"cannot read the config {path}: {first_line(error)}; "
            f"give a YAML file or one of {', '.join(PRESETS)}"
        ) from error
    if len(data) > MAX_BYTES:
        raise PatchcoreError(f"{path} is larger than a config may be ({MAX_BYTES:,} bytes)")
    try:
        depth = 0
        for event in yaml.parse(data):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
                raise PatchcoreError(
                    f"{path}: aliases and nesting past {MAX_DEPTH} levels are refused"
                )
        root: yaml.Node | None = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "use spaces, not a tab" if "'\\t'" in str(error.problem) else error.problem
        raise PatchcoreError(f"{path}:{line}: {problem}") from None
    except yaml.YAMLError as error:
        raise PatchcoreError(f"{path}: {first_line(error)}; save it as UTF-8 text") from None
    return root
