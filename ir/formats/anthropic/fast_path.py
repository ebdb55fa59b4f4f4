"""The shape of a chunk that holds nothing but a delta."""

from typing import ClassVar, Literal

import msgspec

from milena.ir.streams.fast_path import TextChunk


class _Text(TextChunk, tag="text_delta"):
    kind: ClassVar[str] = "text_delta"
    text: str


class _Thinking(TextChunk, tag="thinking_delta"):
    kind: ClassVar[str] = "thinking_delta"
    text: str = msgspec.field(name="thinking")


class _Arguments(TextChunk, tag="input_json_delta"):
    kind: ClassVar[str] = "input_json_delta"
    text: str = msgspec.field(name="partial_json")


class _Event(TextChunk):
    type: Literal["content_block_delta"]
    index: int
    delta: _Text | _Thinking | _Arguments


decode_text_chunk = msgspec.json.Decoder(_Event).decode
