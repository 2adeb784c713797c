"""The cache folder, and the locks in it."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash

from patchcore_cli.errors import PatchcoreError
from patchcore_cli.files import write_atomically


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("PATCHCORE_CACHE") or platformdirs.user_cache_dir("patchcore"))


def path_key(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(path.resolve()))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Take turns with other processes that read `path` in order to change it."""
    from filelock import FileLock

    with FileLock(cache_folder() / "locks" / path_key(path)):
        yield


def cached(kind: str, key: bytes, make: Callable[[], bytes]) -> np.ndarray:
    """The bytes that `make` gave before for this `key`, if whole. The cache may be read-only."""
    path = cache_folder() / kind / xxhash.xxh3_128_hexdigest(key)
    with suppress(OSError):
        stored = np.fromfile(path, np.uint8)
        if stored[-8:].tobytes() == xxhash.xxh3_64_digest(stored[:-8].data):
            return stored[:-8]
    data = make()
    with suppress(PatchcoreError, OSError):
        write_atomically(path, data + xxhash.xxh3_64_digest(data), durable=False)
    return np.frombuffer(bytearray(data), np.uint8)


def check_space(folder: Path, needed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise PatchcoreError(
            f"not enough disk space in {folder}: {needed / 1e6:,.0f} MB needed, "
            f"{free / 1e6:,.0f} MB free; make room, or use another disk (-o, PATCHCORE_CACHE)"
        )
