"""The shape of a chunk that holds nothing but a delta."""

from typing import ClassVar, Literal

import msgspec

from milena.ir.streams.fast_path import TextChunk


class _Text(TextChunk, tag="text"):
    step: ClassVar[str] = "model_output"
    text: str


class _Arguments(TextChunk, tag="arguments_delta"):
    step: ClassVar[str] = "function_call"
    text: str = msgspec.field(name="arguments")


class _Event(TextChunk):
    event_type: Literal["step.delta"]
    index: int
    delta: _Text | _Arguments


decode_text_chunk = msgspec.json.Decoder(_Event).decode
