"""The changelog's format. Whatever a release has written here, every later release must read.

A stream has one *head*, replaced at each commit, and a *journal*, which only grows: first how the stream opened, then
the content that it keeps. Nothing large is written twice, so changelog traffic is linear in a stream's length.

    "h" + key                  a version byte, then MessagePack of Head or Finished
    "j" + 4-byte index + key   a piece of the journal, cut wherever the topic's size limit demands

The structs are stored as arrays. So their names and their fields' names may change, but their tags and the order of
their fields may not.
"""

from collections.abc import Mapping
from typing import cast

import msgspec
from msgspec import Struct

from milena.ir import Loss
from milena.topics.contract import Header
from milena.topics.exceptions import SetupError

VERSION = 1

Change = tuple[bytes, bytes | None]  # a key with its new value, or with None to delete it

_HEAD, _JOURNAL = b"h", b"j"
_VERSION_BYTE = bytes([VERSION])
_ARRAY_32 = b"\xdd"  # MessagePack's array marker: a count after it turns concatenated values into one list


class Opening(Struct, array_like=True, tag=0, gc=False):
    """The journal's first entry: what never changes during a stream."""

    offset: int  # of its first record
    source: str
    attempt: int | None
    model: str | None
    context: str | None
    others: list[Header]
    first_chunk: int  # its CRC-32, which tells a repeat from another stream under the same key
    partitions: list[tuple[str, int]]  # for each target: its name, and the output partition that it was given


class Addition(Struct, array_like=True, tag=1, gc=False):
    """What one target's translation has gained since the last commit."""

    target: str
    segment: bytes | None
    losses: list[Loss]
    loss_offset: int


class Head(Struct, array_like=True, tag=0, gc=False):
    """Where an open stream stands."""

    next_seq: int  # of the input
    entries: int  # in the journal
    pieces: int  # the changelog records that the journal is cut into
    targets: list[tuple[str, int, bytes]]  # for each target still open: its name, its next llm-seq, the core's head


class Finished(Struct, array_like=True, tag=1, gc=False):
    """Takes the place of the head once a stream has ended, or an answer has come whole."""

    source: str | None
    attempt: int
    next_seq: int  # for a whole answer, 1 if it went out as a stream, else 0
    first_chunk: int  # the CRC-32 of the first chunk, or of the whole answer
    whole: bool = False  # the answer came as one record


_encode = msgspec.msgpack.Encoder().encode
_decode_head = msgspec.msgpack.Decoder(Head | Finished).decode
_decode_journal = msgspec.msgpack.Decoder(list[Opening | Addition]).decode


def head_key(key: bytes) -> bytes:
    return _HEAD + key


def piece_key(key: bytes, index: int) -> bytes:
    return _JOURNAL + index.to_bytes(4) + key


def encode_head(head: Head | Finished) -> bytes:
    return _VERSION_BYTE + _encode(head)


def encode_journal(entries: list[Opening | Addition]) -> bytes:
    return b"".join(map(_encode, entries))


def read_heads(stored: Mapping[bytes, bytes]) -> dict[bytes, Head | Finished]:
    heads = {}
    for key, value in stored.items():
        if key.startswith(_HEAD):
            if value[:1] > _VERSION_BYTE:
                raise SetupError(
                    f"the changelog holds state of version {value[0]}, and this release reads up to {VERSION}: "
                    "upgrade Milena"
                )
            heads[key[1:]] = _decode_head(value[1:])
    return heads


def read_journal(stored: Mapping[bytes, bytes], key: bytes, head: Head) -> tuple[Opening, list[Addition], int]:
    """The opening, the additions and their size in bytes."""
    data = b"".join(stored[piece_key(key, index)] for index in range(head.pieces))
    opening, *additions = _decode_journal(_ARRAY_32 + head.entries.to_bytes(4) + data)
    return cast(Opening, opening), cast(list[Addition], additions), len(data)
