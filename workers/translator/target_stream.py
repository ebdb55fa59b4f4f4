"""One stream's translation into one of its targets."""

import contextlib
from collections.abc import Callable, Sequence

from milena.ir import ErrorClass, Loss, Stream, StreamResult
from milena.workers.translator.changelog import Addition, Opening
from milena.workers.translator.chunk_writer import ChunkWriter
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.record_errors import RecordError
from milena.workers.translator.routing import Routing


class TargetStream:
    __slots__ = (
        "_buffered",
        "_context",
        "_loss_offset",
        "_opening",
        "_publisher",
        "_saved_losses",
        "closed",
        "core",
        "labels",
        "losses",
        "outlet",
    )

    core: Stream

    def __init__(self, publisher: Publisher, opening: Opening, outlet: ChunkWriter, address: Routing) -> None:
        self._publisher = publisher
        self._opening = opening
        self._context = address.context_for(outlet.target)
        self._buffered = address.wants_stream(outlet.target) is False
        self._loss_offset = opening.offset
        self._saved_losses = 0
        self.outlet = outlet
        self.labels = (publisher.route, opening.source, outlet.target, "chunk")
        self.losses: list[Loss] = []
        self.closed = False

    def start(self) -> None:
        self.core = self._new_core(self._opening.source)

    def resume(self, head: bytes, additions: Sequence[Addition]) -> None:
        for addition in additions:
            self.losses += addition.losses
            self._loss_offset = addition.loss_offset
        self._saved_losses = len(self.losses)
        translator = self._publisher.translator(self._opening.source, self.outlet.target)
        self.core = translator.resume(head, [addition.segment for addition in additions if addition.segment])

    def checkpoint(self) -> tuple[bytes, Addition | None]:
        head, segment = self.core.checkpoint()
        if not segment and len(self.losses) == self._saved_losses:
            return head, None
        addition = Addition(self.outlet.target, segment, self.losses[self._saved_losses :], self._loss_offset)
        self._saved_losses = len(self.losses)
        return head, addition

    def note(self, losses: Sequence[Loss], offset: int) -> None:
        if losses:
            if not self.losses:
                self._loss_offset = offset
            self.losses += losses
            self._publisher.count_losses(offset, self._opening.source, self.outlet.target, losses)

    def emit(self, result: StreamResult, offset: int) -> None:
        """Write one step's output, and close if it was the last. Raises Problem if it does not fit."""
        self.note(result.losses, offset)
        if result.outcome:
            self._write_ending(result, result.outcome)
            self._closed(result.outcome, offset)
        else:
            self.outlet.chunks(result.data, result.losses)

    def fail(self, message: str, error_class: ErrorClass, outcome: str, offset: int) -> None:
        """Close with an error in the target's format, whatever state the translation is in."""
        # The translation's own error may not fit, or it may have ended already. A new one's error is short.
        cores: list[Callable[[], Stream]] = [lambda: self.core, lambda: self._new_core(self.outlet.target)]
        for core in cores:
            with contextlib.suppress(Exception):
                result = core().abort(message, error_class)
                if result.data:
                    self.note(result.losses, offset)
                    self._write_ending(result, outcome)
                    break
        self._closed(outcome, offset)

    def reject(self, problem: RecordError, offset: int) -> None:
        self.note([loss for loss in problem.losses if loss not in self.losses], offset)
        outcome = "gap" if problem.code == "gap" else "error"
        self.fail(f"Milena could not translate the answer: {problem}", problem.class_for_answer, outcome, offset)

    def _new_core(self, source: str) -> Stream:
        return self._publisher.translator(source, self.outlet.target).stream(
            context=self._context,
            model=self._opening.model,
            key=self.outlet.key.decode(errors="replace"),
            buffered=self._buffered,
        )

    def _write_ending(self, result: StreamResult, outcome: str) -> None:
        if self._buffered:
            self.outlet.close_whole(result.data[0], result.status, outcome, self.losses)
        else:
            self.outlet.close(result.data, outcome, self.losses)

    def _closed(self, outcome: str, offset: int) -> None:
        self.closed = True
        if outcome != "complete":
            self._publisher.warn("stream failed", offset, outcome=outcome, target=self.outlet.target)
        if self.losses:
            pair = (self._opening.source, self.outlet.target)
            self._publisher.report_losses(
                self.outlet.key, self._loss_offset, "stream", pair, self.losses, rejected=False
            )
