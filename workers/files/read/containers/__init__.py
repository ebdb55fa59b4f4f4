"""Containers: how a file is cut into records. Content decides, not the file's name."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import BinaryIO

from milena.workers.files.exceptions import Rejected
from milena.workers.files.read.containers.cursor import TextCursor
from milena.workers.files.read.containers.json_values import json_records
from milena.workers.files.read.containers.sse import looks_like_sse, sse_records
from milena.workers.files.read.inputs import STANDARD_INPUT, as_text_stream, open_stored
from milena.workers.files.records import FileRecord

# Enough to know a HAR by, even one that is too broken to be read as a HAR.
HAR_MARKS = re.compile(
    r'"(postData|startedDateTime|queryString)"\s*:|"(headers|cookies)"\s*:\s*\['
    r'|"log"\s*:\s*\{\s*"(version|creator|pages|entries)"'
)
_HAR_NAME = re.compile(r"\.z?har(\.\w+)?$", re.IGNORECASE)


class FileRecords:
    """The records of several files, in order. A file that cannot be read gives one faulty record."""

    def __init__(self, files: list[str], encoding: str | None = None) -> None:
        self.empty_files: list[str] = []
        self._files = files
        self._encoding = encoding
        self._stored: BinaryIO | None = None
        self._finished_bytes = 0

    def __iter__(self) -> Iterator[FileRecord]:
        number = 0
        for file in self._files:
            name = "<stdin>" if file == STANDARD_INPUT else file
            before = number
            for record in self._read(file):
                number += 1
                record.file, record.number = name, number
                yield record
            if number == before:
                self.empty_files.append(name)

    @property
    def bytes_read(self) -> int:
        """Stored bytes so far, for a progress bar."""
        stored = self._stored
        return self._finished_bytes + (stored.tell() if stored and not stored.closed and stored.seekable() else 0)

    def _read(self, file: str) -> Iterator[FileRecord]:
        with ExitStack() as opened:
            try:
                self._stored = opened.enter_context(open_stored(file))
                cursor = TextCursor(as_text_stream(self._stored, file, self._encoding))
            except Exception as error:  # each decompressor has an error class of its own
                yield _unreadable(error, 1)
                return
            yield from read_container(cursor, file)
            self._finished_bytes, self._stored = self.bytes_read, None


def read_container(cursor: TextCursor, file: str) -> Iterator[FileRecord]:
    cursor.skip_blank()
    head = cursor.peek(32)
    if "\0" in head and not head.startswith(("{", "[")):
        yield _unreadable(Rejected("unreadable-file", "this is not a text file"), 1)
        return
    from_har = bool(_HAR_NAME.search(file) or HAR_MARKS.search(cursor.peek(1 << 16)))
    for record in sse_records(cursor) if looks_like_sse(head) else json_records(cursor):
        record.from_har = from_har
        yield record
    if cursor.damage:
        yield _unreadable(cursor.damage, cursor.line)


def _unreadable(error: Exception, line: int) -> FileRecord:
    reason = getattr(error, "strerror", None) or getattr(error, "reason", None) or error
    cause = str(error) if isinstance(error, Rejected) else f"the file cannot be read from here on: {reason}"
    return FileRecord("", line, fault=("unreadable-file", cause))
