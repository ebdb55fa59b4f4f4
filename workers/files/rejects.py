"""The rejects file: each rejected record as it was read, so that the file can be run again as it is.

A record that is a JSON object gains one member, which says where it came from and why it was rejected, and which is
removed on reading. Text that is not JSON is copied byte for byte.
"""

import json
import re

import msgspec

from milena.ir import TranslationError
from milena.ir.model import Json
from milena.workers.files.exceptions import Rejected, Skipped
from milena.workers.files.exchange import as_object, json_line
from milena.workers.files.read.containers import HAR_MARKS
from milena.workers.files.read.json_text import parse, parsed
from milena.workers.files.read.sources import har
from milena.workers.files.records import FileRecord, UnusableRecord
from milena.workers.files.wording import printable

MEMBER = "milena_rejected"
VERSION = 1

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
# A record that was rejected for one of these may be anything, a piece of a broken HAR included.
_NOT_UNDERSTOOD = ("invalid-", "unknown-envelope", "unknown-format", "too-deep", "internal-error")


class Origin(msgspec.Struct):
    file: str
    line: int
    number: int
    code: str = ""
    cause: str = ""
    version: int = VERSION


def take_origin(value: Json, record: FileRecord) -> Origin | FileRecord:
    """Where the record was first read. A made-up id follows from that, and so stays the same in a second run."""
    if MEMBER not in value:
        return record
    note = value.pop(MEMBER)
    if isinstance(version := as_object(note).get("version"), int) and version > VERSION:
        raise Rejected("unknown-version", "this rejects file is from a newer release of Milena; upgrade to read it")
    try:
        origin = msgspec.convert(note, Origin)
    except msgspec.ValidationError as error:
        raise Rejected("invalid-shape", f"{MEMBER}: {error}") from None
    if not value:
        raise Rejected(origin.code, f"this record was not copied; see {origin.file}:{origin.line}: {origin.cause}")
    return origin


def reject_line(problem: UnusableRecord) -> bytes:
    record = problem.record
    value = parsed(record.text) if record.text else {}
    if isinstance(value, dict) and har.matches(value):
        value = _without_http(value, record)
    elif problem.code.startswith(_NOT_UNDERSTOOD) and (record.from_har or HAR_MARKS.search(record.text)):
        value = {}
    if not isinstance(value, dict):
        return record.text.encode(errors="surrogateescape") + b"\n"
    note = msgspec.to_builtins(Origin(printable(record.file), record.line, record.number))
    note |= as_object(value.pop(MEMBER, None)) | {"code": problem.code, "cause": problem.cause}
    # ASCII, so that this line reads the same under whatever --encoding the lines around it need.
    line = json_line(value | {MEMBER: note}).decode()
    return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], line).encode()


def _without_http(entry: Json, record: FileRecord) -> Json:
    try:
        return as_object(parse(har.read(entry, record.file).to_line()))
    except (Rejected, Skipped, TranslationError):
        return {}
