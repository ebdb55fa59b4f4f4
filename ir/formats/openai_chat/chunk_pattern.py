"""Knowing a text chunk by its bytes, without decoding it.

Most of a Chat chunk says again what the last one said: the id, the model, the fingerprint and the nulls. So once a
chunk has passed the fast path, any other with the same bytes before and after one JSON string would pass it too, and
that string is its text. The one exception is OpenAI's `obfuscation`, which pads each chunk with random letters.
"""

from typing import Final

import msgspec

from milena.ir.streams.fast_path import NOT_A_TEXT_CHUNK

_PADDING: Final = b'"obfuscation":"'
_END_OF_PADDING: Final = b'"}'
_decode_string: Final = msgspec.json.Decoder(str).decode


class ChunkPattern:
    def __init__(self, before: bytes, after: bytes) -> None:
        self._before = before
        up_to_padding = after[: _start_of_padding(after)]
        self._is_padded = up_to_padding.endswith(_PADDING)
        self._after = up_to_padding if self._is_padded else after

    def text_of(self, chunk: bytes) -> str | None:
        if not chunk.startswith(self._before):
            return None
        end = _start_of_padding(chunk) if self._is_padded else len(chunk)
        start, text_end = len(self._before), end - len(self._after)
        if text_end <= start or chunk[text_end:end] != self._after:
            return None
        try:
            text: str = _decode_string(chunk[start:text_end])
        except NOT_A_TEXT_CHUNK:
            return None
        return text


def pattern_of(chunk: bytes, text: str) -> ChunkPattern | None:
    """With no escape in the chunk, the text stands in it as it is. If it stands there once, that is its place."""
    if chunk.find(b"\\") >= 0:
        return None
    before, found, after = chunk.partition(b'"%b"' % text.encode())
    is_once = bool(found) and found not in b'"' + after  # A second one could begin with this one's last quote.
    return ChunkPattern(before, after) if is_once else None


def _start_of_padding(chunk: bytes) -> int:
    """Where the letters and digits begin that the chunk's last string ends with. 0 if it ends in anything else."""
    if not chunk.endswith(_END_OF_PADDING):
        return 0
    start = len(chunk) - len(_END_OF_PADDING)
    while start and _is_letter_or_digit(chunk[start - 1]):
        start -= 1
    return start


def _is_letter_or_digit(byte: int) -> bool:
    return ord("a") <= byte <= ord("z") or ord("A") <= byte <= ord("Z") or ord("0") <= byte <= ord("9")
