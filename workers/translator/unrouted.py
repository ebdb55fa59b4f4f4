"""Keeps the answers whose call's route this worker does not know.

During a rolling deploy, a worker with a new route can take a request whose answer then reaches a worker without it.
That answer must not go to a shared topic, and it has been paid for. So it waits in the changelog, and whichever worker
takes the partition next looks at it again.
"""

from collections import Counter, deque
from collections.abc import Mapping
from typing import Final

from milena.topics.kafka.records import FetchedRecord
from milena.workers.translator import changelog

WAIT_SECONDS: Final = 3600

_MOST_BYTES: Final = 32 << 20  # in one partition. They are all translated in one transaction.
_FRAMING_BYTES: Final = 512  # the changelog's key and a record's numbers


class UnroutedAnswers:
    def __init__(self) -> None:
        self.changes: dict[bytes, bytes | None] = {}  # for the changelog
        self._records: deque[FetchedRecord] = deque()
        self._keys: Counter[bytes | None] = Counter()
        self._bytes = 0

    def restore(self, stored: Mapping[bytes, bytes]) -> None:
        self._records.extend(changelog.read_waiting(stored))
        self._keys.update([record.key for record in self._records])
        self._bytes = sum([record.size for record in self._records])

    @property
    def is_empty(self) -> bool:
        return not self._records

    def has_key(self, key: bytes | None) -> bool:
        return key in self._keys

    def add(self, record: FetchedRecord, room: int) -> bool:
        """False if it does not fit. `room` is for one record of the changelog."""
        if record.size + _FRAMING_BYTES > room or self._bytes + record.size > _MOST_BYTES:
            return False
        self._records.append(record)
        self._keys[record.key] += 1
        self._bytes += record.size
        self.changes[changelog.waiting_key(record)] = changelog.encode_waiting(record)
        return True

    def take(self, written_before: float) -> list[FetchedRecord]:
        """The oldest ones, up to a Unix time."""
        taken: list[FetchedRecord] = []
        while self._records and self._records[0].timestamp < 1000 * written_before:
            taken.append(self._records.popleft())
            self._bytes -= taken[-1].size
            self.changes[changelog.waiting_key(taken[-1])] = None
        if taken:
            self._keys -= Counter([record.key for record in taken])
        return taken
