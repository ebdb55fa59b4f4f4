"""Saying where a record stops being JSON, and what usually puts such text there."""

import re

from milena.ir import TranslationError
from milena.workers.files.exceptions import Rejected
from milena.workers.files.records import FileRecord

_OFFSET = re.compile(r" \(byte (\d+)\)$")
_PREFIXED = re.compile(r'[^{"]{1,200}\{"')
_MISTAKES = (
    (re.compile(r"```"), "a Markdown code fence is not JSON; remove it"),
    (re.compile(r"//|#|/\*"), "JSON has no comments; remove this one"),
    (re.compile("['\u201c\u2018]"), "JSON needs straight double quotes around names and text"),
    (re.compile(r"-?(NaN|Infinity)"), "JSON has no NaN or Infinity; write null"),
    (re.compile(r"True|False|None"), "this is Python's spelling; JSON has true, false and null"),
)


def why_unparsed(error: UnicodeEncodeError | TranslationError, record: FileRecord, encoding: str | None) -> Rejected:
    """A UnicodeEncodeError stands for bytes that the file's encoding did not decode."""
    if "\0" in record.text:
        cause = "the line holds NUL bytes, as after a crash, or where PowerShell's >> added UTF-16 to a UTF-8 file"
        return Rejected("invalid-encoding", cause)
    if isinstance(error, TranslationError):
        return Rejected(error.code, _explain(str(error), record))
    if error.end == len(record.text):
        return Rejected("invalid-json", "not valid JSON: the record is cut off inside a character")
    if encoding:
        return Rejected("invalid-encoding", f"the text is not {encoding}, which --encoding names")
    return Rejected("invalid-encoding", "the text is not UTF-8; name its encoding, as in --encoding cp1252")


def _explain(message: str, record: FileRecord) -> str:
    """The parser's message, with a line and column in place of its byte offset, and a hint if one fits."""
    if not (offset := _OFFSET.search(message)):
        return message
    before = record.text.encode()[: int(offset[1])].decode(errors="ignore")
    lines = before.count("\n")
    column = len(before) - before.rfind("\n")
    place = f"line {record.line + lines}, column {column}" if lines else f"character {column} of the record"
    hint = next((hint for mistake, hint in _MISTAKES if mistake.match(record.text, len(before))), None)
    if not hint and _PREFIXED.match(record.text):
        hint = "text stands before the JSON, as a logger's timestamp does; cut it off"
    return f"{message[: offset.start()]} at {place}" + (f" ({hint})" if hint else "")
