"""The errors a user can cause and mend."""

from collections.abc import Iterable
from pathlib import Path


class PatchcoreError(Exception):
    """Bad input or a bad setting. The message gives the cause and the remedy."""


class ImageError(PatchcoreError):
    """One image cannot be judged. Other images may be fine."""


class UpdateLimitError(PatchcoreError):
    """The images at `paths` need `force` to be added as normal. Other images may be fine."""

    def __init__(self, message: str, paths: Iterable[Path] = ()) -> None:
        super().__init__(message)
        self.paths = list(paths)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in one of our messages."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
