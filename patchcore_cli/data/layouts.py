"""Where the common data set layouts keep their training and test images."""

from collections.abc import Sequence
from pathlib import Path

from patchcore_cli.data.labels import Label, parse_directory_label, parse_label, split_words
from patchcore_cli.images.find import is_hidden


def list_subdirectories(directory: Path) -> list[Path]:
    return sorted(child for child in directory.glob("*/") if not is_hidden(child.name))


def find_training_directory(directory: Path) -> Path | None:
    """`train/good` as in MVTec AD, or `OK` beside `NG/<type>` as in Real-IAD."""
    if is_real_iad(directory):
        return _select_normal(list_subdirectories(directory))[0]
    splits = [child for child in list_subdirectories(directory) if child.name.lower() == "train"]
    normal = _select_normal([child for split in splits for child in list_subdirectories(split)])
    return normal[0] if len(normal) == 1 else None


def find_test_directories(directory: Path) -> list[Path]:
    """Those that hold one subdirectory a label: `test`, `test_public`, or Real-IAD's category."""
    if is_real_iad(directory):
        return [directory]
    if (directory / "test").is_dir():
        return [directory / "test"]
    children = list_subdirectories(directory)
    return [child for child in children if is_test_split(child) and list_subdirectories(child)]


def is_test_split(directory: Path) -> bool:
    return split_words(directory.name)[:1] == ["test"]


def is_real_iad(directory: Path) -> bool:
    """Whether it holds only `OK`, and `NG` with a subdirectory for each defect type."""
    children = list_subdirectories(directory)
    labels = [parse_label(child.name) for child in children]
    anomalous = [child for child in children if child not in _select_normal(children)]
    has_two_verdicts = len(children) == 2 and not any(label.is_inferred for label in labels)
    return has_two_verdicts and len(anomalous) == 1 and bool(list_subdirectories(anomalous[0]))


def infer_label(path: Path) -> Label | None:
    """The label of a single image, if it lies in `test/<label>` or in Real-IAD's layout."""
    directory = path.absolute().parent
    if directory.parent.name in ("test", "test_public"):
        return parse_label(directory.name)
    for child in (directory, *directory.parents[:2]):
        if not parse_label(child.name).is_inferred and is_real_iad(child.parent):
            return parse_directory_label(directory.relative_to(child.parent).parts)
    return None


def _select_normal(directories: Sequence[Path]) -> list[Path]:
    return [directory for directory in directories if parse_label(directory.name).is_normal]
