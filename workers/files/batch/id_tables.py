"""Tables by id, kept on disk so that memory does not grow with the number of records."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path


class IdSet:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a private temporary file, removed when the process ends
        self._database.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, key: str) -> bool:
        """False if it was there already."""
        return self._database.execute("INSERT OR IGNORE INTO ids VALUES (?)", (key,)).rowcount == 1

    def __contains__(self, key: str) -> bool:
        return self._database.execute("SELECT 1 FROM ids WHERE id = ?", (key,)).fetchone() is not None

    def close(self) -> None:
        self._database.close()


class Index:
    """Filled by one process, then read by several."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path)
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS entries (id TEXT PRIMARY KEY, value BLOB)"
        )

    def add(self, key: str, value: bytes) -> bool:
        """False if the key was there already."""
        return self._database.execute("INSERT OR IGNORE INTO entries VALUES (?, ?)", (key, value)).rowcount == 1

    def replace(self, key: str, value: bytes) -> None:
        self._database.execute("UPDATE entries SET value = ? WHERE id = ?", (value, key))

    def get(self, key: str) -> bytes | None:
        row = self._database.execute("SELECT value FROM entries WHERE id = ?", (key,)).fetchone()
        return row[0] if row else None

    def __iter__(self) -> Iterator[tuple[str, bytes]]:
        return self._database.execute("SELECT id, value FROM entries ORDER BY rowid")

    def close(self) -> None:
        self._database.commit()
        self._database.close()
