"""Reading a stream. Closing events repeat what the deltas said, so only what was not yet said is taken from them."""

from typing import Any, ClassVar, Final

from milena.ir.formats.openai_responses.answer import USAGE, read_output_item, take_finish, take_head
from milena.ir.formats.openai_responses.content import read_annotation, read_part
from milena.ir.formats.openai_responses.items import SEPARATOR, read_call
from milena.ir.formats.openai_responses.plain import decode_plain
from milena.ir.formats.openai_responses.repeats import leave_new_members
from milena.ir.model import Finish, Json, Part, Reasoning, Refusal, Text, ToolCall
from milena.ir.streams.grammar import Sink, StreamReader
from milena.ir.streams.plain import NOT_PLAIN
from milena.ir.wire.errors import read_error
from milena.ir.wire.reading import need, peek, take, take_filled, take_objects

_TEXT, _REFUSAL = "response.output_text.delta", "response.refusal.delta"
_SUMMARY, _THOUGHT = "response.reasoning_summary_text.delta", "response.reasoning_text.delta"
_ARGUMENTS: Final = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
_DELTAS: Final = (_TEXT, _REFUSAL, _SUMMARY, _THOUGHT, *_ARGUMENTS)
_BEGINNINGS: Final = ("response.created", "response.in_progress", "response.queued")
_ENDINGS: Final = ("response.completed", "response.incomplete", "response.done")
_REPEATED: Final = ("part", "text", "refusal", "arguments", "input", "name")
_TEXTS: Final = (Text, Reasoning, Refusal)
_MAX_SKIPPED_PARAGRAPHS: Final = 64


class ResponsesReader(StreamReader):
    saved: ClassVar[dict[str, Any]] = {
        "flow": tuple[str, int, int, str] | None,
        "counts": dict[str, int],
        "closed_parts": dict[str, list[int]],
        "done_below": int,
        "done": list[str],
        "reasoning_id": str | None,
        "by_id": bool,
    }

    def __init__(self) -> None:
        self.flow: tuple[str, int, int, str] | None = None
        """The last delta's event type, item, piece of the item, and key."""
        self.counts: dict[str, int] = {}
        """For each open part, the citations that were passed on or the number of the paragraph under way."""
        self.closed_parts: dict[str, list[int]] = {}
        self.done_below = 0
        self.done: list[str] = []
        """With `done_below`, the items that are finished."""
        self.reasoning_id: str | None = None
        """Of the reasoning item that was added last."""
        self.by_id = False
        """The server names items by id alone."""

    def plain_delta(self, chunk: bytes, key: str) -> str | None:
        if b'.delta"' not in chunk:  # A failed decoding costs more than a search.
            return None
        try:
            event = decode_plain(chunk)
        except NOT_PLAIN:
            return None
        same = (event.type, event.output_index, event.content_index + event.summary_index, key) == self.flow
        return event.delta if same else None

    def read(self, chunk: Json, path: str, sink: Sink) -> None:
        if chunk.get("type") == "error" or chunk.get("error"):
            chunk.pop("sequence_number", None)
            sink.fail(read_error(chunk, None, path))
            return
        kind = need(chunk, "type", str, path)
        if kind in _DELTAS:
            self._read_delta(kind, chunk, path, sink)
        elif kind in _BEGINNINGS or kind in _ENDINGS or kind == "response.failed":
            body = need(chunk, "response", dict, path)
            sink.leftover(chunk, path)
            self._read_snapshot(kind, body, f"{path}.response", sink)
            return
        elif "output_index" in chunk or "item_id" in chunk or "item" in chunk:
            if not self._read_item_event(kind, chunk, path, sink):
                return
        elif kind not in ("keepalive", "ping"):
            sink.lose("unknown-member", path)
            return
        sink.leftover(chunk, path)

    def _item_of(self, chunk: Json, path: str) -> str:
        index = peek(chunk, "output_index", int, path)
        if index is not None:
            return str(index)
        self.by_id = True
        item = peek(chunk, "item", dict, path)
        return str(item.get("id") if item else chunk.get("item_id"))

    def _read_delta(self, kind: str, chunk: Json, path: str, sink: Sink) -> None:
        key, text = self._item_of(chunk, path), need(chunk, "delta", str, path)
        piece = take(chunk, "summary_index" if kind == _SUMMARY else "content_index", int, path) or 0
        if kind in (_TEXT, _REFUSAL):
            key = f"{key}.{piece}"
            sink.append(key, Text("", path=path) if kind == _TEXT else Refusal("", path=path), text)
        elif kind in (_SUMMARY, _THOUGHT):
            key = f"{key}.{'summary' if kind == _SUMMARY else 'content'}"
            skipped = min(max(piece - self.counts.get(key, 0), 0), _MAX_SKIPPED_PARAGRAPHS)
            self.counts[key] = piece
            part = Reasoning("", None, kind == _SUMMARY, self.reasoning_id, path=path)
            sink.append(key, part, SEPARATOR * skipped + text)
        elif sink.is_open(key):  # If not, the item's closing event will bring the whole call.
            sink.delta(key, text)
        self.flow = (kind, chunk.get("output_index") or 0, piece, key)

    def _read_item_event(self, kind: str, chunk: Json, path: str, sink: Sink) -> bool:
        """False for the progress of a hosted tool, whose item is taken whole when it is done."""
        item = self._item_of(chunk, path)
        piece = peek(chunk, "content_index", int, path) or 0
        if kind == "response.output_item.added":
            added = need(chunk, "item", dict, path)
            if added.get("type") in ("function_call", "custom_tool_call"):
                self._catch_up(item, read_call(added, f"{path}.item"), sink)
            else:
                leave_new_members(added, f"{path}.item", sink)
            if added.get("type") == "reasoning":
                self.reasoning_id = peek(added, "id", str, f"{path}.item")
        elif kind == "response.output_item.done":
            self._finish_item(item, need(chunk, "item", dict, path), f"{path}.item", sink)
        elif kind == "response.output_text.annotation.added":
            key = f"{item}.{piece}"
            sink.append(key, Text("", path=path), "")
            sink.cite(key, read_annotation(need(chunk, "annotation", dict, path), f"{path}.annotation"))
            self.counts[key] = self.counts.get(key, 0) + 1
        elif kind == "response.content_part.done":
            given = need(chunk, "part", dict, path)
            if given.get("type") in ("output_text", "refusal"):
                self._finish_part(f"{item}.{piece}", read_part(given, f"{path}.part", "output_text"), sink)
                self.closed_parts.setdefault(item, []).append(piece)
            else:
                leave_new_members(given, f"{path}.part", sink)
        elif kind == "response.output_text.done" and sink.is_open(f"{item}.{piece}"):
            self._catch_up(f"{item}.{piece}", Text(take(chunk, "text", str, path) or ""), sink)
        elif kind == "response.function_call_arguments.done" and sink.is_open(item):
            self._catch_up(item, ToolCall("", "", take(chunk, "arguments", str, path) or ""), sink)
            chunk.pop("name", None)
        elif "_call." in kind or kind.startswith(("response.mcp_", "response.code_interpreter", "response.shell")):
            return False
        else:
            leave_new_members(chunk.get("part"), f"{path}.part", sink)
            for member in _REPEATED:
                chunk.pop(member, None)
        return True

    def _is_done(self, item: str) -> bool:
        return item in self.done or (item.isdecimal() and int(item) < self.done_below)

    def _finish_item(self, item: str, given: Json, path: str, sink: Sink) -> None:
        if self._is_done(item):
            leave_new_members(given, path, sink)
            return
        closed, content = self.closed_parts.pop(item, []), given.get("content")
        for piece in closed:
            if type(content) is list and 0 <= piece < len(content):
                leave_new_members(content[piece], f"{path}.content.{piece}", sink)
        message = read_output_item(given, path)
        sink.leftover(message.rest or {}, path)
        for piece, part in enumerate(message.parts):
            if type(part) is ToolCall:
                self._finish_part(item, part, sink)
            elif type(part) is Reasoning:
                self._finish_reasoning(item, part, piece + 1 == len(message.parts), sink)
            elif piece not in closed:
                self._finish_part(f"{item}.{piece}", part, sink)
        self.done.append(item)
        while str(self.done_below) in self.done:
            self.done.remove(str(self.done_below))
            self.done_below += 1

    def _finish_reasoning(self, item: str, part: Reasoning, last: bool, sink: Sink) -> None:
        key, other = (f"{item}.summary", f"{item}.content")[:: 1 if part.summary else -1]
        if last and sink.is_open(other) and not sink.is_open(key):
            key = other  # The deltas and the item disagree on whether this is a summary.
        self._finish_part(key, part, sink)
        self.counts.pop(other, None)

    def _finish_part(self, key: str, part: Part, sink: Sink) -> None:
        cited = self.counts.pop(key, 0)
        if not sink.is_open(key):
            sink.whole(part)
            return
        self._catch_up(key, part, sink)
        if type(part) is Text:
            for number, citation in enumerate(part.citations or ()):
                if number >= cited:
                    sink.cite(key, citation)
                elif citation.url:
                    sink.leftover(citation.rest or {}, citation.path)
        elif type(part) is Reasoning and part.signature:
            sink.sign(key, part.signature)
        sink.close(key)

    def _catch_up(self, key: str, part: Part, sink: Sink) -> None:
        text = ""
        if type(part) is ToolCall:
            text, part.arguments = part.arguments, ""
        elif isinstance(part, _TEXTS):
            text = part.text
        if sink.is_open(key):
            sink.leftover(part.rest or {}, part.path)
        sink.append(key, part, text[sink.length(key) :])

    def _read_snapshot(self, kind: str, body: Json, path: str, sink: Sink) -> None:
        head, items, finish = take_head(body, path), take_objects(body, "output", path), take_finish(body, path)
        usage, error = take_filled(body, "usage", dict, path), body.pop("error", None)
        head.rest = body
        if kind == "response.created":
            sink.refuse_restart(path)
        sink.start(head)
        if kind in _BEGINNINGS:
            return
        if usage:
            sink.usage(USAGE.read(usage, f"{path}.usage"))
        if error or kind == "response.failed" or (finish and finish.word == "failed"):
            sink.fail(read_error({"error": error or {"message": "The response failed."}}, None, path))
            return
        for index, (item, place) in enumerate(items):
            self._finish_item(str(item.get("id") if self.by_id else index), item, place, sink)
        sink.finish(finish or Finish("length" if kind == "response.incomplete" else "stop", path=path))
        sink.end()
