"""Gives Langfuse's observations what the other tables of its export say of them.

An export keeps scores in files of their own, and an older one also its traces, with their user, session and tags. When
a run first meets observations, it looks at the first record of every file, and puts those two tables on disk.
"""

import sqlite3
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain

import msgspec

from milena.ir.model import Json
from milena.workers.exchanges.exchange import as_object
from milena.workers.exchanges.json_text import parse, parsed
from milena.workers.exchanges.readers import langfuse, origins
from milena.workers.files.read.inputs import can_be_read_again
from milena.workers.files.records import FileRecord

_TABLE = "CREATE TABLE said (trace TEXT, observation TEXT, origin BLOB); CREATE INDEX by_trace ON said (trace);"
# Those of the observation itself come last, and so win over its trace's.
_SAID_OF = "SELECT origin FROM said WHERE trace = ? AND observation IN ('', ?) ORDER BY observation, rowid"


class LangfuseTables:
    def __init__(self, files: list[str], read: Callable[[str], Iterator[FileRecord]]) -> None:
        self._files, self._read = files, read

    def join(self, records: Iterator[FileRecord]) -> Iterator[FileRecord]:
        """The records of one file. If there is anything to join, each gets an origin, though it may be empty."""
        first = next(records, None)
        if first is None:
            return records
        is_observations = '"type"' in first.text and "type" in (row := _row(first)) and langfuse.READER.matches(row)
        table = self._table if is_observations else None
        return chain([first], records) if table is None else (_joined(table, each) for each in chain([first], records))

    @cached_property
    def _table(self) -> sqlite3.Connection | None:
        table = sqlite3.connect("")
        table.executescript(_TABLE)
        for file in filter(can_be_read_again, self._files):
            for position, row in enumerate(map(_row, self._read(file))):
                if "type" not in row and langfuse.READER.matches(row):
                    trace, observation, origin = origins.in_langfuse_table(row)
                    said = (trace, observation, msgspec.json.encode(origin))
                    table.execute("INSERT INTO said VALUES (?, ?, ?)", said)
                elif not position:
                    break
        return table if table.total_changes else None


def _row(record: FileRecord) -> Json:
    return as_object(parsed(record.text))


def _joined(table: sqlite3.Connection, record: FileRecord) -> FileRecord:
    own = origins.origin_of("langfuse", _row(record)) or {}
    origin: Json = {}
    for (text,) in table.execute(_SAID_OF, (own.get("trace_id"), own.get("span_id"))):
        said = parse(text)
        origin |= said | ({"scores": origin.get("scores", {}) | said["scores"]} if "scores" in said else {})
    record.origin = origin
    return record
