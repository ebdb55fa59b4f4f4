"""One stream's translation into one of its targets.

The core (`milena.ir.Stream`) turns the source's chunks into the target's, and a `ChunkWriter` writes them. This class
joins the two, and sees to it that the output ends exactly once, whatever goes wrong.

If the caller asked for a whole answer and the provider streamed, the core is *buffered*: it gives nothing until the
stream ends, and then one response.

Losses are collected as they occur and published in one report when the stream closes, so they are saved with its state.
"""

from collections.abc import Callable, Sequence
from typing import Final

from milena.ir import Call, ErrorClass, Loss, Stream, StreamResult
from milena.ir.losses.report import loss_codes
from milena.ir.stream import chunks_of
from milena.ir.streams.stream import ChunkTranslator
from milena.topics.contract import REJECTED, WANTS_KEEP_ALIVES
from milena.workers.calls.record_errors import RecordError
from milena.workers.monitoring import traces
from milena.workers.monitoring.transaction_stats import RecordStats, TransactionStats
from milena.workers.translator.changelog import Addition, Opening
from milena.workers.translator.chunk_writer import ChunkWriter
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.routing import Routing

_KEEP_ALIVE_MS: Final = 200  # at least, between two that are written


class TargetStream:
    core: Stream  # set by `start` or `resume`
    chunks: ChunkTranslator  # the core's own

    def __init__(self, publisher: Publisher, opening: Opening, writer: ChunkWriter, routing: Routing) -> None:
        self._publisher = publisher
        self._opening = opening
        self._context = routing.context_for(writer.target)
        self.is_buffered = routing.wants_stream(writer.target) is False
        self._loss_offset = opening.offset  # of the first lossy record, which the loss report points at
        # After a handover, a new span begins.
        self._span = traces.start_span("translate stream", opening.others, publisher.call_id)
        self._kept_alive_at = 0
        self.saved_losses = 0  # how many of `losses` are in the journal already
        self.name = writer.target
        self.writer = writer
        self.losses: list[Loss] = []
        self.outcome: str | None = None  # set when it closes, as are the next three
        self.status: int | None = None
        self.error: str | None = None  # its class
        self.reason: str | None = None  # the code of its dead letter
        self._stats: TransactionStats | None = None
        self._counts: RecordStats | None = None

    def chunk_counts(self) -> RecordStats:
        """Looked up once in each transaction, and not for each chunk."""
        stats = self._publisher.outbox.stats
        if self._counts is None or stats is not self._stats:
            self._counts = stats.of_records(self._publisher.route, self._opening.source, self.name, "chunk")
            self._stats = stats
        return self._counts

    def start(self) -> None:
        back = self._publisher.translator(self._opening.source, self.name)
        self.core = Call(back, self._context, model=self._opening.model, key=self._seed).stream()
        self.chunks = chunks_of(self.core)

    def resume(self, head: bytes, additions: Sequence[Addition]) -> None:
        """Go on from a saved head, and from all that this target has added to the journal."""
        for addition in additions:
            self.losses += addition.losses
            self._loss_offset = addition.loss_offset
        self.saved_losses = len(self.losses)
        translator = self._publisher.translator(self._opening.source, self.name)
        self.core = translator.resume(head, [addition.segment for addition in additions if addition.segment])
        self.chunks = chunks_of(self.core)

    def checkpoint(self) -> tuple[bytes, Addition | None]:
        """The core's head, and what the journal has gained since the last call, if anything."""
        head, segment = self.core.checkpoint()
        if not segment and len(self.losses) == self.saved_losses:
            return head, None
        addition = Addition(self.name, segment, self.losses[self.saved_losses :], self._loss_offset)
        self.saved_losses = len(self.losses)
        return head, addition

    def all_losses(self) -> Addition:
        return Addition(self.name, None, self.losses, self._loss_offset)

    def note_losses(self, losses: Sequence[Loss], offset: int) -> None:
        if not losses:
            return
        if not self.losses:
            self._loss_offset = offset
        self.losses += losses
        self._publisher.count_losses(offset, self._opening.source, self.name, losses)

    def emit(self, result: StreamResult, offset: int) -> None:
        """Write one step's output, and close if it was the last. Raises RecordError if it does not fit."""
        self.note_losses(result.losses, offset)
        if result.outcome and self.core.missed_beginning:
            raise RecordError("gap", "the stream's beginning is missing: this chunk cannot be its first")
        if result.outcome:
            self._write_ending(result, result.outcome)
            if result.outcome != "complete" and (error := self.core.error):
                self.error = error.error_class.value
            self._close(result.outcome, offset)
        else:
            self.writer.chunks(result.data, result.losses)

    def keep_alive(self, timestamp: int) -> None:
        """For a chunk that gave no output. A caller that has asked for it is shown that its provider is still there."""
        if not self._kept_alive_at:  # Most streams open with such a chunk, and are over before they need this.
            self._kept_alive_at = timestamp
        elif timestamp - self._kept_alive_at >= _KEEP_ALIVE_MS and WANTS_KEEP_ALIVES in self._opening.others:
            self._kept_alive_at = timestamp
            if not self.is_buffered:
                self.writer.try_chunk(b"")

    def fail(self, message: str, error_class: ErrorClass, outcome: str, offset: int) -> None:
        """Close with an error in the target's format, whatever state the translation is in.

        The translation under way is asked for the error first, because its ending fits what it has written. But it may
        never have begun, or have ended already, or its ending may be too large. A new one always has a short error.
        """
        self.error = error_class.value
        if not self._write_error(lambda: self.core, message, error_class, outcome, offset):
            self._write_error(self._core_for_error, message, error_class, outcome, offset)
        self._close(outcome, offset)

    def _write_error(
        self, get_core: Callable[[], Stream], message: str, error_class: ErrorClass, outcome: str, offset: int
    ) -> bool:
        try:
            result = get_core().abort(message, error_class)
            if result.data:
                self.note_losses(result.losses, offset)
                self._write_ending(result, outcome)
        except Exception:
            return False
        return bool(result.data)

    def reject(self, problem: RecordError, offset: int) -> None:
        """Close with an error that tells the caller why a record could not be translated."""
        self.note_losses([loss for loss in problem.losses if loss not in self.losses], offset)
        self.writer.pass_on([*self.writer.others, (REJECTED, problem.code.encode())])
        self.reason = problem.code
        outcome = "gap" if problem.code == "gap" else "error"
        self.fail(f"Milena could not translate the answer: {problem}", problem.class_for_answer, outcome, offset)

    @property
    def _seed(self) -> str:
        return self.writer.key.decode(errors="replace")

    def _core_for_error(self) -> Stream:
        """Unlike `Call.stream`, this serves the caller of a count or an embedding too."""
        own = self._publisher.translator(self.name, self.name)
        return own.stream(context=self._context, model=self._opening.model, key=self._seed, buffered=self.is_buffered)

    def _write_ending(self, result: StreamResult, outcome: str) -> None:
        self.status = result.status
        if self.is_buffered:
            self.writer.close_whole(result.data[0], result.status, outcome, self.losses)
        else:
            self.writer.close(result.data, outcome, self.losses)

    def _close(self, outcome: str, offset: int) -> None:
        self.outcome = outcome
        if self._span:
            facts = {
                "milena.source": self._opening.source,
                "milena.target": self.name,
                "milena.losses": loss_codes(self.losses),
            }
            self._span.end(None if outcome == "complete" else outcome, facts)
        if outcome != "complete":
            self._publisher.warn("stream failed", offset, outcome=outcome, target=self.name)
        if self.losses:
            pair = (self._opening.source, self.name)
            self._publisher.report_losses(
                self.writer.key, self._loss_offset, "stream", pair, self.losses, rejected=False
            )
