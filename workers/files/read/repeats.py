"""Giving a call once, though several exports hold it, as those of overlapping days do."""

import sqlite3

from milena.workers.exchanges.exceptions import Problem

REPEAT = Problem("skipped", "a call that was in an earlier record too", skipped=True)


class SeenCalls:
    """Their identities (see exchanges/origins.py), on disk. With no database, in a private temporary file."""

    def __init__(self, database: sqlite3.Connection | None = None) -> None:
        self._database, self._has_table = database, False

    def repeats(self, identity: bytes | None) -> bool:
        """Notes the call, and says whether it was noted before."""
        if identity is None:
            return False
        self._database = self._database or sqlite3.connect("")
        if not self._has_table:
            self._database.execute("CREATE TABLE IF NOT EXISTS seen_calls (identity BLOB PRIMARY KEY) WITHOUT ROWID")
            self._has_table = True
        return not self._database.execute("INSERT OR IGNORE INTO seen_calls VALUES (?)", (identity,)).rowcount
