"""Discover the images in files and directories, with the mask and the label of each."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from patchcore_cli.data.labels import (
    ANOMALOUS,
    Label,
    find_verdicts,
    parse_directory_label,
    parse_label,
)
from patchcore_cli.data.mask_pairs import pair_masks
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.images.find import Paths, existing_paths, find_images
from patchcore_cli.text import counted, near

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    path: Path
    label: Label = ANOMALOUS
    mask: Path | None = None
    subdirectories: tuple[str, ...] = ()
    """The names between the directory that the user gave and the file."""


def discover_images(sources: Iterable[Path], label: Label = ANOMALOUS) -> list[Sample]:
    """Each image of the files and directories in `sources` once, with that `label`.

    A mask is not an image: it is attached to its image, and reported.
    """
    samples: dict[Path, Sample] = {}
    for source in sources:
        paths = list(find_images(source)) if source.is_dir() else [source]
        if not paths:
            raise PatchcoreError(f"no images in {source}; give a directory that holds some")
        for path in paths:
            sample = Sample(path, label, subdirectories=path.relative_to(source).parts[:-1])
            samples.setdefault(Path(os.path.abspath(path)), sample)
    masks = pair_masks(samples.keys())
    for mask, images in masks.items():
        if len(images) == 1 and images[0] in samples and samples[images[0]].mask is None:
            samples[images[0]] = replace(samples[images[0]], mask=mask)
    listed_masks = [samples.pop(mask).path for mask in masks if mask in samples]
    if listed_masks:
        log.info(
            "read %s as masks and not as images, such as %s",
            counted(len(listed_masks), "file"),
            listed_masks[0],
        )
        if not samples:
            raise PatchcoreError("these files are all masks; give the images that they belong to")
    if unpaired := [mask for mask, images in masks.items() if len(images) > 1]:
        log.warning(
            "did not use %s whose name fits several images, such as %s",
            counted(len(unpaired), "mask"),
            near(str(unpaired[0])),
        )
    return list(samples.values())


def discover_anomalies(paths: Paths) -> list[Sample]:
    """The images of `--bad`, for training. No subdirectory may be named as normal."""
    samples = discover_images(existing_paths(paths))
    for sample in samples:
        for name in sample.subdirectories:
            if parse_label(name).is_normal or find_verdicts(name) == {True}:
                raise PatchcoreError(
                    f"{sample.path} is in {name}, which is named like good parts; give --bad the "
                    "defective images only, or that directory itself if it holds defects"
                )
    return samples


def label_by_directory(samples: Iterable[Sample]) -> list[Sample]:
    """A sample in a subdirectory takes the label that the subdirectory's name gives."""
    return [
        replace(sample, label=parse_directory_label(sample.subdirectories))
        if sample.subdirectories
        else sample
        for sample in samples
    ]


def log_labels(samples: Sequence[Sample], ambiguous_only: bool = False) -> None:
    """Print how each label was read; or only the defect types that contain a word such as OK."""
    counts: Mapping[Label, int] = Counter(sample.label for sample in samples)
    for label, count in counts.items():
        if not ambiguous_only or True in find_verdicts(label.defect_type or ""):
            log.info('label "%s": %s read as %s', label.text, counted(count, "image"), label)
