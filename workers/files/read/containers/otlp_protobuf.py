"""OTLP's protobuf. A record is a span or a log event, and its line is its number."""

from collections.abc import Iterator
from typing import IO

import msgspec

from milena.workers.exchanges.otlp import protobuf
from milena.workers.files.exceptions import require
from milena.workers.files.records import FileRecord


def otlp_records(data: IO[bytes]) -> Iterator[FileRecord]:
    require(protobuf.MODULE, protobuf.EXTRA, "reading OTLP's protobuf")
    for number, record in enumerate(protobuf.decode(data.read), 1):
        yield FileRecord(msgspec.json.encode(record).decode(), number)
