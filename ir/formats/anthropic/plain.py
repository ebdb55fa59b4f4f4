"""The shape of a chunk that holds nothing but a delta."""

from typing import Literal

import msgspec

from milena.ir.streams.plain import PlainChunk


class _Delta(PlainChunk):
    type: Literal["text_delta", "thinking_delta", "input_json_delta"]
    text: str = ""
    thinking: str = ""
    partial_json: str = ""


class _Event(PlainChunk):
    type: Literal["content_block_delta"]
    index: int
    delta: _Delta


decode_plain = msgspec.json.Decoder(_Event).decode
