"""Content that a stream must keep. It only grows at its end, so storing it costs what the content does.

Some text is needed again later: a call's whole arguments, reasoning that will be signed, or all the text for a target
that repeats it in its last event. Saving that with the state after every chunk would cost the square of its length. So
it is kept here, under names, and `segment` gives only what was added since the last call. Joining all the segments
gives the journal back.
"""

from collections.abc import Iterable
from typing import Any, Final
from zlib import crc32

import msgspec

from milena.ir.exceptions import TranslationError
from milena.ir.jsonio import decode_as, dump

MAX_KEPT_BYTES: Final = 32 << 20

_decode_segment: Final = msgspec.json.Decoder(dict[str, str]).decode


class Journal:
    """Named texts. A name is never used again once it is taken, so stored segments need no deletions."""

    __slots__ = ("_limit", "_logs", "_stored", "checksum", "size")

    def __init__(self, limit: int) -> None:
        self._logs: dict[str, list[str]] = {}
        self._stored: dict[str, int] = {}
        self._limit = limit
        self.size = 0
        self.checksum = 0
        """Of every segment so far."""

    def add(self, name: str, text: str) -> None:
        self.size += len(text) if text.isascii() else len(text.encode())
        if self.size > self._limit:
            raise TranslationError("too-large", f"the stream needs more than {self._limit} bytes kept")
        pieces = self._logs.get(name)
        if pieces is None:
            self._logs[name] = [text]
        else:
            pieces.append(text)

    def add_item(self, name: str, item: Any) -> None:
        self.add(name, f",{dump(item).decode()}")

    def read(self, name: str) -> str:
        return "".join(self._logs.get(name, ()))

    def take_items(self, name: str) -> str:
        """What `add_item` added, as a JSON list."""
        return f"[{self.take(name)[1:]}]"

    def last(self, name: str) -> str:
        """The last character that is not white space."""
        for piece in reversed(self._logs.get(name) or []):
            if text := piece.rstrip():
                return text[-1]
        return ""

    def take(self, name: str) -> str:
        if name not in self._logs:
            return ""
        text = "".join(self._logs[name])
        del self._logs[name]
        if name in self._stored:
            del self._stored[name]
        self.size -= len(text) if text.isascii() else len(text.encode())
        return text

    def clear(self) -> None:
        self._logs, self._stored, self.size = {}, {}, 0

    def whole(self) -> dict[str, str]:
        return {name: "".join(pieces) for name, pieces in self._logs.items()}

    def segment(self) -> bytes | None:
        """What was added since the last segment."""
        added = {}
        for name, pieces in self._logs.items():
            stored = self._stored.get(name, 0)
            if len(pieces) > stored:
                added[name] = "".join(pieces[stored:])
                pieces[stored:] = [added[name]]
                self._stored[name] = stored + 1
        if not added:
            return None
        segment = dump(added)
        self.checksum = crc32(segment, self.checksum)
        return segment

    def load(self, saved: dict[str, str], segments: Iterable[bytes], size: int) -> None:
        for segment in segments:
            self.checksum = crc32(segment, self.checksum)
            for name, text in decode_as(_decode_segment, segment, "invalid-state", "a stream's journal").items():
                self._logs.setdefault(name, []).append(text)
        self._stored = {name: len(pieces) for name, pieces in self._logs.items()}
        for name, text in saved.items():
            self._logs.setdefault(name, []).append(text)
        self.size = size
