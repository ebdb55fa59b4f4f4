"""Putting a stream's parts one after another.

Text goes out as it comes. A part that cuts into text ends it, and the rest follows as a new part. Only a call cannot
be split, so whatever begins within a call's arguments waits until they are whole.
"""

import copy
from typing import Final

import msgspec

from milena.ir.exceptions import TranslationError
from milena.ir.jsonio import keep_digits
from milena.ir.model import Citation, Part, Reasoning, Refusal, Signature, Text, ToolCall
from milena.ir.passes.answer import AnswerFitter
from milena.ir.streams.grammar import Output, Sink, StreamWriter
from milena.ir.streams.state import Slot, StreamState
from milena.ir.wire.writing import is_json_object

MAX_OPEN_PARTS: Final = 1024

_decode_citations: Final = msgspec.json.Decoder(list[Citation], float_hook=keep_digits).decode
_TEXTS: Final = (Text, Reasoning, Refusal)


class PartSequencer(Sink):
    def __init__(self, state: StreamState, writer: StreamWriter, out: Output, fitter: AnswerFitter | None) -> None:
        self.state, self.writer, self.out, self.fitter = state, writer, out, fitter
        self.journal = out.journal
        current = state.slots.get(state.current) if state.current else None
        self.flowing = current if current and not current.held and _takes_text(current.part) else None
        """The part whose deltas go straight to the writer."""

    def open(self, key: str, part: Part) -> None:
        state = self.state
        if key in state.slots:
            self.close(key)
        if len(state.slots) >= MAX_OPEN_PARTS:
            raise TranslationError("too-large", f"more than {MAX_OPEN_PARTS} parts are open at once", part.path)
        state.refused = state.refused or type(part) is Refusal
        fitted = self.fitter.begin(part, state.calls) if self.fitter else part
        if fitted is None:
            return
        held = isinstance(fitted, self.writer.whole_parts)
        if self.fitter:
            fitted.rest = fitted.spelling = None
        slot = state.slots[key] = Slot(key, fitted, self._new_log(), held or self.writer.needs_text, held)
        if type(fitted) is ToolCall:
            state.calls += 1
            slot.custom = self.fitter.wants_custom(fitted) if self.fitter else fitted.custom
            slot.kept, slot.held = True, held or slot.custom != fitted.custom
            self._take_turn(slot)
        elif type(fitted) is Reasoning and self.fitter:
            slot.kept = True

    def is_open(self, key: str) -> bool:
        return key in self.state.slots

    def length(self, key: str) -> int:
        return self.state.slots[key].length if key in self.state.slots else 0

    def delta(self, key: str, text: str) -> None:
        state = self.state
        slot = state.slots.get(key)
        if slot is None:
            if text.strip():
                raise TranslationError("invalid-shape", "a delta for a part that is not open", self.place)
            return
        if not text:
            return
        if slot is not self.flowing and not _takes_text(slot.part):
            raise TranslationError("invalid-shape", "a delta for a part that holds no text", self.place)
        if state.current != key and key not in state.waiting:
            self._take_turn(slot)
        slot.length += len(text)
        if slot.kept or slot is not self.flowing:
            self.journal.add(slot.log, text)
        if slot is self.flowing:
            self.out.chunks.append(self.writer.delta(text))

    def append(self, key: str, part: Part, text: str) -> None:
        """A delta, for formats that do not announce their parts. `part` is opened if none is open under `key`."""
        if key not in self.state.slots:
            self.open(key, part)
        self.delta(key, text)

    def cite(self, key: str, citation: Citation) -> None:
        slot = self.state.slots.get(key)
        if slot is None:
            self.out.report.add("citation", citation.path, "It came after its text had ended.")
        elif not self.fitter or self.fitter.keeps_citation(citation):
            slot.cited = True
            self.journal.add_item(f"{slot.log}.cited", citation)

    def sign(self, key: str, signature: Signature) -> None:
        slot = self.state.slots.get(key)
        if slot and type(slot.part) is Reasoning:
            slot.part.signature = signature

    def close(self, key: str) -> None:
        state = self.state
        slot = state.slots.get(key)
        if slot is None:
            return
        if state.current != key and key not in state.waiting:
            if isinstance(slot.part, _TEXTS) and not (type(slot.part) is Reasoning and slot.part.signature):
                self._forget(slot)
                return
            self._take_turn(slot)
        if state.current == key:
            self._end_current(last=True)
            self._release_waiting()
        else:
            # Its key is free for the reader to use again.
            slot.key, slot.closed = f"closed {slot.log}", True
            state.slots[slot.key] = state.slots.pop(key)
            state.waiting[state.waiting.index(key)] = slot.key

    def whole(self, part: Part) -> None:
        if type(part) is Reasoning and part.text and not _takes_text(part):
            self.whole(Reasoning(part.text, None, part.summary, path=part.path))
            part.text = ""
        text, citations = "", None
        if isinstance(part, _TEXTS):
            text, part.text = part.text, ""
        elif type(part) is ToolCall:
            text, part.arguments = part.arguments, ""
        if type(part) is Text:
            citations, part.citations = part.citations, None
        self.open("whole", part)
        if self.is_open("whole"):
            self.delta("whole", text)
            for citation in citations or ():
                self.cite("whole", citation)
            self.close("whole")

    @property
    def place(self) -> str:
        return f"chunks.{max(self.state.chunks - 1, 0)}"

    def close_all(self) -> None:
        state = self.state
        while state.slots:
            self.close(state.current or next(iter(state.slots)))

    def current_is_whole(self) -> bool:
        slot = self.state.slots.get(self.state.current or "")
        if slot is None or type(slot.part) is not ToolCall:
            return True
        return (
            not slot.part.custom and self.journal.last(slot.log) == "}" and is_json_object(self.journal.read(slot.log))
        )

    def _new_log(self) -> str:
        self.state.logs += 1
        return str(self.state.logs)

    def _take_turn(self, slot: Slot) -> None:
        state = self.state
        while state.current is not None and self.current_is_whole():
            self._end_current(last=type(state.slots[state.current].part) is ToolCall)
            self._release_waiting()
        if state.current is None:
            self._begin(slot)
        else:
            state.waiting.append(slot.key)

    def _release_waiting(self) -> None:
        state = self.state
        while state.waiting and state.current is None:
            slot = state.slots[state.waiting.pop(0)]
            self._begin(slot)
            if slot.closed or (state.waiting and type(slot.part) is not ToolCall):
                self._end_current(last=slot.closed)

    def _begin(self, slot: Slot) -> None:
        self.state.current = slot.key
        if slot.held:
            return
        part = slot.part
        if type(part) is Reasoning and part.signature and self.fitter:
            part = copy.copy(part)
            self.fitter.sign(part)
        self.writer.open(part, self.out)
        self.flowing = slot if _takes_text(slot.part) else None
        if slot.length > slot.shown:
            self.out.chunks.append(self.writer.delta(self.journal.read(slot.log)))

    def _end_current(self, last: bool) -> None:
        """Close the writer's part. Unless it is the `last` of its slot, more text may follow in a new one."""
        state = self.state
        slot = state.slots[state.current or ""]
        state.current = self.flowing = None
        part = slot.part if last else copy.copy(slot.part)
        text = self.journal.take(slot.log)
        if type(part) is ToolCall:
            self._complete_call(slot, part, text)
        elif isinstance(part, _TEXTS):
            part.text = text
            if type(part) is Reasoning:
                self._complete_reasoning(slot, part, last)
            elif type(part) is Text and slot.cited:
                part.citations = self._take_citations(slot)
        self.writer.close(part, self.out)
        if last:
            self._forget(slot)
        else:
            slot.log, slot.shown = self._new_log(), slot.length

    def _complete_reasoning(self, slot: Slot, part: Reasoning, last: bool) -> None:
        piece = part.text
        if not last:
            part.signature = None
            slot.earlier = slot.earlier or f"{slot.log}.earlier"
            self.journal.add(slot.earlier, piece)
        elif slot.earlier and part.signature:
            part.text = self.journal.read(slot.earlier) + piece  # A signature covers the whole, however it was split.
        if self.fitter:
            self.fitter.sign(part)
        part.text = piece

    def _take_citations(self, slot: Slot) -> list[Citation]:
        slot.cited = False
        citations = _decode_citations(self.journal.take_items(f"{slot.log}.cited"))
        for citation in citations:
            if citation.start is not None and citation.end is not None:
                citation.start, citation.end = max(citation.start - slot.shown, 0), max(citation.end - slot.shown, 0)
        return citations

    def _complete_call(self, slot: Slot, call: ToolCall, text: str) -> None:
        call.arguments = text
        if self.fitter:
            self.fitter.complete_call(call, slot.custom, True)
        if isinstance(call, self.writer.whole_parts):
            return
        if slot.held:
            self.writer.open(call, self.out)
        if call.arguments and (slot.held or call.arguments != text):
            self.out.chunks.append(self.writer.delta(call.arguments))

    def _forget(self, slot: Slot) -> None:
        del self.state.slots[slot.key]
        if slot.earlier:
            self.journal.take(slot.earlier)
        for citation in self._take_citations(slot) if slot.cited else ():
            self.out.report.add("citation", citation.path, "It came after its text had ended.")


def _takes_text(part: Part) -> bool:
    if type(part) is Reasoning:
        return not (part.signature and part.signature.redacted)
    return type(part) is Text or type(part) is ToolCall or type(part) is Refusal
