"""The shape of a chunk that holds nothing but a delta."""

import msgspec

from milena.ir.streams.plain import PlainChunk


class _Text(PlainChunk):
    text: str


class _Delta(PlainChunk, rename="camel"):
    content_block_index: int
    delta: _Text
    p: str = ""


class _Event(PlainChunk, rename="camel"):
    content_block_delta: _Delta


decode_plain = msgspec.json.Decoder(_Event).decode
