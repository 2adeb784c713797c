"""Scan the watched directory tree, and keep an inotify watch on each of its directories."""

import logging
import os
import sys
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from patchcore_cli.errors import first_line
from patchcore_cli.images.find import is_hidden

if TYPE_CHECKING:
    from patchcore_cli.service.inotify import Event, Inotify

log = logging.getLogger(__name__)


class DirectoryTree:
    """All names are paths relative to `root`, whose own name is the empty string."""

    def __init__(self, root: Path, excluded_directories: Collection[Path]) -> None:
        self.root = root
        self.unlisted_directories: set[str] = set()
        """The names of the directories whose last listing failed."""
        self._excluded_directories = excluded_directories
        self._logged_keys: set[object] = set()
        self._inotify: Inotify | None = None
        if sys.platform == "linux":
            from patchcore_cli.service import inotify

            try:
                self._inotify = inotify.Inotify()
            except OSError as error:
                self._log_polling(root, error)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def wait_for_events(self, timeout: float) -> None:
        if self._inotify:
            self._inotify.wait_for_events(timeout)
        else:
            time.sleep(timeout)

    def read_events(self) -> Iterator["Event"]:
        return self._inotify.read_events() if self._inotify else iter(())

    def log_once(self, key: object, message: str, level: int = logging.WARNING) -> None:
        if key not in self._logged_keys:
            self._logged_keys.add(key)
            log.log(level, "%s", message)

    def scan_files(self, directory: str = "") -> Iterator[str]:
        """Yield the files below `directory`. Follow symbolic links, but enter no target twice."""
        stack = [directory]
        visited: set[Path] = set()
        listed: set[str] = set()
        while stack:
            name = stack.pop()
            # The watch comes before the listing, so that no file arrives unseen between the two.
            if not (self._should_enter(name, visited) and self._add_watch(name)):
                continue
            listed.add(name)
            for entry in self._list_directory(name):
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    stack.append(os.path.join(name, entry.name))
                else:
                    yield os.path.join(name, entry.name)
        if not directory:
            self.unlisted_directories &= listed
            for name in self._inotify.get_watched_names() if self._inotify else ():
                if self._inotify and name not in listed and not os.path.isdir(self.root / name):
                    self._inotify.remove_watch(name)

    def _should_enter(self, name: str, visited: set[Path]) -> bool:
        path = self.root / name
        target = Path(os.path.realpath(path))
        if any(map(target.is_relative_to, self._excluded_directories)):
            return False
        if name and is_hidden(path.name):
            self.log_once(path, f"skipping the hidden directory {path}", logging.INFO)
            return False
        if target in self.root.parents:
            self.log_once(path, f"skipping {path}: it links to a parent of {self.root}")
            return False
        is_alias = (
            target != path
            and target.is_relative_to(self.root)
            and not any(map(is_hidden, target.relative_to(self.root).parts))
        )
        if is_alias or target in visited:
            return False
        visited.add(target)
        return True

    def _add_watch(self, name: str) -> bool:
        try:
            return self._inotify.add_watch(self.root / name, name) if self._inotify else True
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return True  # The listing reports it.
        except OSError as error:
            self._log_polling(self.root / name, error)
            return True

    def _list_directory(self, name: str) -> list[os.DirEntry[str]]:
        try:
            entries = sorted(os.scandir(self.root / name), key=lambda entry: entry.name)
        except OSError as error:
            if name and isinstance(error, FileNotFoundError):
                return []
            if name not in self.unlisted_directories:
                log.warning("cannot list %s (%s); retrying", self.root / name, first_line(error))
            self.unlisted_directories.add(name)
            return []
        self.unlisted_directories.discard(name)
        return entries

    def _log_polling(self, path: Path, error: OSError) -> None:
        self.log_once(
            error.errno,
            f"inotify is unavailable for {path} ({first_line(error)}); polling instead, "
            "which misses a file that is overwritten between two scans",
        )
