"""The record contract: the key is a stream's id, the value a provider's bare JSON, and the headers say the rest."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Final, Literal

import msgspec

from milena import ir

FORMAT: Final = "llm-format"
TO: Final = "llm-to"
KIND: Final = "llm-kind"
SEQ: Final = "llm-seq"
ATTEMPT: Final = "llm-attempt"
MODEL: Final = "llm-model"
STREAM: Final = "llm-stream"
STATUS: Final = "llm-status"
RETRY_AFTER: Final = "llm-retry-after"
CONTEXT: Final = "llm-context"
LOSSES: Final = "llm-losses"
OUTCOME: Final = "llm-outcome"
HEADERS: Final = frozenset(
    {FORMAT, TO, KIND, SEQ, ATTEMPT, MODEL, STREAM, STATUS, RETRY_AFTER, CONTEXT, LOSSES, OUTCOME}
)

Kind = Literal["request", "response", "error", "chunk", "end"]
Side = Literal["requests", "responses"]
Header = tuple[str, bytes | None]

OUTCOMES: Final = ("complete", "error", "cut", "gap", "timeout")
MAX_MODEL_BYTES: Final = 2048  # Bedrock's limit for a model's ARN, the longest name that any provider takes.

_KINDS: Final[dict[bytes, Kind]] = {
    b"request": "request",
    b"response": "response",
    b"error": "error",
    b"chunk": "chunk",
    b"end": "end",
}
_OUTCOMES: Final = {outcome.encode(): outcome for outcome in OUTCOMES}
_BOOLEANS: Final = {b"true": True, b"1": True, b"false": False, b"0": False}
_MAX_DIGITS: Final = 18  # Fits a signed 64-bit integer in any consumer's language.


class ContractError(Exception):
    """A record breaks the contract. `code` is `bad-header`, `unknown-format` or `missing-key`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Envelope(msgspec.Struct, gc=False):
    """What a record's headers say. `others` are the headers outside the contract, which pass through."""

    kind: Kind
    format: str | None = None
    to: tuple[str, ...] = ()
    seq: int | None = None
    attempt: int | None = None
    model: str | None = None
    stream: bool | None = None
    status: int | None = None
    retry_after: float | None = None
    context: str | None = None
    losses: tuple[str, ...] = ()
    outcome: str | None = None
    others: list[Header] = []

    def headers(self) -> list[Header]:
        """The headers that `read_envelope` reads back as this envelope."""
        texts = (
            (FORMAT, self.format),
            (TO, ",".join(self.to) or None),
            (KIND, self.kind),
            (SEQ, self.seq),
            (ATTEMPT, self.attempt),
            (MODEL, self.model),
            (STREAM, None if self.stream is None else str(self.stream).lower()),
            (STATUS, self.status),
            (RETRY_AFTER, self.retry_after),
            (CONTEXT, self.context),
            (LOSSES, ",".join(self.losses) or None),
            (OUTCOME, self.outcome),
        )
        return [*((name, str(value).encode()) for name, value in texts if value is not None), *self.others]


def read_envelope(
    headers: Iterable[Header], side: Side = "responses", defaults: Mapping[str, bytes] | None = None
) -> Envelope:
    """Reads and checks a record's headers, laid over a route's `defaults`.

    Of a repeated header the last counts, as in Kafka's own clients, and an empty one counts as absent. This runs once
    for every chunk, so it tests for each header in line and does not loop over a table of parsers.
    """
    found = dict(defaults) if defaults else {}
    others = []
    for header in headers:
        name, value = header
        if name not in HEADERS:
            others.append(header)
        elif value:
            found[name] = value

    get = found.get
    envelope = Envelope(_KINDS.get(get(KIND, b"")) or _implied_kind(found, side), others=others)
    if value := get(FORMAT):
        envelope.format = _format(value)
    if value := get(TO):
        envelope.to = _targets(value)
    if value := get(SEQ):
        envelope.seq = _count(SEQ, value)
    if value := get(ATTEMPT):
        envelope.attempt = _count(ATTEMPT, value)
    if value := get(MODEL):
        envelope.model = _model(value)
    if value := get(STREAM):
        envelope.stream = _stream(value)
    if value := get(STATUS):
        envelope.status = _status(value)
    if value := get(RETRY_AFTER):
        envelope.retry_after = _seconds(value)
    if value := get(CONTEXT):
        envelope.context = _text(CONTEXT, value)
    if value := get(LOSSES):
        envelope.losses = tuple(_text(LOSSES, value).split(","))
    if value := get(OUTCOME):
        envelope.outcome = _OUTCOMES.get(value)
        if envelope.outcome is None:
            raise _bad(OUTCOME, f"one of {', '.join(OUTCOMES)}")
    return envelope


def encode_value(body: object) -> bytes:
    """Bytes and text, such as Chat's terminator or a proxy's error page, travel bare as they did over HTTP."""
    if isinstance(body, bytes):
        return body
    return body.encode() if isinstance(body, str) else msgspec.json.encode(body)


def require_key(key: bytes | None, kind: Kind) -> bytes:
    """A stream's records need a key: without one they spread over the partitions and have no order."""
    if not key:
        raise ContractError("missing-key", f"a record of kind {kind} needs its stream's id as the key")
    return key


def last_header(headers: Iterable[Header], name: str) -> bytes | None:
    """One header's raw value, for a record whose envelope cannot be read."""
    return {header: value for header, value in headers if value}.get(name)


def _implied_kind(found: Mapping[str, bytes], side: Side) -> Kind:
    if KIND in found:
        raise _bad(KIND, f"one of {', '.join(_KINDS.values())}")
    if side == "requests":
        return "request"
    if SEQ in found:
        return "chunk"
    return "error" if STATUS in found and _status(found[STATUS]) >= 400 else "response"


def _bad(name: str, expected: str) -> ContractError:
    return ContractError("bad-header", f"header {name} must be {expected}")


def _text(name: str, value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise _bad(name, "UTF-8 text") from None


def _known_format(header: str, name: str) -> str:
    if name not in ir.format_names():
        message = f"header {header} names an unknown format; the formats are {', '.join(ir.format_names())}"
        raise ContractError("unknown-format", message)
    return name


@lru_cache(maxsize=64)
def _format(value: bytes) -> str:
    return _known_format(FORMAT, _text(FORMAT, value))


@lru_cache(maxsize=64)
def _targets(value: bytes) -> tuple[str, ...]:
    names = dict.fromkeys(name.strip() for name in _text(TO, value).split(","))
    return tuple(_known_format(TO, name) for name in names)


def _count(name: str, value: bytes) -> int:
    if not value.isdigit() or len(value) > _MAX_DIGITS:
        raise _bad(name, "a whole number from 0, in decimal digits")
    return int(value)


def _model(value: bytes) -> str:
    if len(value) > MAX_MODEL_BYTES:
        raise _bad(MODEL, f"at most {MAX_MODEL_BYTES} bytes long")
    return _text(MODEL, value)


def _stream(value: bytes) -> bool:
    stream = _BOOLEANS.get(value.lower())
    if stream is None:
        raise _bad(STREAM, "true or false")
    return stream


def _status(value: bytes) -> int:
    if len(value) != 3 or not value.isdigit() or not 100 <= int(value) <= 599:
        raise _bad(STATUS, "an HTTP status from 100 to 599")
    return int(value)


def _seconds(value: bytes) -> float | None:
    """HTTP also allows a date here. It is only a hint, so an answer is not refused for one that is unreadable."""
    try:
        seconds = float(value)
    except ValueError:
        return None
    return seconds if 0 <= seconds < float("inf") else None
