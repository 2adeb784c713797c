"""Which files are images."""

import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from PIL import Image

from patchcore_cli.errors import PatchcoreError
from patchcore_cli.files import is_signed
from patchcore_cli.images.samples import STILL_MAGIC
from patchcore_cli.images.video import (
    VIDEO_MAGIC,
    get_media_type,
    has_video_suffix,
    is_video,
    locate,
)
from patchcore_cli.text import counted

log = logging.getLogger(__name__)

T = TypeVar("T")
Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# Some of these we cannot read. They are listed so that they are reported, not passed over.
IMAGE_SUFFIX = re.compile(
    r"\.(a?png|jpe?g|jpe|jfif|bmp|dib|tiff?|webp|p[bgpnfa]m|gif|jp2|j2k|avif|hei[cf]|jxl|exr|hdr"
    r"|tga|psd|dcm|raw|dng|cr[23]|nef|arw|orf|raf|rw2)$",
    re.IGNORECASE,
)
PICTURE_MAGIC = re.compile(STILL_MAGIC + b"|" + VIDEO_MAGIC, re.DOTALL)
OUR_OUTPUT = re.compile(r"(-[0-9a-f]{12}\.\w+|\.roi)\.png$")


def find_images(folder: Path) -> Iterator[Path]:
    """Every image under `folder` in name order, following links but entering no folder twice.

    A folder that cannot be listed comes last, for the reader to report.
    """
    seen = set()
    failures: list[OSError] = []
    others: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=failures.append, followlinks=True):
        real = Path(parent).resolve()
        if real in seen or real in folder.resolve().parents:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if not is_hidden(f))
        for path in (Path(parent, name) for name in sorted(names)):
            if path.name.startswith(("._", ".patchcore-")):
                continue
            if is_image(path):
                yield path
            elif not (path.name.startswith(".") or OUR_OUTPUT.search(path.name)):
                others.append(path)
    if others:
        log.info("passed over %s, such as %s", counted(len(others), "other file"), others[0])
    yield from (Path(failure.filename) for failure in failures)


def expand(sources: Iterable[T]) -> Iterator[T | Path]:
    """Replace each folder by its images. An empty folder stays, to be reported in its turn."""
    for source in sources:
        if isinstance(source, str | os.PathLike) and os.path.isdir(source):
            yield from list(find_images(Path(source))) or [source]
        else:
            yield source


def existing_paths(paths: Paths) -> list[Path]:
    """Each path once. One that does not exist may be a pattern, which no shell has expanded."""
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = os.fspath(given)
        matches = (
            [path] if os.path.lexists(locate(path)[0]) else sorted(glob.glob(path, recursive=True))
        )
        if not matches:
            raise PatchcoreError(f"no such file or folder: {path}")
        found += map(Path, matches)
    return list(dict.fromkeys(found))


def is_hidden(folder: str) -> bool:
    return folder.startswith((".", "__MACOSX", "@eaDir"))


def is_image(path: Path) -> bool:
    """Whether the content or the name is that of an image or video, readable or not."""
    try:
        if OUR_OUTPUT.search(path.name):
            return not is_signed(path, "picture")
        if IMAGE_SUFFIX.search(path.name) or get_media_type(path).startswith("image/"):
            return True
        if has_video_suffix(path) or _is_image_format(
            Image.registered_extensions().get(path.suffix.lower())
        ):
            return True
        if not os.path.isfile(path):
            return False
        with path.open("rb") as file:
            return bool(PICTURE_MAGIC.match(file.read(32))) or is_video(path) or _probe_image(path)
    except OSError:
        return True  # It may be one, so let the reader report it.


def _is_image_format(name: str | None) -> bool:
    """Pillow also registers document and data formats, such as PDF and HDF5."""
    return Image.MIME.get(name or "", "").startswith("image/")


def _probe_image(path: Path) -> bool:
    """Let Pillow parse the header. No pixels are decoded, so no external program starts."""
    formats = [name for name, (_, has_signature) in Image.OPEN.items() if has_signature]
    try:
        with Image.open(path, formats=list(filter(_is_image_format, formats))):
            return True
    except Exception:  # Parsers raise nearly anything on a file of another format.
        return False
