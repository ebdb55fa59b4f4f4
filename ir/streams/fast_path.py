"""The fast path: a chunk that holds only text is decoded straight into a fixed shape."""

import msgspec


class TextChunk(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The base of a fast path's shapes. Any member that they do not name sends the chunk down the full path."""


NOT_A_TEXT_CHUNK = (msgspec.DecodeError, UnicodeError, RecursionError)
