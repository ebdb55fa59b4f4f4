"""The shape of a chunk that holds nothing but a delta."""

import msgspec

from milena.ir.streams.fast_path import TextChunk


class _Delta(TextChunk):
    type: str
    delta: str
    output_index: int
    content_index: int = 0
    summary_index: int = 0
    item_id: str = ""
    sequence_number: int = 0
    obfuscation: str = ""
    logprobs: tuple[()] = ()


decode_text_chunk = msgspec.json.Decoder(_Delta).decode
