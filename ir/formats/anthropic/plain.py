"""The shape of a chunk that holds nothing but a delta."""

from typing import ClassVar, Literal

import msgspec

from milena.ir.streams.plain import PlainChunk


class _Text(PlainChunk, tag="text_delta"):
    kind: ClassVar[str] = "text_delta"
    text: str


class _Thinking(PlainChunk, tag="thinking_delta"):
    kind: ClassVar[str] = "thinking_delta"
    text: str = msgspec.field(name="thinking")


class _Arguments(PlainChunk, tag="input_json_delta"):
    kind: ClassVar[str] = "input_json_delta"
    text: str = msgspec.field(name="partial_json")


class _Event(PlainChunk):
    type: Literal["content_block_delta"]
    index: int
    delta: _Text | _Thinking | _Arguments


decode_plain = msgspec.json.Decoder(_Event).decode
