"""Text for people to read."""

from pathlib import Path


def printable(text: object) -> str:
    """Control characters, and bytes that are not UTF-8, become escapes such as \\x1b."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def near(path: str) -> str:
    """A stored, absolute path as one would type it from the working folder."""
    inside = Path(path).is_relative_to(Path.cwd())
    return str(Path(path).relative_to(Path.cwd())) if inside else path
