"""Structured logs: one JSON object a line on standard error, with no prompt and no credential in it.

Milena's own loggers write a constant message, with facts in `extra`. Libraries make no such promise: they print
records, and exceptions quote their input. So their arguments and every exception's text are withheld unless they are
of a kind that cannot hold a payload.
"""

import json
import logging
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from types import TracebackType

from milena.ir import TranslationError

_LINES_A_MINUTE = 10
_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_PLACEHOLDER = re.compile(r"%[-+.\d]*[sdrif]")
# Where a library formatted a message itself, any data in it starts at a quote, a bracket or a new line.
_EMBEDDED_DATA = re.compile(r"""(?:(?<!\w)b?['"]|[{<\n]|(?<=\w)\().*""", re.DOTALL)


def configure_logging(level: str = "info", names: Iterable[str] = ()) -> None:
    """Send all logging, warnings and uncaught exceptions through `JsonFormatter`.

    `names` are the only strings that a library's log arguments may show: the configured topics, group and hosts.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter(names))
    # Below warning, Kafka clients print whole requests and authentication exchanges: no level turns that on.
    handler.addFilter(lambda record: _is_ours(record) or record.levelno >= logging.WARNING)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("milena").setLevel(level.upper())
    # In an outage aiokafka logs every failed connection, many times a second. Milena says what matters.
    logging.getLogger("aiokafka").setLevel(logging.NOTSET if level == "debug" else logging.CRITICAL)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # the report of a failed log call prints its arguments
    sys.excepthook = _log_uncaught
    sys.unraisablehook = lambda failure: _log_uncaught(failure.exc_type, failure.exc_value, failure.exc_traceback)
    threading.excepthook = lambda failure: _log_uncaught(failure.exc_type, failure.exc_value, failure.exc_traceback)


def at(topic: str, partition: int, offset: int, **facts: object) -> dict[str, object]:
    """The `extra` of a line about one record."""
    return {"topic": topic, "partition": partition, "offset": offset, **facts}


def describe(error: BaseException) -> str:
    """Name an exception without quoting the data that caused it."""
    name = type(error).__name__
    if isinstance(error, TranslationError):
        return f"{name}: {error}"
    if isinstance(error, OSError) and type(error).__module__ == "builtins" and error.errno and error.errno > 0:
        return f"{name}: {os.strerror(error.errno)}"
    return name


@dataclass
class _Minute:
    began: float
    lines: int = 0


class LimitedLog:
    """For lines that traffic can cause without end. Only the first few of each kind in a minute are written.

    The first line of the next minute says how many were `skipped`. A `kind` must come from a small set of values.
    """

    def __init__(self, log: logging.Logger, clock: Callable[[], float] = time.monotonic) -> None:
        self._log, self._clock = log, clock
        self._minutes: dict[tuple[str, Hashable], _Minute] = {}

    def info(self, message: str, kind: Hashable, facts: Mapping[str, object]) -> None:
        self._write(logging.INFO, message, kind, facts)

    def warning(self, message: str, kind: Hashable, facts: Mapping[str, object]) -> None:
        self._write(logging.WARNING, message, kind, facts)

    def _write(self, level: int, message: str, kind: Hashable, facts: Mapping[str, object]) -> None:
        now, minute = self._clock(), self._minutes.get((message, kind))
        if minute is None or now - minute.began >= 60:
            if minute and minute.lines > _LINES_A_MINUTE:
                facts = {**facts, "skipped": minute.lines - _LINES_A_MINUTE}
            minute = self._minutes[message, kind] = _Minute(now)
        minute.lines += 1
        if minute.lines <= _LINES_A_MINUTE:
            self._log.log(level, message, extra=facts)


class JsonFormatter(logging.Formatter):
    def __init__(self, names: Iterable[str] = ()) -> None:
        super().__init__()
        self._names = frozenset(names)

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": self._message(record),
        }
        if _is_ours(record):
            facts = {key: value for key, value in vars(record).items() if key not in _STANDARD_ATTRIBUTES}
            line |= {key: self._shown(value, trusted=True) for key, value in facts.items()}
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.walk_tb(error.__traceback__)
            line["error"] = describe(error)
            line["stack"] = [f"{frame.f_code.co_filename}:{number} {frame.f_code.co_name}" for frame, number in frames]
            if cause := error.__cause__ or error.__context__:
                line["cause"] = describe(cause)
        return json.dumps(line)  # ASCII, so control characters and lone surrogates stay inert in any terminal

    def _message(self, record: logging.LogRecord) -> str:
        trusted = _is_ours(record)
        if not isinstance(record.msg, str):
            return str(self._shown(record.msg, trusted))
        if not record.args:
            return record.msg if trusted else _EMBEDDED_DATA.sub("[withheld]", record.msg)
        arguments = record.args if isinstance(record.args, tuple) else (record.args,)
        shown = (self._shown(argument, trusted) for argument in arguments)
        return _PLACEHOLDER.sub(lambda match: str(next(shown, match[0])), record.msg)

    def _shown(self, value: object, trusted: bool) -> object:
        match value:
            case None | int() | float():
                return value
            case str() if trusted or value in self._names:
                return value
            case BaseException():
                return describe(value)
            case tuple() if getattr(value, "_fields", None) == ("topic", "partition"):
                return f"{value[0]}[{value[1]}]"
            case list() | set() | frozenset():
                return [self._shown(item, trusted) for item in value]
        return f"[{type(value).__name__} withheld]"


def _is_ours(record: logging.LogRecord) -> bool:
    return record.name.partition(".")[0] == "milena"


def _log_uncaught(kind: type[BaseException], error: BaseException | None, stack: TracebackType | None) -> None:
    logging.getLogger(__name__).critical("uncaught exception", exc_info=(kind, error, stack) if error else None)
