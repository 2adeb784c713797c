"""Select the normal images to train on, and refuse those whose names or masks mark a defect."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from patchcore_cli.data.discovery import Sample, discover_images
from patchcore_cli.data.labels import NORMAL, find_verdicts, parse_label, split_words
from patchcore_cli.data.layouts import find_training_directory, list_subdirectories
from patchcore_cli.errors import PatchcoreError
from patchcore_cli.images.decode import read_mask
from patchcore_cli.images.find import Paths, existing_paths, expand
from patchcore_cli.text import counted, near

log = logging.getLogger(__name__)

TEST_WORDS = {"test", "tests", "testing"}
MAX_LISTED_DIRECTORIES = 40


def resolve_training_sources(data: Paths) -> list[Path]:
    """The files and directories to train on. A data set is replaced by its normal split."""
    sources = existing_paths(data)
    if not sources:
        raise PatchcoreError("give good images, or a directory of them, with --data")
    return [find_training_directory(source) or source for source in sources]


def discover_training_images(
    data: Paths, keep: Iterable[str] = (), excluded: Iterable[Path] = ()
) -> list[Path]:
    """The images of `data` but those `excluded`. Those in `keep` may have any name."""
    sources = resolve_training_sources(data)
    excluded_paths = {path.resolve() for path in excluded}
    samples = [
        replace(sample, mask=None)
        if sample.mask and sample.mask.resolve() in excluded_paths
        else sample
        for sample in discover_images(sources, NORMAL)
        if not (excluded_paths and sample.path.resolve() in excluded_paths)
    ]
    if not samples:
        raise PatchcoreError("no good image is left; give --data other images than --bad")
    paths = [sample.path for sample in samples]
    _log_directory_counts(paths)
    verified = {os.path.abspath(path) for path in expand(keep)}
    checked = {path for path in paths if os.path.abspath(path) not in verified}
    file_set = set(paths).intersection(sources)
    files = sorted(file_set)
    _check_directories([s for s in samples if s.path not in file_set], checked, "--keep")
    if len(sources) > 1:
        parent = get_common_directory(sources)
        # Naming all that a directory holds, as a shell's * does, is the same as naming it.
        named = {os.path.abspath(source) for source in sources}
        is_complete = all(str(child) in named for child in list_subdirectories(parent))
        _check_names(parent, paths, checked, allow_unnamed=not is_complete)
        _check_names(get_common_directory(files or sources), files, checked)
    _check_masks([sample for sample in samples if sample.path in checked], "--keep")
    return paths


def discover_added_images(sources: Sequence[Path], force: bool) -> list[Path]:
    """The normal images of an update. One that the user names by itself may have any name."""
    samples = discover_images(sources, NORMAL)
    paths = [sample.path for sample in samples]
    if not force:
        source_set = set(sources)
        in_directories = [sample for sample in samples if sample.path not in source_set]
        _check_directories(in_directories, set(paths), "--force")
        _check_masks(in_directories, "--force")
    return paths


def get_common_directory(paths: Iterable[Path]) -> Path:
    """The deepest directory that holds all the `paths`, or those on the first one's drive."""
    directories = [Path(os.path.abspath(path if path.is_dir() else path.parent)) for path in paths]
    anchor = directories[0].anchor
    return Path(os.path.commonpath([path for path in directories if path.anchor == anchor]))


def _log_directory_counts(paths: Sequence[Path]) -> None:
    """One line for each directory. The deepest level is merged while there are too many lines."""
    directories = [Path(os.path.abspath(path)).parent.parts for path in paths]
    root_depth = len(get_common_directory(paths).parts)
    for depth in range(max(map(len, directories)), root_depth - 1, -1):
        counts = Counter(parts[:depth] for parts in directories)
        if len(counts) <= MAX_LISTED_DIRECTORIES:
            break
    for parts, count in counts.items():
        log.info("%s: %s", near(str(Path(*parts))), counted(count, "training image"))


def _check_directories(samples: Iterable[Sample], checked: Collection[Path], option: str) -> None:
    """Check the names in each directory that the user gave."""
    paths_by_source: dict[Path, list[Path]] = {}
    for sample in samples:
        source = sample.path.parents[len(sample.subdirectories)]
        paths_by_source.setdefault(source, []).append(sample.path)
    for source, paths in paths_by_source.items():
        _check_names(source, paths, checked, option=option)


def _check_masks(samples: Iterable[Sample], option: str) -> None:
    for sample in samples:
        if sample.mask and read_mask(sample.mask).any():
            raise PatchcoreError(
                f"{sample.path} has the defect mask {near(str(sample.mask))}; give the good images "
                f"only, or confirm the others as good with {option}"
            )


def _check_names(
    root: Path,
    paths: Sequence[Path],
    checked: Collection[Path],
    allow_unnamed: bool = False,
    option: str = "--keep",
) -> None:
    """Refuse a `checked` image that is named as anomalous, or whose name ranks below another's.

    With `allow_unnamed`, only an image that is named as anomalous is refused.
    """
    absolute_root = Path(os.path.abspath(root))
    names = {path: _list_names(path, absolute_root) for path in paths}
    # A word in every name of one depth, such as the product's, does not sort the images.
    shared: dict[int, set[str]] = {}
    for path_names in names.values():
        for depth, words in path_names.items():
            shared[depth] = shared.get(depth, set(words)) & set(words)
    ranks = {}
    for path, path_names in names.items():
        rank, depth = _rank_names(path_names, shared)
        is_file = depth < 0
        ranks[path] = rank, path if is_file else path.parents[len(path_names) - 2 - depth]
    best_rank, best_location = max(ranks.values(), default=(0, root), key=lambda pair: pair[0])
    for path, (rank, location) in ranks.items():
        is_exempt = allow_unnamed or (
            location == path and parse_label(absolute_root.name).is_normal
        )
        if path in checked and (rank < 0 or (rank < best_rank and not is_exempt)):
            cause = "is named like test images or defects"
            if rank >= 0 and best_rank == 2:
                cause = f"is not named as good, though {best_location} is"
            elif rank >= 0:
                cause = f"and {best_location} are named like different labels"
            has_example = best_rank == 2 or (best_rank == 0 and best_location.is_dir())
            raise PatchcoreError(
                f"{location} {cause}; give the good images only"
                f"{f', such as {best_location}' if has_example else ''}, or confirm the others as "
                f"good with {option}"
            )


def _list_names(path: Path, root: Path) -> dict[int, list[str]]:
    """The words of each directory below `root` by its depth from 0, and of the stem at -1."""
    directory = Path(os.path.abspath(path)).parent
    directories = directory.relative_to(root).parts if directory.is_relative_to(root) else ()
    return dict(enumerate(map(split_words, directories))) | {-1: split_words(path.stem)}


def _rank_names(names: dict[int, list[str]], shared: dict[int, set[str]]) -> tuple[int, int]:
    """The rank of the names as a normal label, and the depth of the name that decides it.

    The rank is -1 for anomalous, 0 for no verdict, 1 for a normal word among other words, and 2 for
    a name that is normal as a whole.
    """
    ranks = {}
    for depth, words in names.items():
        distinctive = " ".join(
            word for word in words if word not in shared[depth] or parse_label(word).is_normal
        )
        text = distinctive if depth < 0 else " ".join(words)
        label = parse_label(text)
        is_anomalous = False in find_verdicts(text) or not (label.is_normal or label.is_inferred)
        if is_anomalous or (depth >= 0 and TEST_WORDS.intersection(words)):
            return -1, depth
        is_normal = parse_label(distinctive).is_normal or label.is_normal
        ranks[depth] = 2 if is_normal else len(find_verdicts(text))
    # Of equal ranks, the deepest directory is named.
    depth = max(ranks, key=lambda depth: (ranks[depth], depth))
    return ranks[depth], depth
