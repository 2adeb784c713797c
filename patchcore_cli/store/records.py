"""How a record is laid out in a file, and the records that several kinds of file hold.

A record is a dataclass. Each array in it becomes a tensor, named by the path of its field, and the
rest becomes JSON. A change to any stored class is therefore a change of format.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from patchcore_cli.config import Config
from patchcore_cli.store.locations import Location

Tensors = Mapping[str, np.ndarray]

LONG = {"long": True}  # Marks a list that may outgrow a header, and so is a tensor of JSON.
NOT_STORED = {"stored": False}


class TrainingImage(msgspec.Struct, frozen=True):
    location: Location
    digest: str
    """Of the file's bytes."""
    part: int
    """The number of the first image that shows the same part."""
    vouched: bool = False


@dataclass(frozen=True, eq=False)
class WithSettings:
    settings: dict[str, Any]
    """See `Config.recipe`. A migration drops or renames the keys that `Config` has lost."""

    def __post_init__(self) -> None:
        _ = self.config  # Refuses a setting from a later release as the file is read.

    @cached_property
    def config(self) -> Config:
        return msgspec.convert(self.settings, Config)


def to_json(value: object) -> str:
    """One spelling for one value. The standard encoder keeps file names that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(value), sort_keys=True, separators=(",", ":"))


def split(record: Any, prefix: str = "") -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A record's plain part, and its tensors."""
    plain, tensors, items = {}, {}, record
    if is_dataclass(record):
        items = {}
        for field in fields(record):
            value = getattr(record, field.name)
            if field.metadata == LONG:
                items[f"{field.name}.json"] = np.frombuffer(to_json(value).encode(), np.uint8)
            elif field.metadata != NOT_STORED:
                items[field.name] = value
    for name, value in items.items():
        if isinstance(value, np.ndarray):
            tensors[prefix + name] = value
        elif isinstance(value, dict) or is_dataclass(value):
            plain[name], inner = split(value, f"{prefix}{name}/")
            tensors |= inner
        else:
            plain[name] = value
    return plain, tensors


def merge(plain: Any, tensors: Tensors) -> dict[str, Any]:
    """The reverse of `split`, as nested dictionaries."""
    whole = json.loads(to_json(plain))
    for path, tensor in tensors.items():
        *parents, name = path.split("/")
        parent = whole
        for key in parents:
            parent = parent[key]
        is_list = name.endswith(".json")
        parent[name.removesuffix(".json")] = json.loads(tensor.tobytes()) if is_list else tensor
    return whole
