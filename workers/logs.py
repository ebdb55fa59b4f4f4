"""Structured logs: one JSON object a line on standard error, with no prompt and no credential in it.

Milena's own loggers write a constant message, with facts in `extra`. Libraries make no such promise: they print
records, and exceptions quote their input. So their arguments and every exception's text are withheld unless they are
of a kind that cannot hold a payload.
"""

import logging
import os
import re
import sys
import threading
import traceback
from datetime import UTC, datetime
from types import TracebackType
from typing import IO

import msgspec

from milena.ir import TranslationError

LEVELS = ("debug", "info", "warning", "error")

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_HOST_OR_TOPIC = re.compile(r"[\w.:-]{1,249}", re.ASCII)
# Where a library formatted a message itself, any data in it starts at a quote, a bracket or a new line.
_EMBEDDED_DATA = re.compile(r"""(?:(?<!\w)b?['"]|[{<\n]|(?<=\w)\().*""", re.DOTALL)
_MAX_ITEMS = 32


def configure_logging(level: str = "info", stream: IO[str] | None = None) -> None:
    """Send all logging, warnings and uncaught exceptions through `JsonFormatter`."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(JsonFormatter())
    # Below warning, Kafka clients print whole requests and authentication exchanges: no level turns that on.
    handler.addFilter(lambda record: _is_ours(record) or record.levelno >= logging.WARNING)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("milena").setLevel(level.upper())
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


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _message(record),
        }
        if _is_ours(record):
            line |= {key: _own(value) for key, value in vars(record).items() if key not in _STANDARD_ATTRIBUTES}
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.walk_tb(error.__traceback__)
            line["error"] = describe(error)
            line["stack"] = [f"{frame.f_code.co_filename}:{number} {frame.f_code.co_name}" for frame, number in frames]
            if cause := error.__cause__ or error.__context__:
                line["cause"] = describe(cause)
        return msgspec.json.encode(line).decode()


def _is_ours(record: logging.LogRecord) -> bool:
    return record.name.partition(".")[0] == "milena"


def _message(record: logging.LogRecord) -> str:
    if not isinstance(record.msg, str):
        return str(_foreign(record.msg))
    ours = _is_ours(record)
    template = _own_text(record.msg) if ours else _EMBEDDED_DATA.sub("[withheld]", record.msg)
    arguments = record.args if isinstance(record.args, tuple) else (record.args,)
    shown = iter(map(_own if ours else _foreign, arguments if record.args else ()))
    return re.sub(r"%[-+.\d]*[sdrif]", lambda match: str(next(shown, match[0])), template)


def _own_text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _own(value: object) -> object:
    if isinstance(value, str):
        return _own_text(value)
    if isinstance(value, list | set | frozenset):
        return [_own(item) for item in value]
    return _foreign(value)


def _foreign(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str) and _HOST_OR_TOPIC.fullmatch(value):
        return value
    if isinstance(value, BaseException):
        return _own_text(describe(value))
    if isinstance(value, tuple) and getattr(value, "_fields", None) == ("topic", "partition"):
        return f"{value[0]}[{value[1]}]"
    if type(value) in (list, set, frozenset) and isinstance(value, list | set | frozenset):
        return [_foreign(item) for item in list(value)[:_MAX_ITEMS]]
    return f"[{type(value).__name__} withheld]"


def _log_uncaught(kind: type[BaseException], error: BaseException | None, stack: TracebackType | None) -> None:
    logging.getLogger(__name__).critical("uncaught exception", exc_info=(kind, error, stack) if error else None)
