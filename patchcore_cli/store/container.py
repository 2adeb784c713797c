"""A safetensors file with a kind, a format version, a typed record and a checksum."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
import numpy as np
import safetensors.numpy
import xxhash

from patchcore_cli.errors import PatchcoreError, first_line
from patchcore_cli.files import open_regular, write_atomically
from patchcore_cli.store import migrations
from patchcore_cli.store.records import Tensors, merge, split, to_json

T = TypeVar("T")

VERSION = 3
PREVIOUS = "previous/"
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.
DTYPES = {
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "I32": "<i4",
    "I64": "<i8",
    "U8": "u1",
    "BOOL": "?",
}


def digest(record: object, tensors: Tensors | None = None) -> str:
    hasher = xxhash.xxh3_64(to_json(record).encode())
    for name, tensor in sorted((tensors or {}).items()):
        hasher.update(to_json([name, tensor.dtype.str, tensor.shape]).encode())
        hasher.update(tensor.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def label_for(kind: str, plain: object, tensors: Tensors | None = None) -> dict[str, Any]:
    return {"kind": kind, "version": VERSION, "record": plain, "checksum": digest(plain, tensors)}


def save(path: Path, kind: str, record: object, durable: bool = True) -> None:
    """An array under `previous` that is the start of its namesake is stored as a length."""
    plain, tensors = split(record)
    # safetensors writes a strided array wrongly, without an error.
    packed = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    for name in [name for name in packed if name.startswith(PREVIOUS)]:
        old, new = packed[name], packed.get(name.removeprefix(PREVIOUS))
        if new is not None and (
            old is new or (old.ndim and digest(0, {"": old}) == digest(0, {"": new[: len(old)]}))
        ):
            plain.setdefault("shared", {})[name] = None if old.shape == new.shape else len(old)
            del packed[name]
    label = to_json(label_for(kind, plain, packed))
    write_atomically(path, safetensors.numpy.save(packed, {"patchcore": label}), durable)


def load(
    path: Path, kind: str, cls: type[T], prepare: Callable[[dict[str, Any]], object] = dict
) -> tuple[T, str]:
    """The record and its checksum. The file is not mapped: a map would change with the file."""
    with damage_reported(path, kind), open_regular(path) as file:
        header = _read_header(file)
        text = header.pop("__metadata__")["patchcore"]
        label = json.loads(text)
        if label["kind"] != kind:
            raise PatchcoreError(f"{path} is a patchcore {label['kind']}, but a {kind} is needed")
        check_version(path, label["version"])
        data = np.fromfile(file, np.uint8)
        data.flags.writeable = False
        tensors = {
            name: data[slice(*at["data_offsets"])].view(DTYPES[at["dtype"]]).reshape(at["shape"])
            for name, at in header.items()
        }
        plain = label["record"]
        whole = text == to_json(label) and len(data) == sum(t.nbytes for t in tensors.values())
        if not whole or digest(plain, tensors) != label["checksum"]:
            raise ValueError("its checksum is wrong")
        if label["version"] == 1:
            upgraded = migrations.from_format_1(kind, plain, tensors)
            return msgspec.convert(prepare(upgraded), cls), label["checksum"]
        for name, length in plain.pop("shared", {}).items():
            new = tensors[name.removeprefix(PREVIOUS)]
            tensors[name] = new if length is None else new[:length]
        if label["version"] == 2:
            migrations.upgrade_format_2(kind, plain, tensors)
        record = msgspec.convert(prepare(merge(plain, tensors)), cls)
        known, known_tensors = split(record)
        if json.loads(to_json(known)) != plain or known_tensors.keys() != tensors.keys():
            raise msgspec.ValidationError("it holds parts that this version does not know")
        return record, label["checksum"]


def label_of(path: Path) -> dict[str, Any]:
    """What a file says of itself, unchecked. Nothing if it is not ours."""
    try:
        with damage_reported(path, "file"), open_regular(path) as file:
            return dict(json.loads(_read_header(file)["__metadata__"]["patchcore"]))
    except PatchcoreError:
        return {}


def check_version(path: Path, version: int) -> None:
    if version not in range(1, VERSION + 1):
        raise PatchcoreError(
            f"{path} was made by a newer version (format {version}); upgrade patchcore"
        )


@contextmanager
def damage_reported(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PatchcoreError(f"cannot read the {kind} {path}: {first_line(error)}") from error
    except msgspec.ValidationError as error:  # Its checksum held, so it is as it was written.
        raise PatchcoreError(
            f"{path} was made by a newer version ({first_line(error)}); upgrade patchcore"
        ) from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise PatchcoreError(
            f"{path} is damaged or is not a patchcore {kind} ({first_line(error)}); "
            "restore it or make it again"
        ) from error


def _read_header(file: BinaryIO) -> dict[str, Any]:
    length = int.from_bytes(file.read(8), "little")
    if not 0 < length <= MAX_HEADER_BYTES:
        raise ValueError("it has no safetensors header")
    return json.loads(file.read(length))
