"""Giving a call once, though several exports hold it, as overlapping days do, or two tracers each gave it a span."""

import sqlite3

from milena.workers.exchanges.exceptions import Problem
from milena.workers.exchanges.exchange import Identity

REPEAT = Problem("skipped", "a call that was in an earlier record too", skipped=True)


class SeenCalls:
    """Their identities (see exchanges/readers/origins.py), on disk. With no database, in a private temporary file."""

    def __init__(self, database: sqlite3.Connection | None = None) -> None:
        self._database, self._has_table = database, False

    def repeats(self, identity: Identity | None) -> bool:
        """Notes the call, and says whether it was noted before."""
        if identity is None:
            return False
        self._database = self._database or sqlite3.connect("")
        if not self._has_table:
            self._database.execute("CREATE TABLE IF NOT EXISTS seen_calls (identity BLOB PRIMARY KEY) WITHOUT ROWID")
            self._has_table = True
        # Of two nested spans either may come first. Spans that only share their parent are two calls.
        signs, notes = [identity.call, b"within" + identity.span], [identity.call, b"span" + identity.span]
        if identity.parent:
            signs.append(b"span" + identity.parent)
            notes.append(b"within" + identity.parent)
        query = f"SELECT 1 FROM seen_calls WHERE identity IN ({', '.join('?' * len(signs))})"
        was_noted = self._database.execute(query, signs).fetchone() is not None
        self._database.executemany("INSERT OR IGNORE INTO seen_calls VALUES (?)", ((note,) for note in notes))
        return was_noted
