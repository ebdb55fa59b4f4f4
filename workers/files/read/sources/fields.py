"""Home-made wrappers, read through the paths that `--field` gives."""

from collections.abc import Mapping
from typing import Any

from milena.workers.files.exceptions import Rejected
from milena.workers.files.exchange import Exchange, Json
from milena.workers.files.read.json_text import parse, parsed
from milena.workers.files.read.sources import log, unwrap

_LOG_MEMBERS = ("id", "format", "model", "stream", "status", *log.BODIES)


def read_fields(record: Json, fields: Mapping[str, str], file: str) -> Exchange:
    """`record` names where a record of a known kind lies. `request.NAME` sets one member of the request."""
    if "record" in fields:
        inner = _parsed_object(_find(record, fields["record"]), "record")
        others = {name: path for name, path in fields.items() if name != "record"}
        return read_fields(inner, others, file) if others else unwrap(inner, file)

    line = {name: _find(record, path) for name, path in fields.items() if name in _LOG_MEMBERS}
    for name, path in fields.items():
        if name.startswith("request.") and (value := _find(record, path)) is not None:
            request = _parsed_object(line.get("request") or {}, "request")
            held_as_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
            line["request"] = request | {name.removeprefix("request."): parsed(value) if held_as_json else value}

    # A wrapper's own `status` or `format` means something else, unless the bodies are where the log has them.
    names_bodies = any(name.startswith(log.BODIES) for name in fields)
    foreign = ("status", "format", *log.BODIES) if names_bodies else ()
    rest: Json = record
    for path in fields.values():
        rest = _without(rest, path)
    line |= {f"wrapper_{name}" if name in foreign else name: value for name, value in rest.items() if name not in line}
    if all(line.get(name) is None for name in log.BODIES):
        raise Rejected("unknown-envelope", "found no request, response or chunks at the paths that --field gives")
    exchange = log.read({name: value for name, value in line.items() if value is not None or name in rest}, file)
    exchange.envelope = "fields"
    return exchange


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
