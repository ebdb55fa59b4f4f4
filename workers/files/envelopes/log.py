"""The exchange log, Milena's own file."""

from typing import Any

from milena.workers.files.envelopes.base import Envelope, http_status
from milena.workers.files.exchange import CONTEXT_MEMBER, Exchange, Json, as_text
from milena.workers.files.problems import Rejected

BODIES = ("request", "response", "chunks")


def _matches(record: Json) -> bool:
    # A Responses event such as `response.completed` also has a `response`.
    is_event = "sequence_number" in record and "type" in record
    return any(record.get(name) is not None for name in BODIES) and not is_event


def read(record: Json, file: str) -> Exchange:
    members = dict(record)
    _move_losses(members)
    for name in ("response_format", CONTEXT_MEMBER):  # true of the source only, so they must not pass through
        if isinstance(members.get(name), str):
            del members[name]
    training = record.get("training") is True
    delay = record.get("retry_after")
    return Exchange(
        id=record.get("id"),
        format=_text(record, "format") or "",
        model=_text(record, "model"),
        stream=record["stream"] if isinstance(record.get("stream"), bool) else None,
        status=_status(record.get("status")),
        retry_after=delay if type(delay) in (int, float) and 0 <= delay < 1e9 else None,  # type: ignore[operator]
        request=record.get("request"),
        response=record.get("response"),
        # Loggers that always write both leave `chunks` empty for a call that was not streamed.
        chunks=record.get("chunks") if record.get("response") is None else record.get("chunks") or None,
        response_format=as_text(record.get("response_format")),
        response_missing=as_text(record.get("response_missing")),
        not_run=record["not_run"] if record.get("not_run") in ("expired", "canceled") else None,
        training=training,
        non_preferred=record.get("non_preferred") if training else None,
        context=as_text(record.get(CONTEXT_MEMBER)),
        members=members,
    )


def _move_losses(members: Json) -> None:
    """`losses` always points into this run's source. Those of earlier runs are kept, one entry for each lossy run."""
    if losses := members.pop("losses", None):
        earlier = members.get("earlier_losses") or []
        entry = {"to": members.get("format"), "losses": losses}
        members["earlier_losses"] = [*earlier, entry] if isinstance(earlier, list) else [earlier, entry]


def _text(record: Json, name: str) -> str | None:
    if not isinstance(record.get(name), str | None):
        raise Rejected("invalid-shape", f"{name}: expected a string")
    return as_text(record.get(name))


def _status(value: Any) -> int | None:
    if value is None:
        return None
    if status := http_status(int(value) if isinstance(value, float) and value.is_integer() else value, 0):
        return status
    raise Rejected("invalid-shape", "status: expected an HTTP status, such as 200")


ENVELOPE = Envelope("log", _matches, read)
