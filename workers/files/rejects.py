"""The rejects file: each rejected record as it was read, so that the file can be run again as it is.

A record that is a JSON object gains one member, which says where it came from and why it was rejected, and which is
removed on reading. Text that is not JSON is copied byte for byte.
"""

import json
import re

import msgspec

from milena.ir.model import Json
from milena.workers.exchanges.exceptions import UNUSABLE, Problem, Rejected
from milena.workers.exchanges.exchange import REJECTION_MEMBER, as_object, json_line
from milena.workers.exchanges.json_text import parse, parsed
from milena.workers.exchanges.readers import har, vcr
from milena.workers.exchanges.readers.base import fetch_nothing
from milena.workers.exchanges.readers.origins import origin_of
from milena.workers.files.read.containers import HAR_MARKS
from milena.workers.files.records import FileRecord
from milena.workers.files.wording import printable

VERSION = 1

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
# A record that was rejected for one of these may be anything, a piece of a broken HAR included.
_NOT_UNDERSTOOD = ("invalid-", "unknown-envelope", "unknown-format", "too-deep", "internal-error")


class RejectionNote(msgspec.Struct):
    file: str
    line: int
    number: int
    code: str = ""
    cause: str = ""
    version: int = VERSION


def take_note(value: Json) -> RejectionNote | None:
    """Where the record was first read. A made-up id follows from that, and so stays the same in a second run."""
    if REJECTION_MEMBER not in value:
        return None
    note = value.pop(REJECTION_MEMBER)
    if isinstance(version := as_object(note).get("version"), int) and version > VERSION:
        raise Rejected("unknown-version", "this rejects file is from a newer release of Milena; upgrade to read it")
    try:
        earlier = msgspec.convert(note, RejectionNote)
    except msgspec.ValidationError as error:
        raise Rejected("invalid-shape", f"{REJECTION_MEMBER}: {error}") from None
    if not value:
        raise Rejected(earlier.code, f"this record was not copied; see {earlier.file}:{earlier.line}: {earlier.cause}")
    return earlier


def reject_line(record: FileRecord, problem: Problem) -> bytes:
    value = parsed(record.text) if record.text else {}
    if isinstance(value, dict) and (har.matches(value) or vcr.matches(value)):
        value = _without_http(value)
    elif problem.code.startswith(_NOT_UNDERSTOOD) and (record.from_har or HAR_MARKS.search(record.text)):
        value = {}
    if not isinstance(value, dict):
        return record.text.encode(errors="surrogateescape") + b"\n"
    note = msgspec.to_builtins(RejectionNote(printable(record.file), record.line, record.number))
    note |= as_object(value.pop(REJECTION_MEMBER, None)) | {"code": problem.code, "cause": problem.cause}
    # ASCII, so that this line reads the same under whatever --encoding the lines around it need.
    line = json_line(value | {REJECTION_MEMBER: note}).decode()
    return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], line).encode()


def _without_http(entry: Json) -> Json:
    try:
        reader = har.READER if har.matches(entry) else vcr.READER
        exchange = reader.read(entry, fetch_nothing)
        exchange.log.add_origin(origin_of(reader.name, entry) or {})
        return as_object(parse(exchange.to_line()))
    except UNUSABLE:
        return {}
