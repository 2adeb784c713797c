"""Opening the user's files, and writing so that a reader finds the old file or the new whole."""

import errno
import os
import secrets
import stat
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from patchcore_cli.errors import PatchcoreError, first_line

Version = tuple[int, ...]


def open_regular(path: Path) -> BinaryIO:
    """Opening a named pipe would wait for a writer, and a device may never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    return path.open("rb")


def write_atomically(path: Path, data: bytes, durable: bool = True) -> None:
    """`durable` also survives a power cut, at the price of waiting for the disk."""
    target = path.resolve()  # Through a link, not over it.
    partial = target.with_name(f".patchcore-{secrets.token_hex(6)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    except OSError as error:
        raise PatchcoreError(f"cannot write {path}: {first_line(error)}") from error
    finally:
        if partial.exists():
            partial.unlink()


def check_output(path: Path, kind: str, is_ours: Callable[[Path], bool]) -> None:
    """Refuse, before the long work, to replace a file of another kind or write where we can't."""
    if path.exists() and not (path.is_file() and is_ours(path)):
        raise PatchcoreError(f"{path} exists and is not a patchcore {kind}; choose another name")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise PatchcoreError(f"cannot write {path}: {folder} is not a folder you may write to")


def signature(kind: str) -> str:
    """What a page, picture or graph of ours holds in its first bytes."""
    return f"patchcore:{kind}"


def is_signed(path: Path, kind: str) -> bool:
    with open_regular(path) as file:
        return signature(kind).encode() in file.read(1024)


def write_signed(path: Path, data: bytes, kind: str) -> None:
    """Write a page, picture or graph whose first bytes hold `signature(kind)`."""
    check_signed(path, kind)
    write_atomically(path, data)


def check_signed(path: Path, kind: str) -> None:
    check_output(path, kind, lambda existing: is_signed(existing, kind))


def version_of(path: Path) -> Version | None:
    """What changes when the file does: its size and its two times. None if it is not there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
