"""Read a file's content at a time when no process is writing it."""

import os
import re
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import xxhash

from patchcore_cli.files import Version, open_regular, version_of
from patchcore_cli.images.decode import MAX_FILE_BYTES
from patchcore_cli.images.video import is_video

TAIL_BYTES = 4096
# On these, a lease says nothing about writers: NFS and SMB refuse it unless the server has
# delegated the file, and FUSE grants it whatever the other side does.
REMOTE_FILE_SYSTEM = re.compile(r"nfs|cifs|smb|fuse(?!blk)|virtiofs")


class FileBusyError(Exception):
    """A process has the file open for writing, or changed it during the read."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    version: Version
    data: bytes = b""
    """The content, or only its tail. Empty if the file cannot be read."""
    digest: int = 0
    """Of the whole content of an image, and of the tail of a video."""
    is_readable: bool = False
    is_video: bool = False
    is_sparse: bool = False
    """The file has a hole, as one has that is preallocated and not yet filled."""
    is_closed: bool = False
    """The kernel confirmed that no process had the file open for writing."""
    extends_previous: bool = False
    """The content is that of the previous snapshot, with data appended or trailing zeros filled."""

    @property
    def size(self) -> int:
        return self.version[0]

    @property
    def has_content(self) -> bool:
        return not self.is_video and 0 < len(self.data) == self.size

    def drop_content(self) -> "Snapshot":
        return replace(self, data=self.data[-TAIL_BYTES:])


def get_version(path: Path) -> Version | None:
    """Like `version_of`, but a dangling symbolic link has a version too."""
    return version_of(path) or ((0, 0, 0) if os.path.islink(path) else None)


def read_snapshot(
    path: Path, previous: Snapshot | None = None, assume_open: bool = False
) -> Snapshot | None:
    """Return None if the file does not exist. Raises `FileBusyError`.

    `assume_open` decides whether the file has a writer if the kernel does not tell.
    """
    if (version := get_version(path)) is None:
        return None
    try:
        with open_regular(path) as file:
            is_open = has_writer(file)
            if is_open or (is_open is None and assume_open):
                raise FileBusyError
            snapshot = _read_open_file(file, version, is_video(path), previous)
    except OSError:  # The decoder reports the cause when it opens the path.
        if assume_open:
            raise FileBusyError from None
        snapshot = Snapshot(version)
    if get_version(path) != version:
        raise FileBusyError
    return snapshot


def is_open_for_writing(path: Path) -> bool:
    with suppress(OSError), open_regular(path) as file:
        return bool(has_writer(file))
    return False


def has_writer(file: BinaryIO) -> bool | None:
    """Return whether any process has the file open for writing, or None if that is unknown.

    Linux grants a read lease only on a file without writers, and only to the file's owner or a
    process with CAP_LEASE. The lease is released at once, because it blocks a writer's `open`.
    """
    if sys.platform != "linux":
        return None
    import fcntl

    try:
        if _is_remote_device(os.fstat(file.fileno()).st_dev):
            return None
        # A writer's `open` signals the lease holder. SIGIO, the default, would end the process.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return True if isinstance(error, BlockingIOError) else None
    return False


def _read_open_file(
    file: BinaryIO, version: Version, is_video: bool, previous: Snapshot | None
) -> Snapshot:
    size = version[0]
    is_sparse = _has_hole(file, size)
    offset = max(0, size - TAIL_BYTES) if is_video or size > MAX_FILE_BYTES else 0
    file.seek(offset)
    data = file.read(size - offset)
    extends_previous = previous is not None and _is_extension(file, size, previous)
    if is_open := has_writer(file):
        raise FileBusyError
    digest = xxhash.xxh3_64_intdigest(data)
    return Snapshot(
        version,
        data,
        digest,
        is_readable=True,
        is_video=is_video,
        is_sparse=is_sparse,
        is_closed=is_open is False,
        extends_previous=extends_previous,
    )


def _is_extension(file: BinaryIO, size: int, previous: Snapshot) -> bool:
    if not previous.is_readable:
        return size >= previous.size
    file.seek(previous.size - len(previous.data))
    data = file.read(len(previous.data))
    if data == previous.data:
        return size > previous.size
    is_fillable = previous.has_content or previous.is_sparse
    return is_fillable and size >= previous.size and data.startswith(previous.data.rstrip(b"\0"))


def _has_hole(file: BinaryIO, size: int) -> bool:
    with suppress(OSError, AttributeError):  # Not every system has SEEK_HOLE.
        return file.seek(0, os.SEEK_HOLE) < size
    return False


def _is_remote_device(device: int) -> bool:
    if os.major(device):  # A block device.
        return False
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    mount = re.search(rf"^\d+ \d+ 0:{os.minor(device)} .*? - (\S+)", mounts, re.MULTILINE)
    return bool(mount and REMOTE_FILE_SYSTEM.match(mount[1]))
