"""Containers: how a file is cut into records. Content decides, not the file's name."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO, cast

from milena.workers.files.exceptions import JobError, Rejected
from milena.workers.files.read.containers import parquet
from milena.workers.files.read.containers.csv_rows import csv_records
from milena.workers.files.read.containers.cursor import TextCursor
from milena.workers.files.read.containers.json_values import json_records
from milena.workers.files.read.containers.spans import Span, can_divide, divide
from milena.workers.files.read.containers.sse import looks_like_sse, sse_records
from milena.workers.files.read.inputs import STANDARD_INPUT, as_text_stream, open_stored, unpacked
from milena.workers.files.read.sessions import join_sessions
from milena.workers.files.records import FileRecord

# Enough to know a HAR by, even one that is too broken to be read as a HAR.
HAR_MARKS = re.compile(
    r'"(postData|startedDateTime|queryString)"\s*:|"(headers|cookies)"\s*:\s*\['
    r'|"log"\s*:\s*\{\s*"(version|creator|pages|entries)"'
)
_HAR_NAME = re.compile(r"\.z?har(\.\w+)?$", re.IGNORECASE)


class FileRecords:
    """The records of several files, in order. A file that cannot be read gives one faulty record."""

    def __init__(self, files: list[str], encoding: str | None = None, *, sessions: bool = False) -> None:
        self.empty_files: list[str] = []
        self.files = files
        self._encoding = encoding
        self._sessions = sessions
        self._stored: BinaryIO | None = None
        self._finished_bytes = 0

    def __iter__(self) -> Iterator[FileRecord]:
        return cast(Iterator[FileRecord], self._numbered(self._records_of))

    def with_spans(self) -> Iterator[FileRecord | Span]:
        """With spans in place of a large file's records (spans.py). The numbers leave out the records in spans."""
        return self._numbered(self._spans_of)

    def _numbered(self, read: Callable[[str], Iterator[FileRecord | Span]]) -> Iterator[FileRecord | Span]:
        number = 0
        for file in self.files:
            name, is_empty = "<stdin>" if file == STANDARD_INPUT else file, True
            for item in read(file):
                number += isinstance(item, FileRecord)
                item.file, item.number, is_empty = name, number, False
                yield item
            if is_empty:
                self.empty_files.append(name)

    def _records_of(self, file: str) -> Iterator[FileRecord]:
        return join_sessions(self._read(file)) if self._sessions else self._read(file)

    def _spans_of(self, file: str) -> Iterator[FileRecord | Span]:
        records = self._records_of(file)
        first = next(records, None)
        if first and not self._encoding and can_divide(file, first):
            with open(file, "rb") as stored:
                self._stored, size = stored, os.fstat(stored.fileno()).st_size
                yield from divide(stored, file)
            self._finished_bytes += size
        elif first:
            yield first
            yield from records

    @property
    def bytes_read(self) -> int:
        """Stored bytes so far, for a progress bar."""
        stored = self._stored
        return self._finished_bytes + (stored.tell() if stored and not stored.closed and stored.seekable() else 0)

    def _read(self, file: str) -> Iterator[FileRecord]:
        with ExitStack() as opened:
            try:
                self._stored = opened.enter_context(open_stored(file))
                is_stored_parquet = _begins_with(self._stored, parquet.MAGIC)
                data = unpacked(self._stored, file)
                is_parquet = _begins_with(data, parquet.MAGIC)
                cursor = None if is_parquet else TextCursor(as_text_stream(data, self._encoding))
            except JobError:
                raise
            except Exception as error:  # each decompressor has an error class of its own
                yield _unreadable(error, 1)
                return
            yield from read_container(cursor, file) if cursor else parquet.parquet_records(data, is_stored_parquet)
            self._finished_bytes, self._stored = self.bytes_read, None


def _begins_with(stream: Any, magic: bytes) -> bool:
    return hasattr(stream, "peek") and stream.peek(len(magic)).startswith(magic)


def read_container(cursor: TextCursor, file: str) -> Iterator[FileRecord]:
    cursor.skip_blank()
    head = cursor.peek(32)
    if "\0" in head and not head.startswith(("{", "[")):
        yield _unreadable(Rejected("unreadable-file", "this is not a text file"), 1)
        return
    from_har = bool(_HAR_NAME.search(file) or HAR_MARKS.search(cursor.peek(1 << 16)))
    for record in sse_records(cursor) if looks_like_sse(head) else csv_records(cursor, file) or json_records(cursor):
        record.from_har = from_har
        yield record
    if cursor.damage:
        yield _unreadable(cursor.damage, cursor.line)


def _unreadable(error: Exception, line: int) -> FileRecord:
    reason = getattr(error, "strerror", None) or getattr(error, "reason", None) or error
    cause = str(error) if isinstance(error, Rejected) else f"the file cannot be read from here on: {reason}"
    return FileRecord("", line, fault=("unreadable-file", cause))
