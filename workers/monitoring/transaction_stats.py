"""What one Kafka transaction did, counted in integers and lists.

Counting costs a few appends for each record. The counts reach the metrics only when their transaction commits, so a
record that is aborted and read again counts once.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from milena.ir import Loss, Usage, is_lossy


class RecordLocation(NamedTuple):
    """Where a record lies in Kafka."""

    topic: str
    partition: int
    offset: int


@dataclass(slots=True)
class RecordStats:
    """The records of one route, source, target and kind. The worker updates the fields directly."""

    clean: int = 0
    lossy: int = 0
    rejected: int = 0
    duplicate: int = 0
    durations: list[float] = field(default_factory=list)  # seconds
    sizes: list[int] = field(default_factory=list)  # bytes
    timestamps: list[int] = field(default_factory=list)  # Kafka's, in milliseconds

    def translated(self, losses: Sequence[Loss]) -> None:
        if losses and is_lossy(losses):
            self.lossy += 1
        else:
            self.clean += 1


class _RecordStatsByLabels(dict[tuple[str, str, str, str], RecordStats]):
    """By (route, source, target, kind), made on first use."""

    def __missing__(self, key: tuple[str, str, str, str]) -> RecordStats:
        counts = self[key] = RecordStats()
        return counts


class TransactionStats:
    """Everything that counts only if the transaction commits. Label values may be raw: publishing bounds them."""

    def __init__(self) -> None:
        self.records = _RecordStatsByLabels()
        self.loss_counts: Counter[tuple[str, str, str]] = Counter()
        self.loss_samples: dict[tuple[str, str, str, str], RecordLocation] = {}
        self.stream_outcomes: Counter[tuple[str, str]] = Counter()
        self.signature_outcomes: Counter[tuple[str, str]] = Counter()
        self.dead_letter_reasons: Counter[tuple[str, str]] = Counter()
        self.missing_contexts: Counter[str] = Counter()
        self.usages: list[tuple[str, str | None, Usage]] = []
        self.provider_errors: Counter[tuple[str, str]] = Counter()
        self.providers_asked: set[str] = set()

    def losses(
        self, route: str, source: str, target: str, losses: Iterable[Loss], origin: tuple[str, int, int]
    ) -> None:
        for loss in losses:
            self.loss_counts[route, loss.code, loss.severity] += 1 + len(loss.repeats)
            self.loss_samples[source, target, loss.code, loss.severity] = RecordLocation(*origin)

    def add(self, other: "TransactionStats") -> None:
        for labels, theirs in other.records.items():
            ours = self.records[labels]
            for member in fields(RecordStats):
                setattr(ours, member.name, getattr(ours, member.name) + getattr(theirs, member.name))
        self.loss_counts += other.loss_counts
        self.loss_samples |= other.loss_samples
        self.stream_outcomes += other.stream_outcomes
        self.signature_outcomes += other.signature_outcomes
        self.dead_letter_reasons += other.dead_letter_reasons
        self.missing_contexts += other.missing_contexts
        self.usages += other.usages
        self.provider_errors += other.provider_errors
        self.providers_asked |= other.providers_asked

    def stream_ended(self, route: str, outcome: str) -> None:
        self.stream_outcomes[route, outcome] += 1

    def signatures(self, route: str, counts: Mapping[str, int]) -> None:
        for outcome, count in counts.items():
            self.signature_outcomes[route, outcome] += count

    def tokens(self, route: str, model: str | None, usage: Usage | None) -> None:
        if usage is not None:
            self.usages.append((route, model, usage))

    def dead_letter(self, route: str, reason: str) -> None:
        self.dead_letter_reasons[route, reason] += 1

    def context_missing(self, route: str) -> None:
        self.missing_contexts[route] += 1
