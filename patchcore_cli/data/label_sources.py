"""Read a reviewer's labels from a CSV file, or from a directory with one subdirectory a label."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from patchcore_cli.data.discovery import Sample, discover_images, label_by_directory, log_labels
from patchcore_cli.data.labels import Label, check_label, parse_label
from patchcore_cli.data.tables import checksum_cell, read_table
from patchcore_cli.defects import UNKNOWN
from patchcore_cli.errors import ImageError, PatchcoreError
from patchcore_cli.images.decode import file_digest, read_bytes
from patchcore_cli.images.video import locate
from patchcore_cli.text import counted

log = logging.getLogger(__name__)


def read_labels(source: Path) -> list[Sample]:
    """The labelled images of `source`. Prints how each label was read, and what was left out."""
    samples, unlabelled = _read_directory(source) if source.is_dir() else _read_csv(source)
    if unlabelled:
        log.warning(
            "left out %s without a label in %s, such as %s",
            *(counted(len(unlabelled), "image"), source, unlabelled[0]),
        )
    if not samples:
        raise PatchcoreError(
            f"{source} labels no image; fill in the label column, or move the images into "
            "subdirectories named after their labels"
        )
    log_labels(samples)
    return samples


def _read_directory(directory: Path) -> tuple[list[Sample], list[Path]]:
    samples = []
    unlabelled = []
    for sample in label_by_directory(discover_images([directory])):
        if not sample.subdirectories or sample.label.text.casefold() == UNKNOWN:
            unlabelled.append(sample.path)
            continue
        try:
            check_label(sample.label)
        except PatchcoreError as error:
            raise PatchcoreError(f"{sample.path}: {error}") from None
        samples.append(sample)
    return samples, unlabelled


def _read_csv(table: Path) -> tuple[list[Sample], list[Path]]:
    labels: dict[str, Label] = {}
    paths = []
    unlabelled = []
    for row_number, row in read_table(table, ("path", ("label", "verdict"))).items():
        try:
            label = _parse_row(row)
            if label is None:
                unlabelled += [Path(row["path"])] if row["path"] else []
                continue
            paths.append(_resolve_path(row, table))
            first = labels.setdefault(os.path.abspath(paths[-1]), label)
            if str(first).casefold() != str(label).casefold():
                raise PatchcoreError(f"{paths[-1]} is labelled both {first.text} and {label.text}")
        except PatchcoreError as error:
            raise PatchcoreError(f"{table}, row {row_number}: {error}") from None
    samples = discover_images(paths)
    return [replace(s, label=labels[os.path.abspath(s.path)]) for s in samples], unlabelled


def _parse_row(row: Mapping[str, str]) -> Label | None:
    """From `label`; or, in a table without that column, from `verdict` and `defect_type`."""
    text = row["label"] if "label" in row else row["verdict"]
    defect_type = "" if "label" in row else row.get("defect_type", "")
    if text.casefold() in ("", UNKNOWN) and not defect_type:
        return None
    label = parse_label(text)
    if "label" in row:
        check_label(label)
        return label
    if "score" in row:
        raise PatchcoreError("its verdict is the model's own; add a column named label")
    if label.is_inferred:
        raise PatchcoreError(f'the verdict is "{text}"; write good or defective')
    if defect_type.casefold() in ("", UNKNOWN):
        return label
    if label.is_normal or parse_label(defect_type).is_normal:
        raise PatchcoreError(
            f"the verdict {text} contradicts the defect_type {defect_type}; correct one of them"
        )
    label = Label(f"{text}, {defect_type}", is_normal=False, defect_type=defect_type)
    check_label(label)
    return label


def _resolve_path(row: Mapping[str, str], table: Path) -> Path:
    """Relative to the table, or else to the working directory. A report's rows have a checksum."""
    if not row["path"]:
        raise PatchcoreError("the path is blank; fill it in")
    candidates = (table.parent / row["path"], Path(row["path"]))
    if not row.get("checksum"):
        path = candidates[0] if locate(candidates[0])[0].exists() else candidates[1]
        if path.is_dir():
            raise PatchcoreError(f"{path} is a directory; give each image a row")
        return path
    for path in candidates:
        with suppress(ImageError):
            if checksum_cell(file_digest(read_bytes(path))) == row["checksum"].lower():
                return path
    raise PatchcoreError(
        f"{row['path']} is missing, or is not the image that was reviewed; run this in the "
        "directory where the report was made, or delete that row"
    )
