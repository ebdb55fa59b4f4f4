"""Giving a call once, though several exports hold it, as overlapping days do, or two tracers each gave it a span."""

import sqlite3
from functools import cached_property

from milena.workers.exchanges.exceptions import Problem
from milena.workers.exchanges.exchange import Sighting
from milena.workers.exchanges.identity import Identity, is_same_answer, seconds_of

REPEAT = Problem("skipped", "a call that was in an earlier record too", skipped=True)

_TABLES = (
    "CREATE TABLE IF NOT EXISTS seen_calls (identity BLOB PRIMARY KEY) WITHOUT ROWID",
    "CREATE TABLE IF NOT EXISTS sightings (gist BLOB, start REAL, end REAL, tracer TEXT, answer_id TEXT, model TEXT)",
    "CREATE INDEX IF NOT EXISTS sightings_in_time ON sightings (gist, start)",
)
# The limit keeps a run linear where one prompt got one answer a million times.
_LATEST = "SELECT * FROM sightings WHERE gist = ? AND start <= ? ORDER BY start DESC LIMIT 256"
_BY_OTHER_TRACERS = f"SELECT answer_id, model FROM ({_LATEST}) WHERE end >= ? AND tracer != ?"


class SeenCalls:
    """Their identities (see exchanges/identity.py), on disk. With no database, in a private temporary file."""

    def __init__(self, database: sqlite3.Connection | None = None) -> None:
        self._given = database

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = self._given or sqlite3.connect("")
        for statement in _TABLES:
            database.execute(statement)
        return database

    def repeats(self, identity: Identity | None) -> bool:
        """Notes the call, and says whether it was noted before."""
        if identity is None:
            return False
        was_noted = identity in self
        notes = [identity.call, b"span" + identity.span, *([b"within" + identity.parent] if identity.parent else [])]
        self._database.executemany("INSERT OR IGNORE INTO seen_calls VALUES (?)", ((note,) for note in notes))
        # A repeat's sighting is not noted. So alike calls at one time all come from the tracer that was read first.
        if not was_noted and (sighting := identity.sighting) and (seconds := seconds_of(sighting)):
            row = (sighting.gist, *seconds, sighting.tracer, sighting.answer_id, sighting.model)
            self._database.execute("INSERT INTO sightings VALUES (?, ?, ?, ?, ?, ?)", row)
        return was_noted

    def __contains__(self, identity: Identity) -> bool:
        return self._has_ids(identity) or (identity.sighting is not None and self._has_sighting(identity.sighting))

    def _has_ids(self, identity: Identity) -> bool:
        """Of two nested spans either may come first. Spans that only share their parent are two calls."""
        signs = [identity.call, b"within" + identity.span, *([b"span" + identity.parent] if identity.parent else [])]
        query = f"SELECT 1 FROM seen_calls WHERE identity IN ({', '.join('?' * len(signs))})"
        return self._database.execute(query, signs).fetchone() is not None

    def _has_sighting(self, sighting: Sighting) -> bool:
        if not (seconds := seconds_of(sighting)):
            return False
        start, end = seconds
        others = self._database.execute(_BY_OTHER_TRACERS, (sighting.gist, end, start, sighting.tracer)).fetchall()
        return any(is_same_answer(sighting, *other) for other in others)
