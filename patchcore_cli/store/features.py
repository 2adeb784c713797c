"""A features folder: half-precision shards, the extractor, and a manifest written last."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from patchcore_cli.errors import PatchcoreError
from patchcore_cli.features.extractor import Embedding, Extractor
from patchcore_cli.files import check_output, write_atomically
from patchcore_cli.store import container, migrations
from patchcore_cli.store.locations import Location, made_relative
from patchcore_cli.store.records import TrainingImage, WithSettings, to_json

T = TypeVar("T")

MANIFEST = "manifest.json"
OUR_FILE = re.compile(r"(shard|extractor)-[0-9a-f]{16}\.safetensors|\.patchcore-\w+\.partial")


class Shard(msgspec.Struct, frozen=True):
    key: str
    images: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Manifest(WithSettings):
    folder: Location
    images: tuple[TrainingImage, ...]
    extractor: str
    views: tuple[int, ...]
    """How many each image has."""
    has_pixels: bool
    shards: tuple[Shard, ...]
    digest: str
    """What a bank knows these features by."""

    @property
    def vouched(self) -> list[int]:
        return [number for number, image in enumerate(self.images) if image.vouched]


@dataclass(frozen=True, eq=False)
class ShardFile:
    """The arrays of `Embedding` for every view, image by image. Patches are float16."""

    views: tuple[int, ...]
    """How many each image has. Its first is as it was taken."""
    patches: np.ndarray
    ignored: np.ndarray
    canvases: Any

    @classmethod
    def of(cls, images: Sequence[Sequence[Embedding]]) -> "ShardFile":
        arrays = zip(
            *((v.patches, v.ignored, v.canvas) for views in images for v in views), strict=True
        )
        return cls(tuple(map(len, images)), *map(np.array, arrays))

    def embedding(self, view: int) -> Embedding:
        canvas = None if self.canvases is None else self.canvases[view]
        return Embedding(canvas, self.patches[view], self.ignored[view])


@dataclass(frozen=True, eq=False)
class Views:
    """One image's part of a shard."""

    image: int
    original: Embedding
    last: Embedding
    flat: np.ndarray
    """(views * cells, D): the patches of all its views."""


@dataclass(frozen=True)
class Features:
    path: Path
    manifest: Manifest
    extractor: Extractor

    @classmethod
    def load(cls, path: Path) -> "Features":
        label = read_label(path)
        with container.damage_reported(path / MANIFEST, "features manifest"):
            record = label["record"]
            if label["checksum"] != container.digest(record):
                raise ValueError("its checksum is wrong")
            if label["version"] == 1:
                record["digest"] = container.digest([record["images"], record["shards"]])
                record = migrations.from_format_1("features", record, {})
            manifest = msgspec.convert(record, Manifest)
        file = extractor_path(path, manifest.extractor)
        return cls(path, manifest, container.load(file, "extractor", Extractor)[0])

    @cached_property
    def patches(self) -> np.ndarray:
        """How many each image has."""
        return np.array(self.manifest.views) * len(self.extractor.cells)

    def read(self, shards: Iterable[Shard]) -> Iterator[Views]:
        for shard in shards:
            file = container.load(shard_path(self.path, shard.key), "shard", ShardFile)[0]
            spans = pairwise(accumulate(file.views, initial=0))
            for image, (start, end) in zip(shard.images, spans, strict=True):
                flat = file.patches[start:end].reshape(-1, file.patches.shape[2])
                yield Views(image, file.embedding(start), file.embedding(end - 1), flat)

    def has(self, shard: Shard) -> bool:
        try:
            return bool(next(self.read([shard])))
        except PatchcoreError:
            return False

    def commit(self) -> None:
        """Write the manifest, which makes these the folder's features, and drop the old ones."""
        label = container.label_for("features", with_relative_paths(self.manifest))
        write_atomically(self.path / MANIFEST, to_json(label).encode())
        used = {shard_path(self.path, shard.key) for shard in self.manifest.shards}
        used.add(extractor_path(self.path, self.manifest.extractor))
        for file in self.path.iterdir():
            if OUR_FILE.fullmatch(file.name) and file not in used:
                file.unlink()


def read_label(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise PatchcoreError(f"no finished features in {folder}; run patchcore extract")
    with container.damage_reported(folder / MANIFEST, "features manifest"):
        label = json.loads((folder / MANIFEST).read_bytes())
        container.check_version(folder, label["version"])
        return label


def with_relative_paths(record: T) -> T:
    """A manifest or a model, as it is stored."""
    old: Any = record
    folder, *locations = made_relative([old.folder, *(i.location for i in old.images)], old.folder)
    pairs = zip(old.images, locations, strict=True)
    images = tuple(msgspec.structs.replace(image, location=place) for image, place in pairs)
    return replace(old, folder=folder, images=images)


def check_features_output(folder: Path) -> None:
    def is_manifest(path: Path) -> bool:
        return b'"kind":"features"' in path.read_bytes()[:100]

    check_output(folder / MANIFEST, "features manifest", is_manifest)
    if folder.is_dir() and not (folder / MANIFEST).exists():
        for file in folder.iterdir():
            if not (OUR_FILE.fullmatch(file.name) or file.name.startswith(".")):
                raise PatchcoreError(
                    f"{folder} holds other files ({file.name}); choose another folder"
                )


def shard_path(folder: Path, key: str) -> Path:
    return folder / f"shard-{key}.safetensors"


def extractor_path(folder: Path, key: str) -> Path:
    return folder / f"extractor-{key}.safetensors"
