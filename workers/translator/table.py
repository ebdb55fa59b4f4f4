"""The streams of one input partition: those that are open, and those that finished a short while ago.

Memory is the working copy, and the changelog topic is the durable one. Records change streams in memory only. Before
each commit the driver asks for the changes, and writes them in the same transaction as the output and the offsets. So
a stream is saved once for each commit, however many chunks it took, and the saved state always matches the offsets.

When a stream ends, its state is deleted and a `Finished` of about 20 bytes takes its place. The state machine needs
that to know the stream's repeats and late chunks. It is forgotten after a while, or when newer ones push it out.

Both kinds are kept in the order in which they were last heard from. Whatever is due to time out or be forgotten is
therefore at the front, and finding it takes no scan.
"""

import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from milena.ir import TranslationError
from milena.topics.config.model import Limits
from milena.topics.exceptions import SetupError
from milena.workers.translator import changelog
from milena.workers.translator.changelog import Change, Finished
from milena.workers.translator.open_stream import OpenStream
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.record_errors import RecordError
from milena.workers.translator.state_machine import KeyState, Open


class _Remembered(NamedTuple):
    finished: Finished
    heard_at: float


class StreamTable:
    def __init__(self, limits: Limits) -> None:
        self.open: OrderedDict[bytes | None, OpenStream] = OrderedDict()
        self.unsaved: dict[bytes, OpenStream] = {}  # the open streams that have changed since the last commit
        self.state_bytes = 0  # of the open streams, as last saved
        self._limits = limits
        self._finished: OrderedDict[bytes, _Remembered] = OrderedDict()
        self._changes: dict[bytes, bytes | None] = {}

    def restore(self, publisher: Publisher, stored: Mapping[bytes, bytes]) -> None:
        """Load the changelog's entries. Silence counts from now, since nobody knows how long they had no owner."""
        now = time.monotonic()
        for key, head in changelog.read_heads(stored).items():
            if isinstance(head, Finished):
                self._finished[key] = _Remembered(head, now)
                continue
            try:
                stream = OpenStream.restored(publisher, key, head, stored)
            except TranslationError as error:
                # Failing these streams would destroy what the right release or configuration can still finish.
                topic, number = publisher.origin
                raise SetupError(f"a stream in {topic}[{number}] cannot be resumed: {error}") from None
            stream.heard_at = now
            self.open[key] = stream
            self.state_bytes += stream.saved_bytes

    def state_of(self, key: bytes | None) -> KeyState:
        if stream := self.open.get(key):
            return Open(stream.opening.source, stream.attempt, stream.next_seq, stream.opening.first_chunk)
        if key and key in self._finished:
            return self._finished[key].finished
        return None

    def add(self, stream: OpenStream) -> None:
        self.open[stream.key] = stream
        self._finished.pop(stream.key, None)

    def update(self, stream: OpenStream) -> None:
        """Call this after each change to an open stream."""
        if stream.targets:
            self.unsaved[stream.key] = stream
        else:
            self.finish(stream)

    def finish(self, stream: OpenStream) -> None:
        """Replace a stream that is over by the little that its late records need."""
        del self.open[stream.key]
        self.unsaved.pop(stream.key, None)
        self.state_bytes -= stream.saved_bytes
        self._changes.update(stream.deletions())
        opening = stream.opening
        self.remember(stream.key, Finished(opening.source, stream.attempt, stream.next_seq, opening.first_chunk))

    def remember(self, key: bytes, finished: Finished) -> None:
        self.keep_longer(key, finished)
        self._changes[changelog.head_key(key)] = changelog.encode_head(finished)
        while len(self._finished) > self._limits.finished_streams:
            self._forget_oldest()

    def keep_longer(self, key: bytes, finished: Finished) -> None:
        """Count a finished stream as heard from just now."""
        self._finished[key] = _Remembered(finished, time.monotonic())
        self._finished.move_to_end(key)

    def silent_since(self, cutoff: float, most: int) -> list[OpenStream]:
        """The open streams that were last heard from before `cutoff`, the longest silent first."""
        silent: list[OpenStream] = []
        for stream in self.open.values():
            if stream.heard_at >= cutoff or len(silent) == most:
                break
            # `heard_at` is set when a stream is saved, to keep the clock off the path of each chunk.
            if stream.key not in self.unsaved:
                silent.append(stream)
        return silent

    def forget_before(self, cutoff: float) -> None:
        while self._finished:
            oldest = next(iter(self._finished.values()))
            if oldest.heard_at >= cutoff:
                return
            self._forget_oldest()

    def take_changes(self, room: int, allowance: int) -> Iterable[Change]:
        """Save the streams that changed, and give all that the changelog lacks.

        `room` is the size of the largest changelog record, and `allowance` this partition's share of
        limits.state_bytes. A stream that cannot be saved within them ends in an error.
        """
        now = time.monotonic()
        while self.unsaved:
            key, stream = self.unsaved.popitem()
            try:
                self._save(stream, room, allowance)
            except Exception as error:
                stream.abandon(RecordError.of(error))
                self.finish(stream)
            else:
                stream.heard_at = now
                self.open.move_to_end(key)
        changes, self._changes = self._changes, {}
        return changes.items()

    def _save(self, stream: OpenStream, room: int, allowance: int) -> None:
        before = stream.saved_bytes
        self._changes.update(stream.save(room))
        growth = stream.saved_bytes - before
        self.state_bytes += growth
        if growth > 0 and self.state_bytes > allowance:
            raise RecordError("state-too-large", f"the worker is at limits.state_bytes, {self._limits.state_bytes}")

    def _forget_oldest(self) -> None:
        key, _ = self._finished.popitem(last=False)
        self._changes[changelog.head_key(key)] = None
