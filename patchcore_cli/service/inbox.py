"""Detect each completed write in a watched directory, and read it before the next one starts.

A thread of its own does this, so that scoring does not delay it. inotify events count the writes.
Periodic scans find what sends no event, such as a write from another machine to a network share.
"""

import logging
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from patchcore_cli.files import Version
from patchcore_cli.images.find import is_hidden, is_image
from patchcore_cli.service.journal import Entry
from patchcore_cli.service.snapshot import (
    FileBusyError,
    Snapshot,
    get_version,
    is_open_for_writing,
    read_snapshot,
)
from patchcore_cli.service.tree import DirectoryTree
from patchcore_cli.service.writes import Outcome, Write, WriteQueue

if TYPE_CHECKING:
    from patchcore_cli.service.inotify import Event

log = logging.getLogger(__name__)

TEMPORARY_NAME = re.compile(
    r"^[.~]|~$|\.(te?mp|part|partial)(\.\w+)?$|\.(filepart|crdownload|download|swp|lock|bak)$", re.I
)
RETRY_INTERVAL = 0.01  # Seconds between two attempts to read a file that is open for writing.
MIN_SCAN_INTERVAL = 0.1  # Seconds.
SCAN_INTERVAL_FACTOR = 20  # The interval is at least this multiple of the duration of a scan.
SCAN_STEP = 50  # Files scanned between two reads of the events.
OPEN_DELAY = 200  # Multiples of the settle time until an open file is reported.


@dataclass(frozen=True)
class Job:
    """A write, with its name and snapshot as they were when it was handed out for scoring."""

    write: Write
    name: str
    snapshot: Snapshot | None


class Inbox:
    def __init__(self, tree: DirectoryTree, entries: dict[str, Entry], settle: float) -> None:
        self._tree = tree
        self._queue = WriteQueue(entries, settle)
        self._settle = settle
        self._lock = threading.Lock()
        self._thread: Future[None] = Future()
        self._unread: OrderedDict[str, None] = OrderedDict()
        """The files to read next."""
        self._busy: dict[str, float] = {}
        """The files to retry, each with the time of its last change."""
        self._modified: set[str] = set()
        """The files with a modification event and no close event since."""
        self._attributes_changed: set[str] = set()
        self._skipped: dict[str, tuple[Version | None, float]] = {}
        """The files that are not scored, each with the time at which that was decided."""
        self._event_names: set[str] = set()
        """The files with an event since the last read began."""
        self._next_scan_at = 0.0

    @contextmanager
    def run_in_background(self) -> Iterator[None]:
        for _ in self._scan_tree():
            pass
        stop = threading.Event()
        with ThreadPoolExecutor(1) as executor:
            self._thread = executor.submit(self._run_loop, stop)
            try:
                yield
            finally:
                stop.set()

    def get_jobs(self, max_count: int) -> list[Job]:
        if self._thread.done():
            self._thread.result()
        with self._lock:
            self._process_events()
            writes = self._queue.get_due_writes()
            ready = (w for w in writes if w.is_independent_of_file or self._is_current(w.name))
            return [Job(write, write.name, write.snapshot) for write in islice(ready, max_count)]

    def get_replaced_jobs(self) -> list[Job]:
        """Return the writes that a restart could not find again, whether or not they are due."""
        with self._lock:
            self._process_events()
            for name in self._modified & self._queue.latest.keys():
                self._queue.remove_file(name)
            writes = self._queue.flush_replaced_writes()
            return [Job(write, write.name, write.snapshot) for write in writes]

    def finish_job(self, job: Job, is_decodable: bool) -> Outcome | None:
        """Return None if the result is not to be printed. The write may be handed out again."""
        with self._lock:
            self._process_events()
            write = job.write
            if write.snapshot is not job.snapshot or write.name != job.name:
                return None
            is_current = not write.is_replaced and self._is_current(job.name)
            outcome = self._queue.finish_write(write, is_decodable, is_current)
            is_known = job.name in self._queue.entries or job.name in self._queue.latest
            is_other_file = job.name and not (
                job.snapshot or is_known or is_image(self._tree.root / job.name)
            )
            return None if is_other_file else outcome

    @contextmanager
    def lock_file(self, name: str, snapshot: Snapshot) -> Iterator[bool]:
        """Yield whether the file has had its result, and still has the content of `snapshot`."""
        with self._lock:
            self._process_events()
            if not self._is_current(name):
                self._read_file(name)
            entry = self._queue.entries.get(name)
            yield bool(
                entry
                and (entry.version[0], entry.digest) == (snapshot.size, snapshot.digest)
                and name not in self._queue.latest
                and not is_open_for_writing(self._tree.root / name)
                and self._is_current(name)
            )
            if get_version(self._tree.root / name) is None:
                self._queue.set_entry(name, None)

    def set_pending_move(self, name: str, snapshot: Snapshot, pending_move: str) -> None:
        with self._lock:
            if (entry := self._queue.entries.get(name)) and entry.digest == snapshot.digest:
                self._queue.set_entry(name, replace(entry, pending_move=pending_move))

    def get_pending_moves(self) -> list[tuple[str, str]]:
        """Return the name and `Entry.pending_move` of each file whose move is unfinished."""
        with self._lock:
            entries = self._queue.entries.items()
            return [(name, e.pending_move) for name, e in entries if e.pending_move]

    def pop_unsaved_entries(self, *more_names: str) -> dict[str, Entry | None]:
        with self._lock:
            names = self._queue.unsaved_names.union(more_names)
            self._queue.unsaved_names.clear()
            return {name: self._queue.entries.get(name) for name in names}

    def _run_loop(self, stop: threading.Event) -> None:
        scan: Iterator[bool] | None = None
        scan_duration = 0.0
        next_retry_at = 0.0
        while not stop.is_set():
            self._tree.wait_for_events(0 if self._unread or scan else RETRY_INTERVAL)
            with self._lock:
                self._process_events()
                if time.monotonic() >= next_retry_at:
                    for name in self._busy:
                        self._schedule_read(name, is_urgent=name in self._queue.latest)
                    next_retry_at = time.monotonic() + RETRY_INTERVAL * (1 + len(self._busy) / 10)
                if self._unread:
                    self._read_file(next(iter(self._unread)))
                if scan or time.monotonic() >= self._next_scan_at:
                    start = time.monotonic()
                    scan = scan or self._scan_tree()
                    is_finished = not next(scan, False)
                    scan_duration += time.monotonic() - start
                    if is_finished:
                        self._schedule_scan(scan_duration)
                        scan = None
                        scan_duration = 0.0

    def _schedule_scan(self, last_duration: float) -> None:
        # No event reports that the root directory exists again.
        is_root_missing = "" in self._tree.unlisted_directories
        min_interval = RETRY_INTERVAL if is_root_missing else MIN_SCAN_INTERVAL
        interval = max(min_interval, SCAN_INTERVAL_FACTOR * last_duration)
        self._next_scan_at = time.monotonic() + interval

    def _schedule_read(self, name: str, is_urgent: bool = False) -> None:
        self._unread[name] = None
        if is_urgent:
            self._unread.move_to_end(name, last=False)

    def _is_current(self, name: str) -> bool:
        """Return whether the file is still as it was last read."""
        if name in self._busy or name in self._unread:
            return False
        if get_version(self._tree.root / name) != self._queue.get_version(name):
            self._schedule_read(name, is_urgent=True)
            return False
        self._queue.mark_unchanged(name)
        return True

    def _process_events(self) -> None:
        for event in self._tree.read_events():
            if not event.name:
                self._next_scan_at = 0.0
            if event.type == "overflow":
                # A lost write of the root directory stands for an unknown number of files.
                self._modified.clear()
                self._queue.add_write("", time.time_ns(), has_event=True)
                self._queue.remove_file("")
            elif event.is_directory:
                self._process_directory_event(event)
            else:
                self._process_file_event(event)

    def _process_directory_event(self, event: "Event") -> None:
        old_name = event.name if event.type == "removed" else event.old_name
        if old_name is not None:
            names = {*self._queue.latest, *self._queue.entries, *self._modified}
            prefix = os.path.join(old_name, "")
            for name in [name for name in names if name.startswith(prefix)]:
                if event.type == "removed":
                    self._process_file_event(replace(event, name=name))
                else:
                    self._move_file(name, os.path.join(event.name, name.removeprefix(prefix)))
        self._schedule_read(event.name, is_urgent=True)

    def _process_file_event(self, event: "Event") -> None:
        name = event.name
        self._event_names.add(name)
        if event.type == "modified":
            self._modified.add(name)
            self._busy[name] = time.monotonic()
            return
        if event.type == "moved":
            self._move_file(event.old_name, name)
        elif event.type == "removed":
            self._queue.remove_file(name)
        elif event.type == "attributes":
            self._attributes_changed.add(name)
        elif event.type == "closed" and name in self._modified:
            self._modified.remove(name)
            self._add_write(name)
        self._schedule_read(name, is_urgent=True)

    def _move_file(self, old_name: str | None, name: str) -> None:
        self._queue.remove_file(name)
        self._event_names.add(name)
        self._schedule_read(name, is_urgent=True)
        if old_name is None:
            self._add_write(name)
            return
        self._event_names.add(old_name)
        is_known = old_name in self._queue.latest or old_name in self._queue.entries
        if is_known and not _is_temporary(name):
            self._queue.rename_file(old_name, name)
        else:
            self._queue.remove_file(old_name)
            if old_name not in self._modified:  # Otherwise the close event completes the write.
                self._add_write(name)
        for names in (self._modified, self._attributes_changed):
            if old_name in names:
                names.remove(old_name)
                names.add(name)

    def _add_write(self, name: str) -> None:
        if not _is_temporary(name):
            self._queue.add_write(name, time.time_ns(), has_event=True)

    def _read_file(self, name: str) -> None:
        path = self._tree.root / name
        self._unread.pop(name, None)
        changed_at = self._busy.pop(name, time.monotonic())
        if os.path.isdir(path):
            self._queue.remove_file(name)
            for file_name in self._tree.scan_files(name):
                if self._has_new_version(file_name, get_version(self._tree.root / file_name)):
                    self._schedule_read(file_name)
            return
        version = get_version(path)
        is_skipped = _is_temporary(name) or not is_image(path)
        is_overdue = time.monotonic() > changed_at + OPEN_DELAY * self._settle
        self._event_names.clear()
        try:
            previous = self._queue.get_last_snapshot(name)
            assume_open = name in self._modified and not is_overdue
            snapshot = None if is_skipped else read_snapshot(path, previous, assume_open)
        except FileBusyError:
            self._busy[name] = changed_at
            if name in self._modified:
                self._queue.mark_reopened(name)
            if is_overdue:
                message = f"{path} is still open for writing; it is scored when it is closed"
                self._tree.log_once((name, changed_at), message)
            return
        # An event up to here means that what was read may belong to a later write.
        self._process_events()
        if name in self._event_names or get_version(path) != version:
            self._busy.setdefault(name, changed_at)
        elif snapshot:
            self._modified.discard(name)
            self._queue.add_snapshot(name, snapshot, name in self._attributes_changed)
            self._attributes_changed.discard(name)
        else:
            self._queue.remove_file(name)
            self._attributes_changed.discard(name)
            if version:
                self._skipped[name] = (version, time.monotonic())

    def _scan_tree(self) -> Iterator[bool]:
        """Schedule a read of each changed file, oldest first. Yield after every few files."""
        present: set[str] = set()
        changed: list[tuple[int, str]] = []
        for name in self._tree.scan_files():
            present.add(name)
            version = get_version(self._tree.root / name)
            if version and self._has_new_version(name, version):
                changed.append((max(version[1:]), name))
            if len(present) % SCAN_STEP == 0:
                yield True
        missing = self._queue.latest.keys() - present
        # A share that has disconnected looks empty, and its files will be back.
        if present and not self._tree.unlisted_directories:
            missing |= self._queue.entries.keys() - present
        for name in [*(name for _, name in sorted(changed)), *missing]:
            self._schedule_read(name)
        self._skipped = {name: self._skipped[name] for name in self._skipped.keys() & present}

    def _has_new_version(self, name: str, version: Version | None) -> bool:
        skipped_version, skipped_at = self._skipped.get(name, (None, 0.0))
        if version == skipped_version:
            if version and time.monotonic() > skipped_at + self._settle:
                self._log_skipped_file(self._tree.root / name)
                self._skipped[name] = (version, float("inf"))
            return False
        if version != self._queue.get_version(name):
            return True
        self._queue.mark_unchanged(name)
        return False

    def _log_skipped_file(self, path: Path) -> None:
        if _is_temporary(path.name) and is_image(path):
            log.warning("skipping %s until it is renamed: its name is hidden or temporary", path)
        else:
            message = f"skipping {path} and other files of its type that are not images"
            self._tree.log_once(path.suffix, message, logging.INFO)


def _is_temporary(name: str) -> bool:
    *directories, base_name = name.split(os.sep)
    return any(map(is_hidden, directories)) or bool(TEMPORARY_NAME.search(base_name))
