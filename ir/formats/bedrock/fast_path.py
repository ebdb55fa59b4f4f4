"""The shape of a chunk that holds nothing but a delta."""

import msgspec

from milena.ir.streams.fast_path import TextChunk


class _Text(TextChunk):
    text: str


class _Delta(TextChunk, rename="camel"):
    content_block_index: int
    delta: _Text
    p: str = ""


class _Event(TextChunk, rename="camel"):
    content_block_delta: _Delta


decode_text_chunk = msgspec.json.Decoder(_Event).decode
