"""The queue of completed writes, each of which gets exactly one result."""

import logging
import time
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Literal

from patchcore_cli.files import Version
from patchcore_cli.service.journal import Entry
from patchcore_cli.service.snapshot import Snapshot

log = logging.getLogger(__name__)

# Multiples of the settle time: for a video, and for a file that is sparse or cannot be decoded.
VIDEO_DELAY = 10
INCOMPLETE_DELAY = 30
# Beyond this, content stays on disk until it is scored. Files that a scan found may use half.
MAX_BUFFERED_BYTES = 2**29
UNFILLED_TAIL = bytes(64)

Outcome = Literal["current", "replaced", "lost"]


@dataclass(eq=False)
class Write:
    name: str
    timestamp_ns: int
    """The wall clock time of completion, which orders the output."""
    updated_at: float
    """The monotonic time from which the settle time counts."""
    has_event: bool
    """An event reported the write. Otherwise it was inferred from a change of the file."""
    snapshot: Snapshot | None = None
    previous: "Write | None" = None
    """The write before it under the same name, until it is known whether this one extends it."""
    is_replaced: bool = False
    """The file was overwritten or removed, so only the snapshot remains."""
    is_complete: bool = False
    """The snapshot is of a closed file, or of one that did not change for the settle time."""
    is_undecodable: bool = False

    @property
    def is_independent_of_file(self) -> bool:
        """Whether the result holds even if a writer has opened the file again."""
        if self.is_replaced:
            return True
        if not (self.snapshot and self.snapshot.has_content and self.is_complete):
            return False
        is_unfilled = self.snapshot.is_sparse or self.snapshot.data.endswith(UNFILLED_TAIL)
        return not (is_unfilled or self.is_undecodable)


class WriteQueue:
    def __init__(self, entries: dict[str, Entry], settle: float) -> None:
        self.entries = entries
        """The files whose last write has had its result."""
        self.latest: dict[str, Write] = {}
        """For each existing file, its last write, if that awaits a result."""
        self.unsaved_names: set[str] = set()
        self._settle = settle
        self._writes: dict[Write, None] = {}
        self._buffered_bytes = 0

    def get_version(self, name: str) -> Version | None:
        """Return the last version of the file that was read."""
        source = self.latest[name].snapshot if name in self.latest else self.entries.get(name)
        return source.version if source else None

    def get_last_snapshot(self, name: str) -> Snapshot | None:
        write = self.latest.get(name)
        return (write.previous or write).snapshot if write else None

    def set_entry(self, name: str, entry: Entry | None) -> None:
        if entry is not None:
            self.entries[name] = entry
        elif self.entries.pop(name, None) is None:
            return
        self.unsaved_names.add(name)

    def add_write(self, name: str, timestamp_ns: int, has_event: bool) -> Write:
        if name in self.latest and self.latest[name].snapshot is None:
            self._mark_replaced(self.latest.pop(name))
        write = Write(name, timestamp_ns, time.monotonic(), has_event)
        write.previous = self.latest.get(name)
        if write.previous:  # The order under one name does not depend on clocks.
            write.timestamp_ns = max(timestamp_ns, write.previous.timestamp_ns)
        self.latest[name] = write
        self._writes[write] = None
        return write

    def remove_file(self, name: str) -> None:
        self.set_entry(name, None)
        if write := self.latest.pop(name, None):
            if write.snapshot and write.snapshot.size and not write.is_complete:
                # Polling cannot tell this from a rename, after which the new name gets the result.
                log.warning("%s disappeared before it had settled, and gets no line", name)
                self._discard_write(write)
            else:
                self._mark_replaced(write)

    def rename_file(self, old_name: str, new_name: str) -> None:
        self.set_entry(new_name, self.entries.get(old_name))
        self.set_entry(old_name, None)
        if write := self.latest.pop(old_name, None):
            self.latest[new_name] = write
            write.name = new_name
            if write.previous:
                write.previous.name = new_name

    def add_snapshot(self, name: str, snapshot: Snapshot, has_attribute_event: bool) -> None:
        """Record a file's content, as a new write unless only its attributes have changed."""
        write = self.latest.get(name)
        entry = self.entries.get(name)
        if write is None and entry and _has_same_content(entry, snapshot):
            if has_attribute_event or entry.version[1] == snapshot.version[1]:
                self.set_entry(name, replace(entry, version=snapshot.version))
                return
        elif write and write.snapshot and _has_same_content(write.snapshot, snapshot):
            if snapshot.is_video and write.snapshot.version[1] != snapshot.version[1]:
                write.updated_at = time.monotonic()
            if has_attribute_event or not _is_rewritten(write.snapshot, snapshot):
                self._set_snapshot(write, snapshot)
                return
        if write is None or write.snapshot:
            write = self.add_write(
                name, min(time.time_ns(), max(snapshot.version[1:])), has_event=False
            )
        previous = write.previous
        write.previous = None
        self._set_snapshot(write, snapshot)
        # The same version twice means that one of the two writes went to a file that is gone.
        if previous and previous.snapshot:
            is_same = _has_same_version(previous.snapshot, snapshot)
            if snapshot.extends_previous or (is_same and not previous.has_event):
                self._discard_write(previous)
                return
            if is_same:
                self._set_snapshot(previous, None)
            self._mark_replaced(previous)
        elif entry and _has_same_version(entry, snapshot):
            self._set_snapshot(write, None)
            self._mark_replaced(self.latest.pop(name))

    def mark_unchanged(self, name: str) -> None:
        """Record that the file still has the version that was read."""
        if (write := self.latest.get(name)) and write.snapshot and self._has_settled(write):
            write.is_complete = True

    def mark_reopened(self, name: str) -> None:
        """Record that a writer is changing the file, so that an unread write of it is lost."""
        if (write := self.latest.get(name)) and not write.snapshot and self._has_settled(write):
            self._mark_replaced(self.latest.pop(name))

    def get_due_writes(self) -> list[Write]:
        return sorted(filter(self._is_due, self._writes), key=attrgetter("timestamp_ns"))

    def flush_replaced_writes(self) -> list[Write]:
        """Return the writes that are not the last under their name."""
        for write in self.latest.values():
            self._release_previous(write)
        writes = (write for write in self._writes if write.is_replaced)
        return sorted(writes, key=attrgetter("timestamp_ns"))

    def finish_write(self, write: Write, is_decodable: bool, is_current: bool) -> Outcome | None:
        """Dequeue a scored write. Return None if it gets no result now.

        `is_current` says that the file is still as it was last read.
        """
        snapshot = write.snapshot
        if write not in self._writes:
            return None
        if snapshot and not write.is_replaced:
            write.is_undecodable = not is_decodable
            if not (self._is_due(write) and (is_current or write.is_independent_of_file)):
                return None
            self._discard_write(self.latest.pop(write.name))
            self.set_entry(write.name, Entry(snapshot.version, snapshot.digest))
            return "current"
        self._discard_write(write)
        if snapshot and not is_decodable and not (write.has_event or snapshot.is_closed):
            is_partial = snapshot.has_content or not write.is_complete
            return None if is_partial else "lost"  # A partial read is part of the next write.
        is_usable = snapshot and snapshot.has_content and not snapshot.is_sparse
        return "replaced" if is_usable and write.is_complete else "lost"

    def _is_due(self, write: Write) -> bool:
        if not write.is_replaced and (
            self.latest.get(write.name) is not write or not write.snapshot
        ):
            return False
        return self._has_settled(write)

    def _has_settled(self, write: Write) -> bool:
        delay = 1
        if write.snapshot and not write.is_replaced:
            if write.is_undecodable or write.snapshot.is_sparse:
                delay = INCOMPLETE_DELAY
            elif write.snapshot.is_video:
                delay = VIDEO_DELAY
        return time.monotonic() >= write.updated_at + delay * self._settle

    def _release_previous(self, write: Write) -> None:
        if write.previous:
            self._mark_replaced(write.previous)
            write.previous = None

    def _mark_replaced(self, write: Write) -> None:
        self._release_previous(write)
        write.is_replaced = True
        if write.snapshot and not write.snapshot.size and not write.has_event:
            self._discard_write(write)  # The file was created, but nothing was written.

    def _set_snapshot(self, write: Write, snapshot: Snapshot | None) -> None:
        self._buffered_bytes -= len(write.snapshot.data) if write.snapshot else 0
        if snapshot:
            limit = MAX_BUFFERED_BYTES if write.has_event else MAX_BUFFERED_BYTES // 2
            if self._buffered_bytes + len(snapshot.data) > limit:
                snapshot = snapshot.drop_content()
            self._buffered_bytes += len(snapshot.data)
            write.is_complete |= write.has_event or snapshot.is_closed
        write.snapshot = snapshot

    def _discard_write(self, write: Write) -> None:
        if write in self._writes:
            del self._writes[write]
            self._set_snapshot(write, None)


def _has_same_content(known: Entry | Snapshot, snapshot: Snapshot) -> bool:
    return (known.version[0], known.digest) == (snapshot.size, snapshot.digest)


def _is_rewritten(previous: Snapshot, snapshot: Snapshot) -> bool:
    """A write sets both times alike, whereas a copy that preserves the time sets them apart."""
    _, modified_ns, changed_ns = snapshot.version
    is_written = previous.version[1] != modified_ns == changed_ns
    return is_written and previous.is_closed and snapshot.has_content


def _has_same_version(known: Entry | Snapshot, snapshot: Snapshot) -> bool:
    return (known.version, known.digest) == (snapshot.version, snapshot.digest)
