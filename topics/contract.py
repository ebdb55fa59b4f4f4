"""The record contract: the key is its sender's own, the value a provider's bare JSON, and the headers say the rest.

An `Envelope` is one record's headers, typed. Its `call` holds the facts of the call that the record belongs to. An
executor need copy only llm-context from a request to its answer, so the facts that an answer needs travel inside that
header, beside the core's own context. The headers of the same facts are there for people and other programs to read.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from hashlib import sha256
from typing import Any, Final, Literal, TypeAlias

import msgspec

from milena.ir.context import Context
from milena.ir.context_text import context_json, context_text
from milena.ir.formats import format_names
from milena.ir.jsonio import decode_as, decoder, dump
from milena.ir.model import OPERATIONS, Operation
from milena.ir.native import replace
from milena.topics.attempts import AttemptRecord
from milena.topics.exceptions import ContractError

FORMAT: Final = "llm-format"
TO: Final = "llm-to"
KIND: Final = "llm-kind"
OPERATION: Final = "llm-operation"
SEQ: Final = "llm-seq"
ATTEMPT: Final = "llm-attempt"
KEEP_FIRST: Final = "llm-keep-first"
MODEL: Final = "llm-model"
STREAM: Final = "llm-stream"
STATUS: Final = "llm-status"
RETRY_AFTER: Final = "llm-retry-after"
CONTEXT: Final = "llm-context"
LOSSES: Final = "llm-losses"
OUTCOME: Final = "llm-outcome"
DEADLINE: Final = "llm-deadline"
PRIORITY: Final = "llm-priority"
EXECUTE: Final = "llm-execute"
FALLBACKS: Final = "llm-fallbacks"
ORIGIN: Final = "llm-origin"
CALL_ID: Final = "llm-call-id"
FAILURE: Final = "llm-failure"
PROVIDER: Final = "llm-provider"
PROVIDER_MODEL: Final = "llm-provider-model"
PROVIDER_MS: Final = "llm-provider-ms"
REQUEST_ID: Final = "llm-provider-request-id"
REQUEST_LOSSES: Final = "llm-request-losses"
TARGET: Final = "llm-target"
REJECTED: Final = "llm-rejected"
REPLY_PARTITION: Final = "llm-reply-partition"
ACCOUNT: Final = "llm-account"
_OF_BODIES: Final = (FORMAT, TO, KIND, OPERATION, SEQ, ATTEMPT, MODEL, STREAM, STATUS, RETRY_AFTER, CONTEXT, LOSSES)
_OF_REQUESTS: Final = (CALL_ID, DEADLINE, PRIORITY, EXECUTE, FALLBACKS, ORIGIN, REPLY_PARTITION, FAILURE)
_OF_ANSWERS: Final = (OUTCOME, PROVIDER, PROVIDER_MODEL, PROVIDER_MS, REQUEST_ID, REQUEST_LOSSES, TARGET, REJECTED)
HEADERS: Final = frozenset((*_OF_BODIES, *_OF_REQUESTS, *_OF_ANSWERS, KEEP_FIRST, ACCOUNT))
# These two pass from a request to its provider's executor as any header outside the contract does.
ANTHROPIC_BETA: Final = "anthropic-beta"
WANTS_KEEP_ALIVES: Final = ("llm-keep-alive", b"true")
# These two pass through as well, and a new call takes them into its facts.
JOB: Final = "llm-job"
REPEATS: Final = "llm-repeats"
CALLER: Final = "llm-caller"  # It counts only on a gateway's own input, and passes on to no other record.
SENT_FROM_FILE: Final = "milena-exchange"  # `milena send` labels its records with this, and workers pass it through.

Kind: TypeAlias = Literal["request", "failover", "response", "error", "chunk", "end"]
Priority: TypeAlias = Literal["interactive", "batch"]
Side: TypeAlias = Literal["requests", "responses"]
Header: TypeAlias = tuple[str, bytes | None]

OUTCOMES: Final = ("complete", "error", "cut", "gap", "timeout")
MAX_TARGETS: Final = 32
MAX_JOB_BYTES: Final = 256  # Every chunk of a call's answer repeats its job's name.
MAX_MODEL_BYTES: Final = 2048  # Bedrock's limit for a model's ARN, the longest name that any provider takes.

_KINDS: Final[dict[bytes, Kind]] = {
    b"request": "request",
    b"failover": "failover",
    b"response": "response",
    b"error": "error",
    b"chunk": "chunk",
    b"end": "end",
}
_PRIORITIES: Final[dict[bytes, Priority]] = {b"interactive": "interactive", b"batch": "batch"}
_OUTCOMES: Final = {outcome.encode(): outcome for outcome in OUTCOMES}
_OPERATIONS: Final = {operation.encode(): operation for operation in OPERATIONS}
_BOOLEANS: Final = {b"true": True, b"1": True, b"false": False, b"0": False}
_MAX_DIGITS: Final = 18  # Fits a signed 64-bit integer in any consumer's language.


class RecordLocation(msgspec.Struct, gc=False):
    """Where a record lies in Kafka. Each record makes one, and a named tuple is slow to make."""

    topic: str
    partition: int
    offset: int

    def __iter__(self) -> Iterator[Any]:
        return iter((self.topic, self.partition, self.offset))

    def __str__(self) -> str:
        return f"{self.topic}/{self.partition}/{self.offset}"

    @staticmethod
    def parse(text: str | None) -> "RecordLocation | None":
        try:
            topic, partition, offset = (text or "").split("/")
            return RecordLocation(topic, int(partition), int(offset))
        except ValueError:
            return None


class CallFacts(msgspec.Struct, omit_defaults=True, gc=False):
    """What is known of a call, on each of its records. Waiting calls and open streams store these names."""

    id: str | None = None
    """None for a request that is only translated, and for the calls of release 0.2."""
    route: str | None = None
    """The route that its request came in on. Its answer goes to one of that route's topics."""
    reply_partition: int | None = None
    """The partition of that topic at which the caller waits, if it named one."""
    branch: str | None = None
    """Which of its request's targets it is for, if there were several."""
    provider: str | None = None
    """The present choice."""
    fallbacks: tuple[str, ...] = ()
    """The choices that are left."""
    failovers: int = 0
    """How often it has been handed back to a worker."""
    faults: int = 0
    """The attempts that it has used up with the present choice before the last of those times."""
    signatures: Literal["refused", "dropped"] | None = None
    """The present choice has refused the history's signatures, and then a worker has left them out."""
    deadline: int | None = None
    """By when its answer must begin, in milliseconds of Unix time."""
    priority: Priority | None = None
    """As its sender named it. Read `is_batch`."""
    origin: str | None = None
    """The `RecordLocation` of the caller's own request."""
    sent_at: int | None = None
    """That request's timestamp."""
    losses: tuple[str, ...] = ()
    """The codes of what the request lost, for the caller to be told."""
    uncounted_losses: tuple[tuple[str, str, int], ...] = ()
    """While it can still fail over: each code, its severity and its count, for the metrics if this choice answers."""
    caller: str | None = None
    """The name of its key at the gateway. Without one, its route is its caller."""
    job: str | None = None
    """Its sender's name for a group of calls."""
    repeats: str | None = None
    """The id of the call that it makes again."""
    attempts: tuple[AttemptRecord, ...] = ()
    """Those that it has had with its earlier choices."""
    request_body: str | None = None
    """The reference to its caller's own request, if that is in the store."""
    translated_body: str | None = None
    """The same for the translation that its present choice is sent."""
    step_budgets: dict[str, float] | None = None
    """If its caller is a step, that step's dollars by period. They hold at an executor that does not know the step."""

    @property
    def caller_name(self) -> str:
        """Under which `[callers]` may limit it. Only the calls of release 0.2 have none."""
        return self.caller or self.route or ""

    @property
    def is_batch(self) -> bool:
        """Unless its sender says otherwise, someone is waiting for a call that has a deadline."""
        return self.deadline is None if self.priority is None else self.priority == "batch"

    def take_headers_of(self, request: "CallFacts") -> None:
        """Take over the facts that travel only in a request's own headers."""
        self.deadline, self.fallbacks = request.deadline, request.fallbacks
        self.priority = request.priority or self.priority


def call_id(route: str, key: bytes) -> str:
    """The id of a call whose key is new. Its sender can know it beforehand, and no other route can claim it."""
    return sha256(route.encode() + b"/" + key).hexdigest()[:32]


def branch_id(request_id: str, branch: str | None) -> str:
    """Each of a request's several targets is a call of its own."""
    return call_id(request_id, branch.encode()) if branch else request_id


def write_context(context: Context, call: CallFacts) -> str:
    """The value of llm-context. Every chunk repeats it, so it leaves out what only requests need.

    A provider's executor repeats the echo on no chunk but the first, so there it has room to be whole.
    """
    if call.deadline is not None or call.priority or call.fallbacks:
        call = replace(call, deadline=None, priority=None if call.is_batch else "interactive", fallbacks=())
    return context_text(context, call.provider is not None, dump(call))


def read_context(encoded: str) -> tuple[Context, CallFacts]:
    """Raises TranslationError. A context that the library made has no facts."""
    data = context_json(encoded)
    context: Context = decode_as(_decode_context, data, "invalid-context", "a whole context")
    call: CallFacts = decode_as(_decode_facts, data, "invalid-context", "a whole context")
    return context, call


_decode_context: Final = decoder(Context)
_decode_facts: Final = decoder(CallFacts)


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
    call: CallFacts = msgspec.field(default_factory=CallFacts)
    execute: bool | None = None
    operation: Operation = "chat"
    provider_model: str | None = None
    provider_ms: int | None = None
    rejected: str | None = None
    failure: bytes | None = None  # Of a failover: the error for its caller, if no fallback can take it.
    request_id: str | None = None  # The provider's own.
    keep_first: bool | None = None  # Of an answer: it gives way to any that its call has begun to get.
    account: bytes | None = None  # Of an answer or a failover: its executor's `Account`. It is not passed on.

    @property
    def is_request(self) -> bool:
        """A failover holds the caller's request too."""
        return self.kind == "request" or self.kind == "failover"

    @property
    def is_to_be_executed(self) -> bool:
        """What `milena send` read from a log has had its answer. Release 0.1 marked that with its label alone."""
        return last_header(self.others, SENT_FROM_FILE) is None if self.execute is None else self.execute

    def headers(self) -> list[Header]:
        """The headers that `read_envelope` reads back as this envelope."""
        written: list[Header] = []
        _write(written, FORMAT, self.format)
        _write(written, TO, ",".join(self.to) if self.to else None)
        _write(written, KIND, self.kind)
        _write(written, OPERATION, None if self.operation == "chat" else self.operation)
        _write(written, SEQ, self.seq)
        _write(written, ATTEMPT, self.attempt)
        _write(written, KEEP_FIRST, self.keep_first)
        _write(written, MODEL, self.model)
        _write(written, STREAM, self.stream)
        _write(written, STATUS, self.status)
        _write(written, RETRY_AFTER, self.retry_after)
        _write(written, CONTEXT, self.context)
        _write(written, LOSSES, ",".join(self.losses) if self.losses else None)
        _write(written, OUTCOME, self.outcome)
        if self.is_request:
            _write(written, DEADLINE, self.call.deadline)
            _write(written, PRIORITY, self.call.priority)
            _write(written, EXECUTE, self.execute)
            _write(written, FALLBACKS, ",".join(self.call.fallbacks) if self.call.fallbacks else None)
            _write(written, ORIGIN, self.call.origin)
            _write(written, FAILURE, self.failure)
        if self.account is not None:
            written.append((ACCOUNT, self.account))
        return self._with_passed_on(written)

    def passed_on(self) -> list[Header]:
        """The headers that say whose record this is, and that its translation keeps."""
        return self._with_passed_on([])

    def _with_passed_on(self, written: list[Header]) -> list[Header]:
        call = self.call
        _write(written, CALL_ID, call.id)
        _write(written, REPLY_PARTITION, call.reply_partition)
        _write(written, PROVIDER_MS, self.provider_ms)
        _write(written, REQUEST_ID, self.request_id)
        if not self.is_request:
            _write(written, PROVIDER, call.provider)
            _write(written, PROVIDER_MODEL, self.provider_model)
            _write(written, REQUEST_LOSSES, ",".join(call.losses) if call.losses else None)
            _write(written, TARGET, call.branch)
            _write(written, REJECTED, self.rejected)
        written.extend(self.others)
        return written


def _write(headers: list[Header], name: str, value: object) -> None:
    if isinstance(value, str):
        headers.append((name, value.encode()))
    elif isinstance(value, bool):
        headers.append((name, b"true" if value else b"false"))
    elif value is not None:
        headers.append((name, value if isinstance(value, bytes) else str(value).encode()))


def read_envelope(
    headers: Iterable[Header],
    side: Side = "responses",
    defaults: Mapping[str, bytes] | None = None,
    providers: Collection[str] = (),
) -> Envelope:
    """Reads and checks a record's headers, laid over a route's `defaults`. A target may be one of `providers`.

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

    envelope = Envelope(_KINDS.get(found.get(KIND, b"")) or _implied_kind(found, side), others=others)
    if value := found.get(FORMAT):
        envelope.format = _format(value)
    if value := found.get(TO):
        envelope.to = _targets(TO, value, providers)
    if value := found.get(OPERATION):
        if value not in _OPERATIONS:
            raise _bad(OPERATION, f"one of {', '.join(OPERATIONS)}")
        envelope.operation = _OPERATIONS[value]
    if value := found.get(SEQ):
        envelope.seq = _count(SEQ, value)
    if value := found.get(ATTEMPT):
        envelope.attempt = _count(ATTEMPT, value)
    if value := found.get(KEEP_FIRST):
        envelope.keep_first = _boolean(KEEP_FIRST, value)
    if value := found.get(MODEL):
        envelope.model = _model(value)
    if value := found.get(STREAM):
        envelope.stream = _boolean(STREAM, value)
    if value := found.get(STATUS):
        envelope.status = _status(value)
    if value := found.get(RETRY_AFTER):
        envelope.retry_after = _seconds(value)
    if value := found.get(CONTEXT):
        envelope.context = _text(CONTEXT, value)
    if value := found.get(LOSSES):
        envelope.losses = tuple(_text(LOSSES, value).split(","))
    if value := found.get(OUTCOME):
        envelope.outcome = _OUTCOMES.get(value)
        if envelope.outcome is None:
            raise _bad(OUTCOME, f"one of {', '.join(OUTCOMES)}")
    _read_call_headers(found, envelope, providers)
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
    last = None
    for header, value in headers:
        if header == name and value:
            last = value
    return last


def _read_call_headers(found: dict[str, bytes], envelope: Envelope, providers: Collection[str]) -> None:
    """Labels only inform, so a record is not refused for one that is unreadable."""
    call = envelope.call
    call.id, call.reply_partition = _label(found, CALL_ID), _number_label(found, REPLY_PARTITION)
    envelope.provider_ms, envelope.request_id = _number_label(found, PROVIDER_MS), _label(found, REQUEST_ID)
    if envelope.kind != "request":
        envelope.account = found.get(ACCOUNT)
    if not envelope.is_request:
        call.provider, envelope.provider_model = _label(found, PROVIDER), _label(found, PROVIDER_MODEL)
        call.branch, envelope.rejected = _label(found, TARGET), _label(found, REJECTED)
        if losses := _label(found, REQUEST_LOSSES):
            call.losses = tuple(losses.split(","))
        return
    call.origin, envelope.failure = _label(found, ORIGIN), found.get(FAILURE)
    if value := found.get(DEADLINE):
        call.deadline = _count(DEADLINE, value)
    if value := found.get(PRIORITY):
        call.priority = _PRIORITIES.get(value)
        if call.priority is None:
            raise _bad(PRIORITY, "interactive or batch")
    if value := found.get(EXECUTE):
        envelope.execute = _boolean(EXECUTE, value)
    if value := found.get(FALLBACKS):
        # A provider may have left the configuration while the request waited, which only costs it that fallback.
        names = _text(FALLBACKS, value).split(",")[:MAX_TARGETS]
        call.fallbacks = tuple(name for name in names if name.partition("/")[0] in providers)


def _label(found: dict[str, bytes], name: str) -> str | None:
    value = found.get(name)
    return value.decode("utf-8", "replace") if value else None


def _number_label(found: dict[str, bytes], name: str) -> int | None:
    value = found.get(name)
    return int(value) if value and value.isdigit() and len(value) <= _MAX_DIGITS else None


def _implied_kind(found: dict[str, bytes], side: Side) -> Kind:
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


def _known_format(header: str, name: str, providers: Collection[str] = ()) -> str:
    if not is_format(name):
        message = f"header {header} names an unknown format; the formats are {', '.join(format_names())}"
        if providers:
            message += f", and the providers {', '.join(providers)}"
        raise ContractError("unknown-format", message)
    return name


def is_format(name: str) -> bool:
    return name in _format_names()


@cache
def _format_names() -> frozenset[str]:
    return frozenset(format_names())


def _format(value: bytes) -> str:
    return _known_format(FORMAT, _text(FORMAT, value))


def _targets(header: str, value: bytes, providers: Collection[str]) -> tuple[str, ...]:
    text = _text(header, value)
    targets = tuple(dict.fromkeys([name.strip() for name in text.split(",")])) if "," in text else (text.strip(),)
    for target in targets:
        if target.partition("/")[0] not in providers:
            _known_format(header, target, providers)
    if len(targets) > MAX_TARGETS or any(len(target) > MAX_MODEL_BYTES for target in targets):
        raise _bad(header, f"at most {MAX_TARGETS} targets of up to {MAX_MODEL_BYTES} characters")
    return targets


def _count(name: str, value: bytes) -> int:
    if not value.isdigit() or len(value) > _MAX_DIGITS:
        raise _bad(name, "a whole number from 0, in decimal digits")
    return int(value)


def _model(value: bytes) -> str:
    if len(value) > MAX_MODEL_BYTES:
        raise _bad(MODEL, f"at most {MAX_MODEL_BYTES} bytes long")
    return _text(MODEL, value)


def _boolean(name: str, value: bytes) -> bool:
    meaning = _BOOLEANS.get(value.lower())
    if meaning is None:
        raise _bad(name, "true or false")
    return meaning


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
