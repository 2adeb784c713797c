"""Read Linux's file system events synchronously.

watchdog's `Observer` delivers events later, from other threads. A read of a file can be validated
only if every event up to that read is at hand, so this uses watchdog's system call bindings.
"""

import ctypes
import errno
import os
import select
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from watchdog.observers import inotify_c
from watchdog.observers.inotify_c import InotifyConstants as Flags

EventType = Literal["created", "modified", "closed", "attributes", "removed", "moved", "overflow"]

EVENT_TYPES: dict[int, EventType] = {
    Flags.IN_CREATE: "created",
    Flags.IN_MODIFY: "modified",
    Flags.IN_CLOSE_WRITE: "closed",
    Flags.IN_ATTRIB: "attributes",
    Flags.IN_DELETE: "removed",
    Flags.IN_MOVED_FROM: "removed",
    Flags.IN_MOVED_TO: "moved",
}
SELF_EVENTS = Flags.IN_MOVE_SELF | Flags.IN_DELETE_SELF
EVENT_HEADER = struct.Struct("iIII")  # Watch descriptor, mask, cookie, length of the name.
MOVE_TIMEOUT = 0.02  # Seconds to wait for the second event of a rename.
LIMITS = {errno.EMFILE: "max_user_instances", errno.ENOSPC: "max_user_watches"}


@dataclass(frozen=True)
class Event:
    type: EventType
    name: str
    """The path relative to the root directory."""
    is_directory: bool = False
    old_name: str | None = None
    """For `moved`, the previous name, if that was in a watched directory."""


class Inotify:
    def __init__(self) -> None:
        self._descriptor = _check_result(inotify_c.inotify_init())
        os.set_blocking(self._descriptor, False)
        self._names: dict[int, str] = {}
        self._watches: dict[str, int] = {}

    def close(self) -> None:
        os.close(self._descriptor)

    def add_watch(self, path: Path, name: str) -> bool:
        """Return false if the directory is already watched under another name."""
        mask = sum(EVENT_TYPES) | SELF_EVENTS | Flags.IN_ONLYDIR
        watch = _check_result(
            inotify_c.inotify_add_watch(self._descriptor, os.fsencode(path), mask)
        )
        if self._names.setdefault(watch, name) != name:
            return False
        if self._watches.get(name, watch) != watch:
            self.remove_watch(name)
        self._watches[name] = watch
        return True

    def remove_watch(self, name: str) -> None:
        """Events that are already queued for the directory are still delivered."""
        watch = inotify_c.WatchDescriptor(self._watches.pop(name))
        inotify_c.inotify_rm_watch(self._descriptor, watch)

    def get_watched_names(self) -> list[str]:
        return list(self._watches)

    def wait_for_events(self, timeout: float) -> None:
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        poller.poll(1000 * timeout)

    def read_events(self) -> Iterator[Event]:
        """Yield all queued events, with the two events of a rename as one."""
        records = list(self._read_records())
        if records and records[-1][1] & Flags.IN_MOVED_FROM:
            self.wait_for_events(MOVE_TIMEOUT)
            records += self._read_records()
        paired_cookies = {cookie for watch, mask, cookie, _ in records if mask & Flags.IN_MOVED_TO}
        old_names: dict[int, str] = {}
        for watch, mask, cookie, base_name in records:
            if mask & Flags.IN_Q_OVERFLOW:
                self._move_watches("", None)
                yield Event("overflow", "")
            if watch not in self._names:
                continue
            directory = self._names[watch]
            if mask & Flags.IN_IGNORED:
                del self._names[watch]
                if self._watches.get(directory) == watch:
                    del self._watches[directory]
            elif not base_name:
                if mask & SELF_EVENTS and watch == self._watches.get(""):
                    self._move_watches("", None)
                    yield Event("removed", "", is_directory=True)
            elif mask & Flags.IN_MOVED_FROM and cookie in paired_cookies:
                old_names[cookie] = os.path.join(directory, base_name)
            else:
                name = os.path.join(directory, base_name)
                yield self._create_event(mask, name, old_names.get(cookie))

    def _create_event(self, mask: int, name: str, old_name: str | None) -> Event:
        event_type = EVENT_TYPES[mask & ~Flags.IN_ISDIR]
        is_directory = bool(mask & Flags.IN_ISDIR) or (old_name or name) in self._watches
        is_rmdir = mask == Flags.IN_DELETE | Flags.IN_ISDIR  # The kernel removes that watch.
        if is_directory and old_name is not None:
            self._move_watches(old_name, name)
        elif is_directory and event_type == "removed" and not is_rmdir:
            self._move_watches(name, None)
        return Event(event_type, name, is_directory, old_name)

    def _move_watches(self, old_name: str, new_name: str | None) -> None:
        """Rename the watches of a subtree, or remove them if `new_name` is None."""
        for name in [name for name in self._watches if Path(name).is_relative_to(old_name)]:
            watch = self._watches[name]
            if new_name is None:
                self.remove_watch(name)
                del self._names[watch]
            else:
                self._names[watch] = new_name + name.removeprefix(old_name)
                self._watches[self._names[watch]] = self._watches.pop(name)

    def _read_records(self) -> Iterator[tuple[int, int, int, str]]:
        with suppress(BlockingIOError):
            while buffer := os.read(self._descriptor, 2**16):
                offset = 0
                while offset < len(buffer):
                    watch, mask, cookie, length = EVENT_HEADER.unpack_from(buffer, offset)
                    offset += EVENT_HEADER.size + length
                    name = buffer[offset - length : offset].rstrip(b"\0")
                    yield watch, mask, cookie, os.fsdecode(name)


def _check_result(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        if code in LIMITS:
            raise OSError(code, f"the limit fs.inotify.{LIMITS[code]} is reached")
        raise OSError(code, os.strerror(code))
    return result
