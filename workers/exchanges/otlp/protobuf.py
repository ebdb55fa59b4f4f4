"""OTLP's protobuf, turned into the spans and log events of its JSON.

An export is three nested lists: of resources, their scopes, and those scopes' spans or events. The library parses only
whole messages, so the two outer levels are walked here, and it gets one span at a time. Memory then stays level, and a
file that was cut gives all that lies before the cut. Exports that follow one another are one longer list, and the
Collector's file exporter writes each after its length in four bytes.
"""

import base64
import re
from collections.abc import Callable, Iterator

from milena.ir import MAX_BODY_BYTES
from milena.ir.model import Json
from milena.workers.exchanges.exceptions import Rejected

MODULE, EXTRA = "opentelemetry.proto", "otel"
# There is no magic number: only the first resource's tag, its length, and the tag of one of its members.
# A length of one byte looks like text, so there a member must follow that no text has.
START = re.compile(
    rb"([\x00-\x09]...)?\n([\x80-\xff]{1,4}[\x00-\x7f][\n\x12\x1a]|[^\n](\n\0)?\x12|.\n.\n.\n.[\w.-]+\x12)", re.DOTALL
)

Read = Callable[[int], bytes]

_RESOURCE_TAG, _LIST_TAG = 0x0A, 0x12  # the fields 1 and 2, each with a length
_HAS_LENGTH = 2
_IDS = ("traceId", "spanId", "parentSpanId")
_DAMAGED = "OTLP's protobuf is cut or damaged from here on"


def decode(read: Read) -> Iterator[Json]:
    """Each span or log event. `read` gives as many bytes as it is asked for, and fewer only at the end."""
    wire = _Wire(read)
    while first := read(1):
        if first[0] != _RESOURCE_TAG:
            wire.take(3)  # the rest of an export's length
            if wire.take(1)[0] != _RESOURCE_TAG:
                raise Rejected("unreadable-file", _DAMAGED)
        for scope_size in wire.listed(wire.number()):
            for size in wire.listed(scope_size):
                yield _record(wire.take(size))


class _Wire:
    def __init__(self, read: Read) -> None:
        self._read, self._position = read, 0

    def take(self, size: int) -> bytes:
        if size > MAX_BODY_BYTES or len(data := self._read(size)) < size:
            raise Rejected("unreadable-file", _DAMAGED)
        self._position += size
        return data

    def number(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise Rejected("unreadable-file", _DAMAGED)

    def listed(self, size: int) -> Iterator[int]:
        """The size of each item in the list of the message that begins here. The caller takes the item."""
        end = self._position + size
        while self._position < end:
            tag, length = self.number(), self.number()
            if tag & 7 != _HAS_LENGTH or self._position + length > end:
                raise Rejected("unreadable-file", _DAMAGED)
            if tag == _LIST_TAG:
                yield length
            else:
                self.take(length)


def _record(data: bytes) -> Json:
    """Nothing says which signal an export is of. But spans and events keep their ids and times in other fields."""
    from google.protobuf.json_format import MessageToDict
    from google.protobuf.message import DecodeError
    from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
    from opentelemetry.proto.trace.v1.trace_pb2 import Span

    for kind in (Span, LogRecord):
        try:
            message = kind.FromString(data)
        except DecodeError:
            continue
        if isinstance(message, LogRecord):
            is_of_this_kind = bool(message.observed_time_unix_nano or message.time_unix_nano)
        else:
            has_ids = (len(message.trace_id), len(message.span_id)) == (16, 8)
            is_of_this_kind = has_ids or bool(message.start_time_unix_nano)
        if is_of_this_kind:
            record: Json = MessageToDict(message, use_integers_for_enums=True)
            return record | {name: base64.b64decode(record[name]).hex() for name in _IDS if name in record}
    raise Rejected("unreadable-file", "this is protobuf, but from here on it holds no spans or log events of OTLP")
