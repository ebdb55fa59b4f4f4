"""Files of kinds that Milena does not read. Each gets one message, and not a rejection for every line."""

import re
from collections.abc import Iterator
from itertools import chain

from milena.workers.exchanges.exceptions import Rejected
from milena.workers.files.records import FileRecord

HEAD_BYTES = 512

_KNOWN = {
    rb"\xd0\xcf\x11\xe0": "an Excel workbook; save it as CSV",
    rb"ARROW1|FEA1|\xff\xff\xff\xff": "an Arrow file; save it as Parquet",
    rb"SQLite format 3\0|.{8}DUCK": "a database, which Milena does not read; export its rows as JSON Lines or Parquet",
    rb"Obj\x01|ORC[\x00-\x1f]": "an Avro or ORC file, which Milena does not read; save it as Parquet",
    rb"\x80[\x02-\x05]": "a pickle, which Milena does not read; save it as JSON Lines or Parquet",
    rb"[0-9]{2,9}:[0-9]{1,2}:[a-z_]+;": "a dump of mitmproxy's flows, which Milena does not read; export it as a HAR",
    rb".{257}ustar|7z\xbc\xaf|Rar!\x1a": "an archive, which Milena does not read; unpack it",
    rb"%PDF-": "a PDF, which Milena does not read",
}
_CONTROLS = re.compile("[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_LIKE_JSON = re.compile(r'\s*(\{|"\{|\[\s*($|[\[\]{"]))')
_NOT_READ = "this is not a kind of file that Milena reads"
_LINES_NAMED = 5  # A file with more than these before its first JSON is one of other text.


def refuse_known(head: bytes) -> None:
    for start, kind in _KNOWN.items():
        if re.match(start, head, re.DOTALL):
            raise Rejected("unreadable-file", f"this is {kind}")


def is_binary(head: str) -> bool:
    """`head` has been decoded, since UTF-16 is full of zeros. A log may have some too, where a crash left a hole."""
    return not head.startswith(("{", "[")) and ("\0" in head[:32] or len(_CONTROLS.findall(head)) * 20 > len(head))


def not_text() -> FileRecord:
    cause = f"{_NOT_READ}: it is not a text file, Parquet, OTLP or a log of Inspect"
    return FileRecord("", 1, fault=("unreadable-file", cause))


def without_other_text(records: Iterator[FileRecord]) -> Iterator[FileRecord]:
    """The records of a file that was taken for JSON, because nothing else fitted."""
    leading: list[FileRecord] = []
    for record in records:
        leading.append(record)
        if record.fault or _LIKE_JSON.match(record.text):
            return chain(leading, records)
        if len(leading) > _LINES_NAMED:
            break
    is_one_line = len(leading) < 2 and not any("\n" in record.text for record in leading)
    return iter(leading) if is_one_line else _json_among(chain(leading, records))  # It may be the end of a record.


def _json_among(records: Iterator[FileRecord]) -> Iterator[FileRecord]:
    """Any records in a file that begins as other text, and then one fault for all of that text."""
    has_json, first_line = False, 0
    for record in records:
        if record.fault or record.text.startswith("{"):
            has_json = True
            yield record
        else:
            first_line = first_line or record.line
    if has_json:
        yield FileRecord("", first_line, fault=("invalid-json", "this line and the file's other text are not JSON"))
    else:
        cause = f"{_NOT_READ}: its text is not JSON, CSV, SSE or a cassette of vcrpy"
        yield FileRecord("", 1, fault=("unreadable-file", cause))
