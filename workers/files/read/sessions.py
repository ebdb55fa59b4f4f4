"""Turns the lines of a coding agent's session into records, one for each call.

Here many lines make one call, so this cannot wait for the step, which sees one record at a time. A file is a session if
its first readable record belongs to one. Its lines are then held in memory, and each call is given out as a line of the
exchange log. That is also how a rejected call is kept.
"""

from collections.abc import Iterator
from itertools import chain

import msgspec

from milena.ir import TranslationError
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.exchanges.json_text import parsed
from milena.workers.exchanges.readers import reader_of
from milena.workers.exchanges.readers.base import Reader, Session, SessionCall, SessionLine
from milena.workers.exchanges.readers.origins import in_session
from milena.workers.files.records import FileRecord

_BROKEN_LINES_PASSED = 3  # at the start of a file, as when `tail -c` has cut it


def join_sessions(records: Iterator[FileRecord]) -> Iterator[FileRecord]:
    """The records of one file."""
    leading: list[FileRecord] = []
    reader = None
    for record in records:
        leading.append(record)
        if isinstance(value := parsed(record.text), dict):
            reader = reader_of(value)
            break
        if len(leading) > _BROKEN_LINES_PASSED:
            break
    records = chain(leading, records)
    if isinstance(reader, Reader) and reader.repeats_history:
        return chain.from_iterable(map(_one_by_one, records))
    return _calls(reader, records) if isinstance(reader, Session) else records


def _one_by_one(record: FileRecord) -> Iterator[FileRecord]:
    """The step would hold all of a record's calls at once."""
    value = parsed(record.text)
    reader = reader_of(value) if isinstance(value, dict) else None
    calls = reader.split(value) if isinstance(reader, Reader) and reader.split and reader.repeats_history else None
    has_calls = False
    for call in calls or ():
        has_calls = True
        yield FileRecord(msgspec.json.encode(call).decode(), record.line)
    if not has_calls:
        yield record


def _calls(session: Session, records: Iterator[FileRecord]) -> Iterator[FileRecord]:
    lines: list[SessionLine] = []
    broken: int | None = None
    for record in records:
        value = parsed(record.text)
        if isinstance(value, dict) and (session.matches(value) or reader_of(value) is None):
            lines.append(SessionLine(record.line, value))
            continue
        if not isinstance(value, dict) and (record.fault or '"' in record.text):  # A stray remark hides no turn.
            broken = broken or record.line
        yield record

    has_calls, by_number = False, dict(lines)
    for call in session.calls(lines):
        has_calls = True
        if broken and call.line > broken:
            cause = f"line {broken} of this session is broken, so a turn may be missing; mend or remove it"
            yield FileRecord("", call.line, fault=("not-replayable", cause))
        else:
            record = _record(session, call)
            record.origin = in_session(by_number[call.line], lines[0].value)
            yield record
    if not has_calls:
        yield FileRecord("", lines[0].line, fault=("skipped", "a session with no model call"))


def _record(session: Session, call: SessionCall) -> FileRecord:
    try:
        return FileRecord(call.read().to_line().decode(), call.line, log_kind=session.name)
    except (Rejected, TranslationError) as error:
        return FileRecord("", call.line, fault=(error.code, str(error)))
