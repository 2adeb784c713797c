"""Persist which files of a watched directory have had their line."""

import json
import logging
import os
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from patchcore_cli.errors import first_line
from patchcore_cli.files import Version
from patchcore_cli.render.records import Record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    version: Version
    digest: int | None = None
    pending_move: str | None = None
    """What is left of a move that failed: the verdict, or `delete` once the copy exists."""


class Journal:
    """The records of a file that is being moved are stored until they have been printed."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._is_failing = False
        self._database = sqlite3.connect(path)
        self._database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, version TEXT, held TEXT)"
        )

    def close(self) -> None:
        self._database.close()

    def load_entries(self) -> dict[str, Entry]:
        rows = self._database.execute("SELECT name, version FROM files WHERE held IS NULL")
        return {os.fsdecode(name): _parse_entry(text) for name, text in rows}

    def load_unprinted_records(self) -> list[tuple[str, Entry, list[Record]]]:
        rows = self._database.execute("SELECT * FROM files WHERE held IS NOT NULL")
        return [(os.fsdecode(row[0]), _parse_entry(row[1]), json.loads(row[2])) for row in rows]

    def save_entries(
        self, entries: Mapping[str, Entry | None], unprinted_records: Sequence[Record] = ()
    ) -> None:
        """None deletes an entry. A failure, such as a full disk, does not stop the inspection."""
        if not entries:
            return
        records = json.dumps(unprinted_records) if unprinted_records else None
        try:
            with self._database:
                for name, entry in entries.items():
                    key = os.fsencode(name)
                    if entry is None:
                        self._database.execute("DELETE FROM files WHERE name = ?", [key])
                    else:
                        text = json.dumps([*entry.version, entry.digest, entry.pending_move])
                        row = (key, text, records)
                        self._database.execute("REPLACE INTO files VALUES (?, ?, ?)", row)
        except sqlite3.OperationalError as error:
            if not self._is_failing:
                cause = first_line(error)
                log.warning("cannot write %s (%s); a restart may repeat lines", self._path, cause)
            self._is_failing = True
        else:
            self._is_failing = False


def _parse_entry(text: str) -> Entry:
    size, modified_ns, changed_ns, *fields = json.loads(text)
    return Entry((size, modified_ns, changed_ns), *fields)
