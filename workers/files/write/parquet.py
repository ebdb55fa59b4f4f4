"""Writes JSON Lines as a Parquet table: a row for each line, and a column for each top-level member.

A column of only numbers or only flags has that type. So have the exchange log's `time` and `tags`, by which people
choose calls. Any other is text, with objects and lists as their JSON, because structs would pad every body with the
other rows' members. The columns are known only after the last line, so the lines wait in a temporary file.
"""

import re
import tempfile
from collections.abc import Iterator
from datetime import datetime
from typing import IO, Any

import msgspec

from milena.workers.exchanges.readers.log import BODIES
from milena.workers.files.exceptions import JobError, require

_ROW_GROUP_BYTES = 4 << 20
_LONG_CELL_BYTES = 4096
_MOST_COLUMNS = 1000
# A log's table always has these, so that one query suits every table. DuckDB takes a missing `user` for its function.
_TO_CHOOSE_BY = {"time": "time", "tags": "tags"} | dict.fromkeys(
    ("trace_id", "span_id", "user", "session", "scores"), "string"
)
_TIME = re.compile(rb'"[0-9-]{10}T[0-9:]{8}\.[0-9]{6}Z"')
_members = msgspec.json.Decoder(dict[str, msgspec.Raw])


class ParquetFile:
    def __init__(self, stored: IO[bytes]) -> None:
        self._arrow = require("pyarrow", "parquet", "writing Parquet")
        self._parquet = require("pyarrow.parquet", "parquet", "writing Parquet")
        self._stored = stored
        self._lines = tempfile.TemporaryFile()  # noqa: SIM115
        self._long_columns: set[str] = set()

    def write(self, data: bytes) -> int:
        return self._lines.write(data)

    def abandon(self) -> None:
        self._lines.close()

    def close(self) -> None:
        if self._lines.closed:
            return
        with self._lines:
            types = self._column_types()
            schema = self._arrow.schema([(name, self._arrow_type(kind)) for name, kind in types.items()])
            # A dictionary and the least and greatest values would each copy a long text, and serve no query.
            short = [name for name in types if name not in self._long_columns]
            options = {"compression": "zstd", "use_dictionary": short, "write_statistics": short}
            with self._parquet.ParquetWriter(self._stored, schema, **options) as writer:
                for group in self._row_groups():
                    columns = {name: [_cell(row.get(name), kind) for row in group] for name, kind in types.items()}
                    writer.write_table(self._arrow.table(columns, schema))

    def _arrow_type(self, kind: str) -> Any:
        if kind == "time":
            return self._arrow.timestamp("us", "UTC")
        return self._arrow.list_(self._arrow.string()) if kind == "tags" else self._arrow.type_for_alias(kind)

    def _column_types(self) -> dict[str, str]:
        kinds: dict[str, set[str]] = {}
        self._lines.seek(0)
        for line in self._lines:
            for name, value in _members.decode(line).items():
                kinds.setdefault(name, set()).update([name] if _has_own_type(name, value) else _kind(value))
                if len(value) > _LONG_CELL_BYTES:
                    self._long_columns.add(name)
            if len(kinds) > _MOST_COLUMNS:
                raise JobError(f"the lines have over {_MOST_COLUMNS:,} different members; write JSON Lines instead")
        types = {name: _common_type(found) for name, found in kinds.items()}
        if "format" in types and not types.keys().isdisjoint(BODIES):
            types |= {name: kind for name, kind in _TO_CHOOSE_BY.items() if not kinds.get(name)}
        return types

    def _row_groups(self) -> Iterator[list[dict[str, msgspec.Raw]]]:
        self._lines.seek(0)
        while lines := self._lines.readlines(_ROW_GROUP_BYTES):
            yield [_members.decode(line) for line in lines]


def _has_own_type(name: str, value: msgspec.Raw) -> bool:
    if name not in ("time", "tags"):
        return False
    try:
        msgspec.json.decode(value, type=datetime if name == "time" else list[str])
    except msgspec.DecodeError:
        return False
    return name == "tags" or bool(_TIME.fullmatch(bytes(value)))


def _kind(value: msgspec.Raw) -> list[str]:
    """The Arrow type that holds the value exactly, or none for null."""
    text = bytes(memoryview(value)[:32])
    if text == b"null":
        return []
    if text in (b"true", b"false"):
        return ["bool"]
    if text.removeprefix(b"-").isdigit():
        return ["int64" if abs(int(text)) < 2**53 else "string"]
    is_number = text[:1] in b"-0123456789" and len(value) < 32
    return ["float64" if is_number and abs(float(text)) < 1e308 else "string"]


def _common_type(kinds: set[str]) -> str:
    if kinds == {"int64", "float64"}:
        return "float64"
    return next(iter(kinds)) if len(kinds) == 1 else "string"


def _cell(value: msgspec.Raw | None, kind: str) -> Any:
    text = b"null" if value is None else bytes(value)
    if text == b"null":
        return None
    if kind == "string" and not text.startswith(b'"'):
        return text.decode()
    try:
        return msgspec.json.decode(text, type=datetime if kind == "time" else Any)
    except msgspec.DecodeError:  # half of a surrogate pair, which only JSON's escapes can hold
        return text.decode()
