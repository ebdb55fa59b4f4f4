"""The short path: a chunk that holds only text is decoded straight into a fixed shape."""

import msgspec


class PlainChunk(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The base of a short path's shapes. Any member that they do not name sends the chunk down the long path."""


NOT_PLAIN = (msgspec.DecodeError, UnicodeError, RecursionError)
