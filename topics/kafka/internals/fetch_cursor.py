"""How far one partition has been fetched, in offsets and in time.

It keeps the clock by which streams time out. The time on the wall would not do: behind a backlog, a stream's next chunk
may have been written long ago and not yet read. So `FetchCursor` tracks the moment up to which everything written has
been read. A fetch that reaches the partition's end proves this for the moment at which it was sent. A reader that is
always behind never reaches the end, so it notes where the end was at some moment, as a *milestone*, and has its proof
for that moment once it gets there.
"""

import math
import time
from collections import deque
from typing import Literal, NamedTuple

from milena.topics.kafka.internals.record_batches import FetchedBatch

NO_EPOCH = -1

_FIRST_WARNING_SECONDS, _NEXT_WARNING_SECONDS = 10.0, 60.0  # about a transaction that stays open


class Jump(NamedTuple):
    """Reading did not go on from where it stood, so the records on either side do not follow each other."""

    cause: Literal["deleted", "replaced", "truncated", "skipped"]
    offset: int
    resume: int


class _Milestone(NamedTuple):
    moment: float
    end: int  # the partition's end offset at that moment


class FetchCursor:
    """The fetcher fills `batches` and `jump`, and sets `paused`. Their reader clears all three when it wants more."""

    def __init__(self, position: int, topic_id: bytes | None = None, leader_epoch: int = NO_EPOCH) -> None:
        self.position = position
        self.topic_id = topic_id  # of the topic in which `position` counts
        self.leader_epoch = leader_epoch  # of the record before `position`
        self.batches: deque[FetchedBatch] = deque()
        self.jump: Jump | None = None  # comes before `batches`
        self.paused = False
        self.behind = False  # more records could be read at once
        self.held_up = False  # the next record is in a transaction that is still open
        self.served_at = 0.0  # when a fetch last brought records
        self.retry_at = 0.0  # 0 unless the last fetch failed
        self._warning_due = math.inf
        self._in_contact_since = time.monotonic()
        self._read_up_to = -math.inf  # all that was written before this moment has been read
        self._milestone: _Milestone | None = None

    def seek(self, position: int, leader_epoch: int = NO_EPOCH) -> None:
        """Forget what was fetched, and with it the proof that it has been read."""
        self.position, self.leader_epoch = position, leader_epoch
        self.batches.clear()
        self._read_up_to, self._milestone = -math.inf, None

    def jump_to(self, jump: Jump, leader_epoch: int = NO_EPOCH) -> None:
        self.seek(jump.resume, leader_epoch)
        self.jump, self.paused = jump, True

    def silent_before(self, seconds: float) -> float:
        """Whatever was last heard before the returned `time.monotonic()` has been silent for `seconds`.

        Time counts only once everything written in it has been read, and only while producers could reach the
        broker. So neither a backlog nor an outage looks like silence.
        """
        cutoff = self._read_up_to - seconds
        return cutoff if cutoff > self._in_contact_since else -math.inf

    def lost_contact(self) -> None:
        self._in_contact_since = time.monotonic()

    def advance(self, position: int, stable_end: int, end: int, asked_at: float) -> None:
        """Take in the answer to a fetch. `stable_end` is where the first open transaction begins, or else `end`."""
        held_up_as_before = self.held_up and position == self.position
        if not held_up_as_before:
            self._warning_due = asked_at + _FIRST_WARNING_SECONDS
        self.position = position
        self.behind = position < stable_end
        self.held_up = stable_end <= position < end

        if position >= end:
            self._read_up_to = asked_at
            self._milestone = None
        elif self._milestone is None:
            self._milestone = _Milestone(asked_at, end)
        elif position >= self._milestone.end:
            self._read_up_to = self._milestone.moment
            self._milestone = _Milestone(asked_at, end)

    def take_warning(self, now: float) -> bool:
        """Whether it is time to say that one open transaction has long held this partition up."""
        if not self.held_up or now < self._warning_due:
            return False
        self._warning_due = now + _NEXT_WARNING_SECONDS
        return True
