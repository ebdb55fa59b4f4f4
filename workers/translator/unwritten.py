"""Keeps the ledger's records while its topic is missing or closed to the worker, as it is just after an upgrade.

Calls go on meanwhile. Their records wait in the changelog, and are written once the topic takes them.
"""

from collections.abc import Mapping
from itertools import islice
from typing import Final

from milena.topics.ledger import CallRecord
from milena.workers.translator import changelog
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.stream_states import StreamStates

_MOST_RECORDS: Final = 100_000  # in one worker, which is some 80 MB
_AT_ONCE: Final = 1000


class UnwrittenRecords:
    """One input partition's."""

    def __init__(self, publisher: Publisher, states: StreamStates) -> None:
        self._publisher, self._states = publisher, states
        self._values: dict[bytes, bytes] = {}  # by their keys in the changelog
        self._changes: dict[bytes, bytes | None] = {}

    def restore(self, stored: Mapping[bytes, bytes]) -> None:
        self._values = changelog.read_unwritten(stored)
        self._states.unwritten_records += len(self._values)

    def write(self) -> None:
        publisher = self._publisher
        if not (self._values and publisher.outbox.destinations.room(publisher.config.ledger_topic)):
            return
        for key, value in list(islice(self._values.items(), _AT_ONCE)):
            if publisher.try_ledger(CallRecord.decode(value).call_id, value):
                del self._values[key]
                self._changes[key] = None
                self._states.unwritten_records -= 1

    def take_changes(self) -> dict[bytes, bytes | None]:
        """First takes over what the topic has refused in this transaction, of whichever partition."""
        stats = self._publisher.outbox.stats
        while stats.unwritten:
            value = stats.unwritten.pop()
            stats.unwritten_calls += 1
            key = changelog.unwritten_key(value)
            if self._states.unwritten_records >= _MOST_RECORDS:
                stats.dropped_calls += 1
            elif key not in self._values:
                self._values[key], self._changes[key] = value, changelog.encode_unwritten(value)
                self._states.unwritten_records += 1
        changes, self._changes = self._changes, {}
        return changes
