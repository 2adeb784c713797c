"""Move scored files into the directory of their verdict.

The destination is written from the content that was scored, and the source is deleted afterwards.
A rename would also move whatever a writer puts into the file in the meantime.
"""

import itertools
import logging
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from patchcore_cli.errors import PatchcoreError, first_line
from patchcore_cli.files import open_regular
from patchcore_cli.service.inbox import Inbox
from patchcore_cli.service.snapshot import FileBusyError, Snapshot, read_snapshot

log = logging.getLogger(__name__)

VERDICTS = ("ok", "anomaly", "error")  # From the best to the worst.
DELETE = "delete"
RETRY_INTERVAL = 1.0  # Seconds between two attempts at the moves that failed.
MAX_RETRY_COUNT = 32  # Files in one attempt, so that new images are not delayed.


def create_verdict_directories(input_directory: Path, output_directory: Path) -> list[Path]:
    directories = [(output_directory / verdict).resolve() for verdict in VERDICTS]
    for directory in directories:
        if input_directory.resolve().is_relative_to(directory):
            raise PatchcoreError(f"images would move within {directory}; give another --move-to")
        directory.mkdir(parents=True, exist_ok=True)
    return directories


def remove_unfinished_copy(source: Path, target: Path) -> None:
    """Delete what an interrupted move left: a prefix of `source`, which is scored again."""
    with suppress(OSError):
        with open_regular(source) as source_file, open_regular(target) as target_file:
            while block := target_file.read(2**20):
                if block != source_file.read(len(block)):
                    return
        if not target.samefile(source):
            target.unlink()


class Sorter:
    def __init__(
        self, inbox: Inbox, input_directory: Path, output_directory: Path, key: str
    ) -> None:
        """`key` identifies the watcher, so that it reuses a partial copy that a crash left."""
        self._inbox = inbox
        self._input_directory = input_directory
        self._output_directory = output_directory
        self._partial_name = f".patchcore-{key}.partial"
        self._next_retry_at = 0.0
        self._retry_index = 0

    def move_file(
        self, name: str, snapshot: Snapshot, verdict: str, on_reserved: Callable[[Path], None]
    ) -> Path | None:
        """Return the new path, or None after a warning. A failed move is retried later."""
        try:
            return self._move_file(name, snapshot, verdict, on_reserved)
        except OSError as error:
            log.warning(
                "cannot move %s to %s: %s; retrying for as long as the file is unchanged",
                self._input_directory / name,
                self._output_directory / verdict,
                first_line(error),
            )
            self._inbox.set_pending_move(name, snapshot, verdict)
            return None

    def retry_failed_moves(self) -> None:
        if time.monotonic() < self._next_retry_at:
            return
        files = self._inbox.get_pending_moves()
        start = self._retry_index % max(1, len(files))
        for name, pending_move in (files[start:] + files[:start])[:MAX_RETRY_COUNT]:
            try:
                self._retry_move(name, pending_move)
            except (OSError, FileBusyError):
                self._retry_index += 1  # A file that always fails must not block the others.
                break
        self._next_retry_at = time.monotonic() + RETRY_INTERVAL

    def _retry_move(self, name: str, pending_move: str) -> None:
        source = self._input_directory / name
        snapshot = read_snapshot(source)
        if snapshot is None or not self._is_unchanged(name, snapshot):
            return
        if pending_move == DELETE:
            self._delete_source(name, snapshot)
        elif target := self._move_file(name, snapshot, pending_move, lambda _: None):
            log.info("moved %s to %s", source, target)

    def _is_unchanged(self, name: str, snapshot: Snapshot) -> bool:
        with self._inbox.lock_file(name, snapshot) as is_unchanged:
            return is_unchanged

    def _move_file(
        self, name: str, snapshot: Snapshot, verdict: str, on_reserved: Callable[[Path], None]
    ) -> Path | None:
        source = self._input_directory / name
        target = self._output_directory / verdict / name
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(self._partial_name)
        # An unreadable file cannot be copied, so it is renamed.
        is_renamed = verdict == "error" and not snapshot.is_readable
        try:
            if not is_renamed:
                _write_copy(source, snapshot, partial)
            if not snapshot.has_content and not self._is_unchanged(name, snapshot):
                log.warning("%s changed after it was scored, and is not moved", source)
                return None
            target = _reserve_path(target)
            try:
                on_reserved(target)
                if is_renamed:
                    shutil.move(source, target)
                else:
                    partial.replace(target)
            except OSError:
                target.unlink()
                raise
        finally:
            with suppress(OSError):
                partial.unlink()
        self._inbox.set_pending_move(name, snapshot, DELETE)
        try:
            self._delete_source(name, snapshot)
        except OSError as error:
            log.warning("copied %s, but cannot delete it: %s; retrying", source, first_line(error))
        return target

    def _delete_source(self, name: str, snapshot: Snapshot) -> None:
        with self._inbox.lock_file(name, snapshot) as is_unchanged:
            if is_unchanged:
                (self._input_directory / name).unlink(missing_ok=True)


def _write_copy(source: Path, snapshot: Snapshot, target: Path) -> None:
    with target.open("wb") as file:
        if snapshot.has_content:
            file.write(snapshot.data)
        else:
            with open_regular(source) as source_file:
                shutil.copyfileobj(source_file, file)
        file.flush()
        os.fsync(file.fileno())  # The source is deleted next.
    with suppress(OSError):  # The source may be gone, and not every file system has modes.
        shutil.copystat(source, target)
    with suppress(OSError):
        os.utime(target, ns=(time.time_ns(), snapshot.version[1]))


def _reserve_path(requested: Path) -> Path:
    """Create an empty file with that name, or with that name and the first free number."""
    numbered = (requested.with_stem(f"{requested.stem}-{number}") for number in itertools.count(2))
    for path in itertools.chain([requested], numbered):
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    return path
