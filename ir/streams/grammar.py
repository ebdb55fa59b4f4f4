"""The one grammar of streams: start, then parts (open, deltas, close), usage and finish, then end or failure.

A reader tells a `Sink` what each chunk means, in whatever order its provider sends it. A writer hears one part at a
time, and usage and finish once, at the end. Both are structs, so their fields are the state that is saved.
"""

from typing import ClassVar, Protocol

import msgspec

from milena.ir.jsonio import dump
from milena.ir.losses.report import Report
from milena.ir.model import ApiError, Citation, Finish, Json, Part, Response, Signature, Usage
from milena.ir.streams.journal import Journal

DONE = b"[DONE]"


class Sink(Protocol):
    """A `key` is the reader's own name for an open part."""

    journal: Journal
    model: str | None

    def start(self, head: Response) -> None: ...
    def open(self, key: str, part: Part) -> None: ...
    def is_open(self, key: str) -> bool: ...
    def length(self, key: str) -> int: ...
    def delta(self, key: str, text: str) -> None: ...
    def append(self, key: str, part: Part, text: str) -> None: ...
    def cite(self, key: str, citation: Citation) -> None: ...
    def sign(self, key: str, signature: Signature) -> None: ...
    def close(self, key: str) -> None: ...
    def whole(self, part: Part) -> None: ...
    def usage(self, totals: Usage, stated: Usage | None = None) -> None: ...
    def finish(self, finish: Finish) -> None: ...
    def end(self) -> None: ...
    def fail(self, error: ApiError) -> None: ...
    def leftover(self, rest: Json, path: str) -> None: ...
    def lose(self, code: str, path: str) -> None: ...
    def respell(self, respelled: dict[str, str] | None) -> None: ...


class Output(msgspec.Struct, gc=False):
    """What a writer writes to."""

    chunks: list[bytes]
    journal: Journal
    report: Report
    wants_usage: bool
    own: bool = False

    def send(self, chunk: object) -> None:
        self.chunks.append(dump(chunk))


class StreamReader(msgspec.Struct, omit_defaults=True, gc=False):
    finish_is_enough: ClassVar[bool] = False
    """A stream that closes after its finish reason is whole, with no closing event."""
    ends_with_done: ClassVar[bool] = False

    def read(self, chunk: Json, path: str, sink: Sink) -> None:
        raise NotImplementedError

    def plain_delta(self, chunk: bytes, key: str) -> str | None:
        """The short path: the chunk's text, if that is all it holds and it continues the part `key`."""
        return None


class StreamWriter(msgspec.Struct, omit_defaults=True, gc=False):
    """As it stands it writes nothing, which serves a stream whose chunks are passed on."""

    whole_parts: ClassVar[tuple[type, ...]] = ()
    """The parts that only `close` hears of."""
    needs_text: ClassVar[bool] = False
    """`close` needs a text part's whole text. Calls and reasoning always come whole."""

    def start(self, head: Response, out: Output) -> None: ...

    def open(self, part: Part, out: Output) -> None: ...

    def delta(self, text: str) -> bytes:
        return b""

    def close(self, part: Part, out: Output) -> None: ...

    def raw(self, rest: Json, path: str, out: Output) -> None:
        """Members that the reader left. Only the IR hears of them."""

    def finish(self, finish: Finish | None, usage: Usage | None, out: Output) -> None: ...

    def fail(self, error: ApiError, out: Output) -> None:
        """End in an error, whose `status` is the target's. It may come before `start`, or within a part."""

    def follow(self, head: Response, chunks: int) -> None:
        """Get ready to fail a stream of which so many chunks were passed on untouched."""


class PlainChunk(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """The base of a short path's shapes. Any member that they do not name sends the chunk down the long path."""


NOT_PLAIN = (msgspec.DecodeError, UnicodeError, RecursionError)
