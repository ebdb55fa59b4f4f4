"""The shape of a chunk that holds nothing but a delta."""

from typing import Literal

import msgspec

from milena.ir.streams.fast_path import TextChunk


class _Event(TextChunk):
    event: Literal["delta"]
    text: str


decode_text_chunk = msgspec.json.Decoder(_Event).decode
