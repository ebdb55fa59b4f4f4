"""Home-made wrappers, read through the paths that `--field` gives."""

from collections.abc import Mapping
from typing import Any

from milena.ir.model import Json
from milena.workers.files.exceptions import Rejected
from milena.workers.files.exchange import Exchange
from milena.workers.files.read.json_text import parse, parsed
from milena.workers.files.read.sources import log, unwrap

_LOG_MEMBERS = ("id", "format", "model", "stream", "status", *log.BODIES)


def read_fields(record: Json, fields: Mapping[str, str], file: str) -> Exchange:
    """Build a line of the exchange log from what the paths point at, and read that.

    The field `record` instead names where a whole record lies, which is then read with the other fields, if any.
    """
    if "record" in fields:
        inner = _parsed_object(_find(record, fields["record"]), "record")
        others = {name: path for name, path in fields.items() if name != "record"}
        return read_fields(inner, others, file) if others else unwrap(inner, file)

    line = {name: _find(record, path) for name, path in fields.items() if name in _LOG_MEMBERS}
    _set_request_members(line, record, fields)
    untouched = record
    for path in fields.values():
        untouched = _without(untouched, path)
    line |= _passed_on(untouched, line, fields)
    if all(line.get(name) is None for name in log.BODIES):
        raise Rejected("unknown-envelope", "found no request, response or chunks at the paths that --field gives")

    # A path that found nothing adds no member, but a null that the wrapper itself holds stays.
    present = {name: value for name, value in line.items() if value is not None or name in untouched}
    exchange = log.read(present, file)
    exchange.envelope = "fields"
    return exchange


def _set_request_members(line: Json, record: Json, fields: Mapping[str, str]) -> None:
    """A field `request.NAME` sets one member of the request."""
    for name, path in fields.items():
        if not name.startswith("request."):
            continue
        value = _find(record, path)
        if value is None:
            continue
        request = _parsed_object(line.get("request") or {}, "request")
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            value = parsed(value)
        line["request"] = request | {name.removeprefix("request."): value}


def _passed_on(untouched: Json, line: Json, fields: Mapping[str, str]) -> Json:
    """The wrapper's other members, under the names that they get in the output."""
    # A wrapper's own `status` or `format` means something else, unless the bodies are where the log has them.
    names_bodies = any(name.startswith(log.BODIES) for name in fields)
    foreign = ("status", "format", *log.BODIES) if names_bodies else ()
    members = {}
    for name, value in untouched.items():
        if name not in line:
            members[f"wrapper_{name}" if name in foreign else name] = value
    return members


def _find(value: Any, path: str) -> Any:
    """Steps are member names and list positions. A string on the way is read as JSON."""
    if isinstance(value, str):
        value = parsed(value)
    if isinstance(value, dict) and path in value:  # flat logs have dots in their names
        return value[path]
    step, _, rest = path.partition(".")
    if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
        value = value[int(step)]
    else:
        value = value.get(step) if isinstance(value, dict) else None
    return _find(value, rest) if rest and value is not None else value


def _without(record: Json, path: str) -> Json:
    """Without the top-level member that the path goes through: a body's neighbours are often its headers."""
    taken = path if path in record else path.partition(".")[0]
    return {name: value for name, value in record.items() if name != taken}


def _parsed_object(value: Any, name: str) -> Json:
    value = parse(value, name) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise Rejected("invalid-shape", f"--field {name}: expected an object at that path")
    return value
