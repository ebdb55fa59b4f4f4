"""Streams: the grammar's events, one a chunk."""

from typing import Any, ClassVar, Literal

import msgspec

from milena.ir.formats.ir.documents import (
    VERSION,
    VERSION_MEMBER,
    check_codes,
    check_origin,
    check_version,
    envelope,
    read_error,
)
from milena.ir.jsonio import decode_as, dump, keep_digits
from milena.ir.model import (
    ApiError,
    Citation,
    Finish,
    Json,
    Logprob,
    Part,
    Reasoning,
    Response,
    Signature,
    Text,
    ToolCall,
    Usage,
)
from milena.ir.streams.fast_path import NOT_A_TEXT_CHUNK, TextChunk
from milena.ir.streams.grammar import Output, Sink, StreamReader, StreamWriter

_KEY = "part"


class _Event(msgspec.Struct, tag_field="event", omit_defaults=True, forbid_unknown_fields=True, gc=False):
    pass


class _Start(_Event, tag="start"):
    response: Response


class _PartStart(_Event, tag="part_start"):
    part: Part


class _Delta(_Event, tag="delta"):
    text: str


class _PartEnd(_Event, tag="part_end"):
    citations: list[Citation] | None = None
    signature: Signature | None = None
    logprobs: list[Logprob] | None = None
    broken: bool = False


class _Usage(_Event, tag="usage"):
    usage: Usage


class _Finish(_Event, tag="finish"):
    finish: Finish | None = None


class _Raw(_Event, tag="raw"):
    path: str
    rest: Json


class _TextEvent(TextChunk):
    event: Literal["delta"]
    text: str


_EVENT: msgspec.json.Decoder[_Event] = msgspec.json.Decoder(
    _Start | _PartStart | _Delta | _PartEnd | _Usage | _Finish | _Raw, float_hook=keep_digits
)
_decode_text_chunk = msgspec.json.Decoder(_TextEvent).decode


class EventReader(StreamReader):
    def fast_delta(self, chunk: bytes, key: str) -> str | None:
        try:
            return _decode_text_chunk(chunk).text
        except NOT_A_TEXT_CHUNK:
            return None

    def can_come_first(self, chunk: Json) -> bool:
        return chunk.get("event") not in ("part_start", "delta", "part_end", "usage", "finish")

    def read(self, chunk: Json, path: str, sink: Sink) -> None:
        if "error" in chunk:
            chunk.pop("event", None)
            sink.fail(read_error(chunk, path))
            return
        if chunk.get("event") == "start":
            check_version(chunk, path)
        match decode_as(_EVENT, dump(chunk), "invalid-shape", "an IR event", path):
            case _Start(response):
                check_origin(response, f"{path}.response.format")
                sink.start(response)
            case _PartStart(part):
                check_codes(part, path)
                sink.open(_KEY, part)
            case _Delta(text):
                sink.delta(_KEY, text)
            case _PartEnd(citations, signature, logprobs, broken):
                for citation in citations or ():
                    sink.cite(_KEY, citation)
                if signature:
                    sink.sign(_KEY, signature)
                if logprobs:
                    sink.score(_KEY, logprobs)
                if broken:
                    sink.withdraw(_KEY)
                sink.close(_KEY)
            case _Usage(usage):
                sink.usage(usage)
            case _Finish(finish):
                if finish:
                    sink.finish(finish)
                sink.end()
            case _Raw(place, rest):
                sink.leftover(rest, place)


class EventWriter(StreamWriter):
    saved: ClassVar[dict[str, Any]] = {"started": bool, "signed": bool}

    def __init__(self) -> None:
        self.started = False
        self.signed = False
        """The open part came with its signature."""

    def start(self, head: Response, out: Output) -> None:
        self.started = True
        out.send({"event": "start", VERSION_MEMBER: VERSION, "response": head})
        out.chunks += map(dump, msgspec.json.decode(out.journal.take_items("early"), type=list[msgspec.Raw]))

    def open(self, part: Part, out: Output) -> None:
        self.signed = type(part) is Reasoning and part.signature is not None
        out.send(_PartStart(part))

    def delta(self, text: str) -> bytes:
        return b'{"event":"delta","text":%b}' % dump(text)

    def close(self, part: Part, out: Output) -> None:
        signature = part.signature if type(part) is Reasoning and not self.signed else None
        if type(part) is Text:
            out.send(_PartEnd(part.citations, None, part.logprobs))
        else:
            out.send(_PartEnd(None, signature, None, type(part) is ToolCall and part.broken))

    def raw(self, rest: Json, path: str, out: Output) -> None:
        """Only the start says whose members these are, so it goes first."""
        if self.started:
            out.send(_Raw(path, rest))
        else:
            out.journal.add_item("early", _Raw(path, rest))

    def finish(self, finish: Finish | None, usage: Usage | None, out: Output) -> None:
        if usage:
            out.send(_Usage(usage))
        out.send(_Finish(finish))

    def fail(self, error: ApiError, out: Output) -> None:
        out.send({"event": "error", **envelope("error", error)})
