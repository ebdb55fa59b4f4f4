"""Translates a record for one target, and counts what came of it: a request, a whole answer or a logged call."""

from collections.abc import Callable, Sequence
from time import perf_counter

import msgspec

from milena.ir import Loss
from milena.ir.losses.report import loss_codes
from milena.topics.config import Config
from milena.topics.contract import Envelope, RecordLocation
from milena.topics.kafka.records import FetchedRecord
from milena.workers.calls.record_errors import RecordError
from milena.workers.monitoring import traces
from milena.workers.monitoring.transaction_stats import TransactionStats


class Translated(msgspec.Struct, gc=False):
    format: str  # For a request, it may be a fallback's.
    losses: Sequence[Loss]
    problem: RecordError | None = None
    may_fail_over: bool = False  # Its losses then count only if this choice answers.


class Subject(msgspec.Struct, gc=False):
    """The record that is accounted for, under the labels that the metrics give it."""

    record: FetchedRecord
    envelope: Envelope
    place: RecordLocation
    route: str
    kind: str
    source: str
    call_id: str | None = None


def account_for(
    stats: TransactionStats, subject: Subject, target: str, config: Config, translate: Callable[[str], Translated]
) -> Translated:
    """Whatever `translate` raises for the target becomes the result's `problem`."""
    headers = subject.envelope.others  # A span needs one that names its parent.
    span = traces.start_span(f"translate {subject.kind}", headers, subject.call_id) if headers else None
    started = perf_counter()
    try:
        done = translate(target)
    except Exception as error:
        problem = RecordError.of(error)
        done = Translated(config.format_of(target), problem.losses, problem)
    counts = stats.of_records(subject.route, subject.source, done.format, subject.kind)
    counts.note(len(subject.record.value or b""), subject.record.timestamp)
    if done.problem:
        counts.rejected += 1
    else:
        counts.durations.append(perf_counter() - started)
        counts.translated(done.losses)
    if done.losses and not done.may_fail_over:
        stats.losses(subject.route, subject.source, done.format, done.losses, subject.place)
    if span:
        facts = {
            "milena.source": subject.source,
            "milena.target": done.format,
            "milena.losses": loss_codes(done.losses),
        }
        span.end(done.problem.code if done.problem else None, facts)
    return done
