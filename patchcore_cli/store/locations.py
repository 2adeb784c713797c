"""Where the training images lie, in words that do not name the machine's own folders.

A stored path starts at the data set's folder. The way to that folder stays in this machine's cache.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from patchcore_cli.cache import cache_folder, path_key
from patchcore_cli.files import write_atomically
from patchcore_cli.images.video import locate


class Location(msgspec.Struct, frozen=True):
    path: str
    root: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]*$")] = ""
    """A hash of the folder that `path` starts from. Empty if `path` is absolute."""

    def find(self, *near: Path) -> str:
        """Where it was; or, if it has moved, in one of the `near` folders or the working one."""
        pointer = cache_folder() / "roots" / self.root
        known = [Path(os.fsdecode(pointer.read_bytes()))] if os.path.isfile(pointer) else []
        places = [os.path.abspath(root / self.path) for root in (*known, *near, Path())]
        found = (place for place in places if os.path.exists(locate(place)[0]))
        return next(found, places[0] if known else self.path)


def made_relative(locations: Iterable[Location], folder: Location) -> list[Location]:
    """`folder` is the one that was fitted from, and may be among the `locations`."""
    keys: dict[Path, str] = {}
    home, base = Path.home(), Path(folder.path)

    def relative(path: Path) -> Location:
        start = base if path.is_relative_to(base) else path.parent
        root = (start.parent.parent if start.parent.name.lower() == "train" else start).parent
        if path.is_relative_to(home) and home.is_relative_to(root):
            root = home
        if root not in keys:
            keys[root] = path_key(root)
            if not (pointer := cache_folder() / "roots" / keys[root]).exists():
                write_atomically(pointer, os.fsencode(root), durable=False)
        return Location(path.relative_to(root).as_posix(), keys[root])

    return [each if each.root else relative(Path(each.path)) for each in locations]
