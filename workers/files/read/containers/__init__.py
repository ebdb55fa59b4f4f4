"""Containers: how a file is cut into records. Content decides, not the file's name."""

import re
from collections.abc import Iterator
from io import BufferedReader
from typing import Any

from milena.workers.exchanges.event_text import looks_like_sse
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.exchanges.otlp import protobuf
from milena.workers.files.read.containers import cassettes, eval_logs, other_files, parquet
from milena.workers.files.read.containers.csv_rows import csv_records
from milena.workers.files.read.containers.cursor import TextCursor
from milena.workers.files.read.containers.json_values import json_records
from milena.workers.files.read.containers.otlp_protobuf import otlp_records
from milena.workers.files.read.containers.sse import sse_records
from milena.workers.files.records import FileRecord

# Enough to know a HAR or a cassette by, even one that is too broken to be read.
HAR_MARKS = re.compile(
    r'"(postData|startedDateTime|queryString)"\s*:|"(headers|cookies)"\s*:\s*\['
    r'|"log"\s*:\s*\{\s*"(version|creator|pages|entries)"|"interactions"\s*:\s*\[\s*\{\s*"re(quest|sponse)"'
)
_HAR_NAME = re.compile(r"\.z?har(\.\w+)?$", re.IGNORECASE)


def binary_records(data: "BufferedReader[Any]", is_stored: bool) -> Iterator[FileRecord] | None:
    """None for what may be text. `is_stored` says that these are a file's own bytes, which were not unpacked."""
    head = data.peek(other_files.HEAD_BYTES)[: other_files.HEAD_BYTES]
    if head.startswith(parquet.MAGIC):
        return parquet.parquet_records(data, is_stored)
    if head.startswith(eval_logs.MAGIC):
        return eval_logs.eval_records(data, is_stored)
    if protobuf.START.match(head):
        return otlp_records(data)
    other_files.refuse_known(head)
    return None


def read_container(cursor: TextCursor, file: str) -> Iterator[FileRecord]:
    cursor.skip_blank()
    head = cursor.peek(other_files.HEAD_BYTES)
    if other_files.is_binary(head):
        yield other_files.not_text()
        return
    from_har = bool(_HAR_NAME.search(file) or HAR_MARKS.search(cursor.peek(1 << 16)))
    if looks_like_sse(head):
        records = sse_records(cursor)
    elif cassettes.START.match(head):
        records, from_har = cassettes.cassette_records(cursor), True
    else:
        records = csv_records(cursor, file) or other_files.without_other_text(json_records(cursor))
    for record in records:
        record.from_har = from_har
        yield record
    if cursor.damage:
        yield unreadable(cursor.damage, cursor.line)


def unreadable(error: Exception, line: int) -> FileRecord:
    reason = getattr(error, "strerror", None) or getattr(error, "reason", None) or error
    cause = str(error) if isinstance(error, Rejected) else f"the file cannot be read from here on: {reason}"
    return FileRecord("", line, fault=("unreadable-file", cause))
