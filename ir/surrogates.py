"""Halves of surrogate pairs in JSON text.

JSON spells an emoji as two escapes. A client that cuts a string between them leaves one half, which is no character,
and which providers refuse. A server that cuts its chunks between them sends the other half in the next chunk.
"""

import re
from typing import Final

_HIGH: Final = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW: Final = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
# Escaped backslashes and quotes and whole pairs are matched too, so that no match begins inside one.
_ESCAPE: Final = re.compile(rb'\\[\\"]|%b%b|(?P<high>%b)|(?P<opening>")?(?P<low>%b)' % (_HIGH, _LOW, _HIGH, _LOW))
_REPLACEMENT: Final = rb"\ufffd"


class Mender:
    """Mends one JSON text. In a stream, `held` is the half at the end of a string, which waits for the next chunk."""

    def __init__(self, streaming: bool, held: bytes = b"") -> None:
        self.streaming, self.held = streaming, held
        self.replaced = False

    def mend(self, data: bytes) -> bytes:
        return _ESCAPE.sub(self._mend_escape, data)

    def _mend_escape(self, match: re.Match[bytes]) -> bytes:
        high, opening, low = match["high"], match["opening"], match["low"]
        if not (high or low):
            return match[0]
        if high and self.streaming and match.string.startswith(b'"', match.end()):
            self.replaced = self.replaced or bool(self.held)
            self.held = high
            return b""
        if opening and self.held:
            pair, self.held = self.held + low, b""
            return opening + pair
        self.replaced = True
        return (opening or b"") + _REPLACEMENT


def replace_halves(data: bytes) -> bytes | None:
    """The text with a replacement character for each half, or None if it has no half."""
    mender = Mender(streaming=False)
    mended = mender.mend(data)
    return mended if mender.replaced else None
