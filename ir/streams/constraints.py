"""Stop sequences and JSON mode, enforced on a stream. The rules are in `passes/constraints.py`.

The source's texts never become parts of their own. They are read as one text, and what may go out is passed on under
one key:

- With stop sequences, only the last few characters are held back, while they may be the beginning of one. Once a
  sequence is complete, all further content is dropped. The source is still read to its end, for the usage.
- In JSON mode, the whole text is held back, since only its end shows whether it is JSON.
"""

from typing import Final

from milena.ir.context import Context
from milena.ir.format import Format
from milena.ir.model import NORMAL_ENDINGS, Citation, Logprob, Part, Text
from milena.ir.passes import constraints
from milena.ir.passes.answer import path_of_logprobs, shift_span
from milena.ir.streams.grammar import Output, StreamWriter
from milena.ir.streams.parts import take_logprobs
from milena.ir.streams.sequencer import Sequencer
from milena.ir.streams.state import HeldText, StreamState

_KEY: Final = "constrained text"
_LOGPROBS: Final = "constrained logprobs"


class ConstrainingSequencer(Sequencer):
    def __init__(
        self, state: StreamState, source: Format, target: Format, writer: StreamWriter, out: Output, context: Context
    ) -> None:
        super().__init__(state, source, target, writer, out)
        self.context = context
        self.text = state.held_text = state.held_text or HeldText()

    def open(self, key: str, part: Part) -> None:
        text = self.text
        if type(part) is Text:
            self.leftover(part.rest or {}, part.path)
            self.check_room(len(text.parts), part)
            text.parts[key], text.path = (text.length, 0), text.path or part.path
        elif text.stop is None:
            self._release_undecided()
            super().open(key, part)

    def is_open(self, key: str) -> bool:
        return key in self.text.parts or super().is_open(key)

    def length(self, key: str) -> int:
        return self.text.parts[key][1] if key in self.text.parts else super().length(key)

    def delta(self, key: str, text: str) -> None:
        held = self.text
        if key in held.parts:
            start, length = held.parts[key]
            held.parts[key] = (start, length + len(text))
            if held.stop is None:
                self._scan(text)
        elif held.stop is None or super().is_open(key):
            super().delta(key, text)

    def cite(self, key: str, citation: Citation) -> None:
        if key in self.text.parts:
            shift_span(citation, self.text.parts[key][0])
        if self.text.stop is None or 0 < (citation.end or 0) <= self.text.length:
            super().cite(_KEY, citation)

    def score(self, key: str, logprobs: list[Logprob]) -> None:
        self.journal.add_item(_LOGPROBS, logprobs)

    def close(self, key: str) -> None:
        if self.text.parts.pop(key, None) is None:
            super().close(key)

    def end(self) -> None:
        if self.text.stop is not None:
            self.finish(constraints.stopped_at(self.text.stop, self.target))
        super().end()

    def complete(self) -> None:
        self._release_undecided()
        logprobs = constraints.logprobs_of(take_logprobs(self.journal, _LOGPROBS), self.text.length)
        if self.context.json:
            whole = self.journal.take(_KEY)
            json = self._json_in(whole)
            if json is None:
                self.out.report.add("output-constraint", self.text.path or self.place, "The answer is not JSON.")
                self.fail(constraints.not_json_error())
                return
            self._send(json)
            if logprobs and json != whole:
                self.lose("logprobs", path_of_logprobs(logprobs))
                logprobs = []
        if logprobs:
            super().score(_KEY, logprobs)
        super().complete()

    def _json_in(self, text: str) -> str | None:
        """The text to hand over, or None if the stream must fail."""
        state = self.state
        if state.finish and state.finish.reason not in NORMAL_ENDINGS:
            return text
        json = constraints.as_json(text, self.context)
        if json is None and (state.calls or state.refused):
            if text:
                self.out.report.add("emulated", self.text.path, constraints.TEXT_BESIDE_CALLS)
            return ""
        return json

    def _scan(self, delta: str) -> None:
        held, sequences = self.text, self.context.stop
        text = held.undecided + delta
        held.length += len(delta)
        if stop := constraints.find_stop(text, sequences):
            self.out.report.add("emulated", held.path, constraints.CUT_AT_STOP)
            held.length -= len(text) - stop[0]
            text, held.undecided, held.stop = text[: stop[0]], "", stop[1]
        else:
            decided = len(text) - constraints.undecided_length(text, sequences)
            text, held.undecided = text[:decided], text[decided:]
        self._pass_on(text)

    def _release_undecided(self) -> None:
        text, self.text.undecided = self.text.undecided, ""
        self._pass_on(text)

    def _pass_on(self, text: str) -> None:
        if self.context.json:
            self.journal.add(_KEY, text)
        else:
            self._send(text)

    def _send(self, text: str) -> None:
        if not text:
            return
        if not super().is_open(_KEY):
            super().open(_KEY, Text("", path=self.text.path))
        super().delta(_KEY, text)
