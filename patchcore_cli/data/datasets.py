"""Labelled test sets, in the layouts that people keep them in."""

import logging
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from patchcore_cli.data.discovery import Sample, discover_images, label_by_directory, log_labels
from patchcore_cli.data.labels import NORMAL, check_label, parse_label, split_words
from patchcore_cli.data.layouts import (
    find_test_directories,
    is_real_iad,
    is_test_split,
    list_subdirectories,
)
from patchcore_cli.data.tables import read_table
from patchcore_cli.data.training_set import discover_training_images
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.images.find import Paths, existing_paths

log = logging.getLogger(__name__)

VISA_SPLIT = "split_csv/1cls.csv"
HOLDOUT_STEP = 4  # A layout without a training split gives every fourth normal part to the test.


@dataclass(frozen=True)
class Category:
    name: str
    directory: Path
    test: Sequence[Sample]
    listed: Sequence[Path] | None = None
    """The training images, if a table lists them."""

    @property
    def train(self) -> Sequence[Path]:
        if self.listed == []:
            raise PatchcoreError(f"{self.name} has no good training image; add some")
        return self.listed or discover_training_images(self.directory)


def is_single_category(data: Path) -> bool:
    """Whether `data` is one category, and not a root of several."""
    return bool(find_test_directories(data)) or (data.resolve().parent / VISA_SPLIT).is_file()


def read_categories(data: Path) -> list[Category]:
    if find_test_directories(data):
        return [_read_layout(data, data.resolve().name)]
    if data.is_file():
        return _read_split_table(data.resolve())
    if (data / VISA_SPLIT).is_file():
        return _read_split_table(data / VISA_SPLIT)
    if is_single_category(data):
        name = data.resolve().name.casefold()
        listed = _read_split_table(data.resolve().parent / VISA_SPLIT)
        categories = [category for category in listed if category.name.casefold() == name]
    else:
        directories = filter(find_test_directories, sorted([*data.glob("*/"), *data.glob("*/*/")]))
        categories = [_read_layout(d, d.relative_to(data).as_posix()) for d in directories]
    if not categories:
        raise PatchcoreError(
            f"{data} has no test/, test_public/, OK/ with NG/<type>/ or {VISA_SPLIT}; for other "
            "directories use --good and --bad"
        )
    return categories


def read_test_set(normal_paths: Paths, anomalous_paths: Paths) -> list[Sample]:
    """Files and directories. The subdirectories of `anomalous_paths` name the defect types."""
    normal = discover_images(existing_paths(normal_paths), NORMAL)
    resolved = {sample.path.resolve() for sample in normal}
    # The normal images may lie inside `anomalous_paths`.
    anomalous = label_by_directory(
        sample
        for sample in discover_images(existing_paths(anomalous_paths))
        if sample.path.resolve() not in resolved
    )
    log_labels(anomalous, ambiguous_only=not any(s.label.is_normal for s in anomalous))
    return normal + anomalous


def hold_out_normal_images(category: Category) -> Category:
    """Split the normal images of a Real-IAD category, which has one subdirectory for each part."""
    if category.listed is not None or not is_real_iad(category.directory):
        return category
    instances: dict[object, list[Sample]] = {}
    for sample in category.test:
        if sample.label.is_normal:
            instances.setdefault(sample.subdirectories[1:2] or sample.path, []).append(sample)
    held_out = {s for samples in list(instances.values())[::HOLDOUT_STEP] for s in samples}
    test = [s for s in category.test if s in held_out or not s.label.is_normal]
    train = [s.path for s in category.test if s.label.is_normal and s not in held_out]
    log.info(
        "%s has no training split, so 1 good part in %d is tested", category.name, HOLDOUT_STEP
    )
    return replace(category, test=test, listed=train)


def _read_layout(directory: Path, name: str) -> Category:
    test_directories = find_test_directories(directory)
    for child in list_subdirectories(directory):
        if is_test_split(child) and child not in test_directories:
            log.info("%s is not used; the test set is %s", child, test_directories[0])
    samples = discover_images(test_directories)
    for sample in samples:
        if not sample.subdirectories:
            raise PatchcoreError(
                f"{sample.path} has no label; move it to a subdirectory named good, or named after "
                "its defect type"
            )
    samples = label_by_directory(samples)
    log_labels(samples, ambiguous_only=True)
    return Category(name, directory, samples)


def _read_split_table(table: Path) -> list[Category]:
    """VisA's table of objects, splits, labels, images and masks."""
    root = table.parent.parent if table.parent.name == "split_csv" else table.parent
    spellings: dict[str, str] = {}
    splits: dict[str, dict[str, list[Sample]]] = {}
    first_rows: dict[Path, tuple[int, tuple[str, str, str]]] = {}
    for row_number, row in read_table(table, ("object", "split", "label", "image")).items():
        try:
            split = _parse_split(row)
            name, text = (
                spellings.setdefault(unicodedata.normalize("NFKC", row[key]).casefold(), row[key])
                for key in ("object", "label")
            )
            label = parse_label(text)
            check_label(label, allow_codes=False)
            path, mask = (root / row.get(key, "").replace("\\", "/") for key in ("image", "mask"))
            entry = (name, split, str(label))
            first_row_number, first_entry = first_rows.setdefault(path, (row_number, entry))
            if first_entry != entry:
                raise PatchcoreError(f"row {first_row_number} says otherwise of {row['image']}")
        except PatchcoreError as error:
            raise PatchcoreError(f"{table}, row {row_number}: {error}") from None
        if first_row_number == row_number:
            sample = Sample(path, label, mask if row.get("mask") else None)
            splits.setdefault(name, {"train": [], "test": []})[split].append(sample)
    samples = [s for category in splits.values() for split in category.values() for s in split]
    if not any(sample.label.is_normal for sample in samples):
        raise PatchcoreError(f"{table}: no row is labelled good or normal; label the good ones so")
    log_labels(samples, ambiguous_only=True)
    categories = []
    for name, category in splits.items():
        train = [sample.path for sample in category["train"] if sample.label.is_normal]
        if unused := len(category["train"]) - len(train):
            log.warning("%s: %d training rows are not labelled good, and are unused", name, unused)
        if category["test"]:
            categories.append(Category(name, root / name, category["test"], train))
        else:
            log.warning("%s is left out: %s lists no test image of it", name, table)
    return categories


def _parse_split(row: Mapping[str, str]) -> str:
    for column in ("object", "split", "label", "image"):
        if not row[column]:
            raise PatchcoreError(f"the {column} is blank; fill it in")
    words = split_words(row["split"])
    splits = [split for split in ("train", "test") if any(w.startswith(split) for w in words)]
    if len(splits) != 1:
        raise PatchcoreError(f"the split is {row['split']}; write train or test")
    return splits[0]
