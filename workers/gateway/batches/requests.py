"""A batch's requests: checked as they came, and then stored one to a line, after a line with the version.

Only what holds a batch together is checked here: its JSON, its ids and its endpoint. A request's body is a worker's to
judge, so a bad one fails alone.
"""

import hashlib
import io
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, cast

import msgspec

from milena.ir import TranslationError, parse_json
from milena.ir.jsonio import dump
from milena.topics.store import CallerStore
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.exchanges.exchange import json_line
from milena.workers.exchanges.readers import openai_batch
from milena.workers.files.read.containers.cursor import TextCursor
from milena.workers.files.read.containers.json_values import plain_json_records, records_in_member
from milena.workers.files.read.inputs import as_text_stream
from milena.workers.files.records import FileRecord
from milena.workers.gateway.batches.stored import REQUESTS, Fault, Order, Versioned
from milena.workers.gateway.conversations.items import for_provider, input_items

_MOST_FAULTS = 100
_LONGEST_ID = 512
_NOT_IN_A_BATCH = ("stream_options", "background")


class _Line(msgspec.Struct):
    custom_id: Any = None
    method: Any = "POST"
    url: Any = None
    body: msgspec.Raw = msgspec.Raw()
    params: msgspec.Raw = msgspec.Raw()


_decode_line = msgspec.json.Decoder(_Line).decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Invalid(Exception):
    """Its arguments are a Fault's code, message and parameter."""


@dataclass
class Checked:
    total: int = 0
    faults: list[Fault] = field(default_factory=list)
    digest: bytes = b""


def check_requests(order: Order, received: IO[bytes], checked: IO[bytes]) -> Checked:
    """Copies the requests from one file, which it closes, to the other. It takes seconds, so give it a thread."""
    result, digest, ids = Checked(), hashlib.sha256(), set[str]()
    is_listed, most = order.rules.wrapper is not None, order.rules.max_requests
    checked.write(json_line(Versioned()))
    received.seek(0)
    cursor = TextCursor(as_text_stream(cast("io.BufferedReader[Any]", received), None))
    for record in records_in_member(cursor, "requests") if is_listed else plain_json_records(cursor):
        if result.total == most:
            result.faults.append(Fault("too_many_requests", f"A batch may hold at most {most:,} requests."))
            break
        try:
            line = _checked_line(order, record, ids)
            checked.write(line)
            digest.update(line)
        except _Invalid as invalid:
            code, message, param = invalid.args
            result.faults.append(Fault(code, message, param, result.total if is_listed else record.line))
            if is_listed or len(result.faults) == _MOST_FAULTS:
                break
        result.total += 1
    if cursor.damage:
        result.faults.append(Fault("invalid_json_line", "The text cannot be read from here on.", None, cursor.line))
    if not (result.total or result.faults):
        result.faults.append(Fault("empty_file", "A batch needs at least one request."))
    result.digest = digest.digest()
    return result


def _checked_line(order: Order, record: FileRecord, ids: set[str]) -> bytes:
    line, rules = _parsed(record), order.rules
    custom_id, longest = line.custom_id, rules.max_id_length or _LONGEST_ID
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= longest):
        raise _Invalid("invalid_custom_id", f"The custom_id must be text of 1 to {longest} characters.", "custom_id")
    if rules.illegal_in_id and rules.illegal_in_id.search(custom_id):
        raise _Invalid("invalid_custom_id", "The custom_id may hold only a-z, A-Z, 0-9, _ and -.", "custom_id")
    if custom_id in ids:
        raise _Invalid("duplicate_custom_id", "An earlier request has the same custom_id.", "custom_id")
    ids.add(custom_id)
    name, body = ("params", bytes(line.params)) if rules.wrapper else ("body", bytes(line.body))
    if not body.startswith(b"{"):
        raise _Invalid("missing_required_parameter", f"The request needs an object in `{name}`.", name)
    if order.endpoint:
        _check_address(order, line)
    if order.format == "openai-responses":
        body = _with_providers_ids(body)
    return b"%b\t%b\n" % (msgspec.json.encode(custom_id), _for_a_whole_answer(body).replace(b"\n", b" "))


def _with_providers_ids(body: bytes) -> bytes:
    """A request may hold the items of a stored response, which have Milena's ids."""
    with suppress(TranslationError):
        request = parse_json(body, exact=True)
        given = input_items(request) or []
        if (sent := list(map(for_provider, given))) != given:
            return dump(request | {"input": sent})
    return body


def _for_a_whole_answer(body: bytes) -> bytes:
    """A provider of the request's own format would refuse the stream's options, or answer only that it is queued."""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        members = _decode_members(body)
        if members.keys() & _NOT_IN_A_BATCH:
            return msgspec.json.encode({name: value for name, value in members.items() if name not in _NOT_IN_A_BATCH})
    return body


def _parsed(record: FileRecord) -> _Line:
    if record.fault:
        raise _Invalid("invalid_json_line", f"This cannot be read: {record.fault[1]}.", None)
    data = record.text.encode(errors="surrogateescape")
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return _decode_line(data)
    try:  # The core takes a little more, such as half of a character, and says where a fault is.
        return _decode_line(msgspec.json.encode(parse_json(data, exact=True)))
    except (TranslationError, msgspec.ValidationError) as error:
        raise _Invalid("invalid_json_line", f"This is not a JSON object: {error}", None) from None


def _check_address(order: Order, line: _Line) -> None:
    if line.method != "POST":
        raise _Invalid("invalid_method", "The method must be POST.", "method")
    with suppress(Rejected):
        if line.url == order.endpoint or openai_batch.read_url(line.url) == (order.format, order.operation):
            return
    raise _Invalid("mismatched_url", f"The url must be the batch's endpoint, {order.endpoint}.", "url")


class Request(NamedTuple):
    number: int
    custom_id: str
    body: bytes


class StoredRequests:
    """Reads them in order. A batch may pause for hours, so no read of the store stays open."""

    def __init__(self, store: CallerStore, batch_id: str) -> None:
        self._store, self._id = store, batch_id
        self._lines: deque[bytes] = deque()
        self._offset = self.taken = 0

    async def take(self) -> Request:
        """There must be one left. Raises NotStored."""
        while not self._lines:
            await self._read_more()
        custom_id, _, body = self._lines.popleft().partition(b"\t")
        self.taken += 1
        return Request(self.taken - 1, msgspec.json.decode(custom_id), body)

    async def _read_more(self) -> None:
        with io.BytesIO() as data:
            async for piece in self._store.get_pieces(REQUESTS, self._id, self._offset):
                data.write(piece)
                if b"\n" in piece:
                    break
            *lines, _ = data.getvalue().split(b"\n")
        if not (lines and self._offset):  # This also refuses a thing that ends early.
            Versioned.decode(lines[0] if lines else b"")
        self._lines.extend(lines if self._offset else lines[1:])
        self._offset += sum(len(line) + 1 for line in lines)
