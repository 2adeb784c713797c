"""Recognize ground-truth masks among image files, and pair each with its image.

A name only proposes a pair. The content decides: a mask is piecewise constant; its image is not.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from functools import cache, lru_cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from patchcore_cli.data.labels import split_words
from patchcore_cli.errors import ImageError, PatchcoreError
from patchcore_cli.images.decode import read_image, read_mask
from patchcore_cli.images.find import is_image

GROUND_TRUTH = "ground_truth"
MASK_WORDS = {"mask", "masks", "gt", "groundtruth"}
MAX_EDGE_FRACTION = 0.25  # Of all pixels, with JPEG ringing and soft edges.
MIN_EDGE_RATIO = 4
MAX_CANDIDATE_COUNT = 64  # A more common name is matched only within its directory.
EDGE_KERNEL = np.ones((7, 7), np.uint8)


class _Content(NamedTuple):
    is_flat: bool
    """The file is piecewise constant."""
    edge_fraction: float
    """The fraction of pixels that differ from their left neighbor. 0 if it cannot be read."""


def pair_masks(paths: Set[Path]) -> dict[Path, list[Path]]:
    """Each mask among or near the absolute `paths`, with the images that it may belong to."""
    finder = _MaskFinder(paths)
    masks = [file for file in finder.files if finder.is_mask(file)]
    mask_set = set(masks)
    pairs = {}
    for mask in masks:
        groups = (
            [file for file in candidates if file not in mask_set]
            for candidates in finder.list_candidates(mask)
        )
        pairs[mask] = _select_closest(mask, next(filter(None, groups), []))
    return pairs


class _MaskFinder:
    """An index of file names. It decodes a file only if a name makes it a possible mask."""

    def __init__(self, paths: Set[Path]) -> None:
        keys = {key for path in paths for key in (path.stem, *_list_base_names(path))}
        nearby = _list_nearby_files({path.parent for path in paths})
        self.files = sorted(
            file
            for file in {*paths, *nearby}
            if not keys.isdisjoint(_list_image_stems(file)) and (file in paths or is_image(file))
        )
        self._index: dict[tuple[str, bool, object], list[Path]] = defaultdict(list)
        self._paths_by_directory: dict[Path, list[Path]] = defaultdict(list)
        for file in self.files:
            for scope in (file.parent, file.parent.name, None):
                self._index[file.stem, False, scope].append(file)
                for base_name in _list_base_names(file):
                    self._index[base_name, True, scope].append(file)
            if file in paths:
                self._paths_by_directory[file.parent].append(file)
        self._inspect_content = cache(_inspect_content)
        self._is_mask_directory = cache(self._check_mask_directory)

    def list_candidates(self, mask: Path) -> Iterator[list[Path]]:
        """Groups of files whose names fit `mask`, the best fit first."""
        scopes = (mask.parent.name, None)
        for is_base, scope, stem in product((False, True), scopes, _list_image_stems(mask)):
            files = self._index.get((stem, is_base, scope), [])
            if len(files) > MAX_CANDIDATE_COUNT:
                files = self._index.get((stem, is_base, mask.parent), [])[:MAX_CANDIDATE_COUNT]
            yield [file for file in files if file != mask and self._can_pair(mask, file)]

    def is_mask(self, file: Path) -> bool:
        candidates = [other for group in self.list_candidates(file) for other in group]
        if _is_ground_truth(file) and not all(map(_is_ground_truth, candidates)):
            return True
        is_named = _is_named_as_mask(file)
        if not (is_named or candidates) or not self._inspect_content(file).is_flat:
            return False
        return is_named or any(self._has_more_detail(other, file) for other in candidates)

    def _has_more_detail(self, image: Path, mask: Path) -> bool:
        """A binary image is flat too, but has many more edges than the mask beside it."""
        content = self._inspect_content(image)
        if not content.is_flat:
            return content.edge_fraction > 0
        min_edge_fraction = MIN_EDGE_RATIO * self._inspect_content(mask).edge_fraction
        return image.parent == mask.parent and content.edge_fraction > min_edge_fraction

    def _can_pair(self, mask: Path, image: Path) -> bool:
        """Many directories number their images alike, so a name alone pairs only neighbors."""
        is_neighbor = image.parent == mask.parent
        return is_neighbor or _is_named_as_mask(mask) or self._is_mask_directory(mask.parent)

    def _check_mask_directory(self, directory: Path) -> bool:
        paths = self._paths_by_directory[directory]
        is_flat = all(self._inspect_content(path).is_flat for path in paths)
        return is_flat and any(self._inspect_content(path).edge_fraction for path in paths)


def _is_ground_truth(file: Path) -> bool:
    return GROUND_TRUTH in file.parts[-4:-1]


def _list_nearby_files(directories: Iterable[Path]) -> Iterator[Path]:
    """The files beside the images, and those where the MVTec layout has their masks."""
    for directory in directories:
        roots = [parent / GROUND_TRUTH / directory.name for parent in directory.parents[:2]]
        for root in (directory, directory / GROUND_TRUTH, *roots):
            with suppress(OSError), os.scandir(root) as entries:
                yield from (root / entry.name for entry in entries if entry.is_file())


def _list_image_stems(mask: Path) -> list[str]:
    """The stems that its image may have: its own, or that without its last words or its first."""
    last_word = r"(\.\w{3,4})?[\W_]+[^\W_]+$|(?<=\d)[^\W\d_]+$"
    without_last = re.sub(last_word, "", mask.stem)
    without_first = re.sub(r"^[^\W_]+[\W_]+", "", mask.stem)
    stems = [mask.stem, without_last, without_first, re.sub(last_word, "", without_last)]
    return list(dict.fromkeys(stems))


def _list_base_names(image: Path) -> set[str]:
    """Its stem without a leading or a trailing word, such as 001 for img_001."""
    patterns = (r"^[^\W\d_]+[\W_]+", r"[\W_]+[^\W\d_]+$")
    return {re.sub(pattern, "", image.stem) for pattern in patterns} - {image.stem}


@lru_cache(maxsize=1)
def _is_named_as_mask(file: Path) -> bool:
    directories = ("".join(split_words(name)) for name in file.parts[-4:-1])
    return not MASK_WORDS.isdisjoint([*split_words(file.stem), *directories])


def _select_closest(mask: Path, images: Sequence[Path]) -> list[Path]:
    """Those whose directory has the most names in common with the mask's, such as the type."""
    distances = [len({*mask.parent.parts} ^ {*image.parent.parts}) for image in images]
    min_distance = min(distances, default=0)
    return [image for image, d in zip(images, distances, strict=True) if d == min_distance]


def _inspect_content(path: Path) -> _Content:
    try:
        gray = np.atleast_3d(read_image(path)).max(axis=2).astype(np.float32)
    except ImageError:
        with suppress(PatchcoreError):
            return _Content(
                True, float(np.diff(read_mask(path)).mean())
            )  # It has an alpha channel.
        return _Content(False, 0.0)
    is_edge = gray != np.roll(gray, 1, axis=1)
    edge_fraction = float(is_edge.mean())
    if edge_fraction > MAX_EDGE_FRACTION:
        return _Content(False, edge_fraction)
    # An object on a clipped background has few edges too, but has texture inside its outline.
    contrast = np.abs(gray - np.median(gray[::4, ::4]))
    peak = float(contrast.max())
    interior = cv2.erode((contrast > peak / 8).view(np.uint8), EDGE_KERNEL).view(bool)
    is_textured = interior & is_edge & (contrast < 0.94 * peak)
    return _Content(bool(is_textured.sum() <= interior.sum() / 4), edge_fraction)
