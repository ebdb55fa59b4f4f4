"""What a step keeps in the changelog. Whatever a release has written here, every later release must read.

All of it lies in the changelog's partition of the same number as the step's partition of answers, under that topic's
name. Each value starts with a version byte.

    "e" + 8-byte number       MessagePack of an Event, numbered in the order of their coming
    "o" + 8-byte number       that event's output, while it waits for an earlier event of its key
    "i" + topic/partition     MessagePack of the ReadPosition in an input, the replays or the answers
    "s"                       MessagePack of the Layout

The structs are stored as arrays. So their names and their fields' names may change, but their fields' order may not.
"""

from collections.abc import Iterator, Mapping
from typing import Final

import msgspec
from msgspec import Struct

from milena.topics.exceptions import SetupError
from milena.topics.kafka.records import FetchedRecord, Partition

VERSION: Final = 1
LAYOUT_KEY: Final = b"s"

_EVENT, _OUTPUT, _POSITION = b"e", b"o", b"i"
_VERSION_BYTE: Final = bytes([VERSION])


class Call(Struct, array_like=True, gc=False):
    """The call whose answer an event waits for. The events of one call of embeddings each have a copy."""

    key: bytes  # of its request and its answer. It is random, so that nobody can work out the call's id.
    operation: str
    asked_at: int  # Unix time
    answered_in: str = ""  # the topic of the name that its step had, if that has been renamed since


class Event(Struct, array_like=True, gc=False):
    number: int
    source: Partition
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    packed_headers: bytes
    decoded: bytes | None = None  # the value as JSON, if a schema registry describes it
    passes: bool = False  # It goes out as it is.
    call: Call | None = None
    repairs: int = 0
    output: bytes | None = None  # Stored by itself, so that the event is not written twice.

    @property
    def json(self) -> bytes:
        return self.decoded or self.value or b""

    @property
    def record(self) -> FetchedRecord:
        return FetchedRecord(self.offset, self.timestamp, self.key, self.value, self.packed_headers)

    @property
    def is_done(self) -> bool:
        return self.passes or self.output is not None

    @property
    def size(self) -> int:
        """Without its output."""
        return len(self.key or b"") + len(self.value or b"") + len(self.packed_headers) + len(self.decoded or b"")


class ReadPosition(Struct, array_like=True, gc=False):
    offset: int  # of the next record to take
    topic_id: bytes | None
    leader_epoch: int  # of the record before `offset`


class Layout(Struct, array_like=True, gc=False):
    """What the parts of a step have agreed on. translator/steps/inputs.py says how."""

    owners: int  # An input's partition P belongs to the partition P % owners of the answers. This never changes.
    input: str
    starts: list[int]  # where reading began, in each partition that the input had then
    input_partitions: int  # The input has grown to so many, and this part has written all that came before.
    output: str = ""
    output_partitions: int = 0  # over which keys have been spread
    saves: int = 0  # of this part. The group's offset names the number too, which shows a changelog that is behind.


_encode: Final = msgspec.msgpack.Encoder().encode


def encode(value: Event | ReadPosition | Layout) -> bytes:
    return _VERSION_BYTE + _encode(value)


def encode_output(output: bytes) -> bytes:
    return _VERSION_BYTE + output


def event_key(number: int) -> bytes:
    return _EVENT + number.to_bytes(8)


def output_key(number: int) -> bytes:
    return _OUTPUT + number.to_bytes(8)


def position_key(partition: Partition) -> bytes:
    return _POSITION + f"{partition.topic}/{partition.partition}".encode()


def count_events(stored: Mapping[bytes, bytes]) -> int:
    return sum(key.startswith(_EVENT) for key in stored)


def read_events(stored: Mapping[bytes, bytes]) -> Iterator[Event]:
    """In the order of their coming."""
    decode = msgspec.msgpack.Decoder(Event).decode
    for key in sorted(key for key in stored if key.startswith(_EVENT)):
        event = decode(_without_version(stored[key]))
        if output := stored.get(output_key(event.number)):
            event.output = _without_version(output)
        yield event


def with_calls_answered_in(stored: Mapping[bytes, bytes], topic: str) -> dict[bytes, bytes]:
    """Each call that is out names `topic`, unless it has named an earlier one."""
    changed = dict(stored)
    for event in read_events(stored):
        if event.call and not event.is_done and not event.call.answered_in:
            event.call.answered_in = topic
            changed[event_key(event.number)] = encode(event)
    return changed


def positions_in(stored: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    return {key: value for key, value in stored.items() if key.startswith(_POSITION)}


def read_position(stored: Mapping[bytes, bytes], partition: Partition) -> ReadPosition | None:
    value = stored.get(position_key(partition))
    return msgspec.msgpack.decode(_without_version(value), type=ReadPosition) if value else None


def read_layout(stored: Mapping[bytes, bytes]) -> Layout | None:
    value = stored.get(LAYOUT_KEY)
    return msgspec.msgpack.decode(_without_version(value), type=Layout) if value else None


def _without_version(value: bytes) -> bytes:
    if value[:1] > _VERSION_BYTE:
        raise SetupError(
            f"the changelog holds a step's state of version {value[0]}, and this release reads up to {VERSION}: "
            "upgrade Milena"
        )
    return value[1:]
