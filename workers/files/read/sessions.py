"""Turns the lines of a coding agent's session into records, one for each call.

Here many lines make one call, so this cannot wait for the step, which sees one record at a time. A file is a session if
its first readable record belongs to one. Its lines are then held in memory, and each call is given out as a line of the
exchange log. That is also how a rejected call is kept.
"""

from collections.abc import Iterator
from itertools import chain

from milena.ir import TranslationError
from milena.workers.files.exceptions import Rejected
from milena.workers.files.read.json_text import parsed
from milena.workers.files.read.sources import source_of
from milena.workers.files.read.sources.base import Session, SessionLine
from milena.workers.files.records import FileRecord

_BROKEN_LINES_PASSED = 3  # at the start of a file, as when `tail -c` has cut it


def join_sessions(records: Iterator[FileRecord]) -> Iterator[FileRecord]:
    """The records of one file."""
    leading: list[FileRecord] = []
    source = None
    for record in records:
        leading.append(record)
        if isinstance(value := parsed(record.text), dict):
            source = source_of(value)
            break
        if len(leading) > _BROKEN_LINES_PASSED:
            break
    records = chain(leading, records)
    return _calls(source, records) if isinstance(source, Session) else records


def _calls(session: Session, records: Iterator[FileRecord]) -> Iterator[FileRecord]:
    lines: list[SessionLine] = []
    broken: int | None = None
    for record in records:
        value = parsed(record.text)
        if isinstance(value, dict) and (session.matches(value) or source_of(value) is None):
            lines.append(SessionLine(record.line, value))
            continue
        if not isinstance(value, dict):
            broken = broken or record.line
        yield record

    line = None
    try:
        for line, exchange in session.calls(lines):
            fault = None
            if broken and line > broken:
                fault = ("not-replayable", f"line {broken} of this session is broken, so a turn may be missing")
            yield FileRecord("" if fault else exchange.to_line().decode(), line, fault=fault, envelope=session.name)
    except (Rejected, TranslationError) as error:
        yield FileRecord("", line or 1, fault=(error.code, f"the session cannot be read from here on: {error}"))
    else:
        if line is None:
            yield FileRecord("", lines[0].line, fault=("skipped", "a session with no model call"))
