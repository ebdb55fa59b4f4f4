"""One partition of a step, which the commit loop serves as it does a translator's input partition.

A task is known by its *home*: a partition of the step's own topic of answers, which the group assigns with the
changelog's partition of the same number. Each of the task's requests names that partition as its reply address. So an
answer comes to the worker that holds its event, and no key's hash has a part in it.

A task reads its home, and its share of the input (inputs.py). Answers go first and are always taken. Events are taken
only while the step has room, and the rest stay in Kafka.
"""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from aiokafka import errors
from msgspec.structs import replace

from milena.topics.kafka.records import FetchedRecord, Partition
from milena.topics.kafka.transactional import EARLIEST, NO_EPOCH, FetchCursor, GroupOffset, Jump, Offsets
from milena.workers.calls.record_errors import RecordError
from milena.workers.steps import stored
from milena.workers.steps.registry import SchemaNeeded, UnreadableEvent
from milena.workers.steps.stored import ReadPosition
from milena.workers.translator.driver.changelog_topic import ChangelogWriter, StaleChangelog
from milena.workers.translator.driver.task import LoopResources
from milena.workers.translator.steps.inputs import FoundInputs, InputFinder
from milena.workers.translator.steps.offsets import HomeMark, moved_offsets
from milena.workers.translator.steps.reader import PartitionReader
from milena.workers.translator.steps.renaming import Changelog, FormerState, former_state, usable_former_topics
from milena.workers.translator.steps.writer import StepWriter

_SLICE_SECONDS = 0.02  # A template may be slow, so bytes alone do not bound a slice.

log = logging.getLogger(__name__)


@dataclass(slots=True)
class StepSlice:
    """A turn for one task, in which it may read and write about `room` bytes."""

    partition: Partition
    task: "StepTask"
    room: int
    size: int = 0  # set by the agent


class StepTask:
    gives_way = True  # Nobody waits for a step as for a live call.
    is_interactive = False
    unpacked_bytes = 0  # Its readers bound their own.

    def __init__(self, answers: PartitionReader, entries: Mapping[bytes, bytes], shared: LoopResources) -> None:
        """`entries` is its part of the changelog."""
        steps, config = shared.worker.steps, shared.worker.config
        self.partition, self.cursor = answers.partition, answers.cursor
        self.name = config.steps_by_answers[self.partition.topic]
        self.inputs: dict[Partition, PartitionReader] = {}
        self.served_at = 0.0
        self._shared, self._answers, self._decoder = shared, answers, steps.decoder
        self._former_answers: list[PartitionReader] = []  # of its earlier names, while calls may be out under those
        self._input_topic = config.steps[self.name].input
        self._writer = StepWriter(steps, self.partition, shared.outbox)
        self._events = steps.events_in_hand(self.partition, self._writer)
        self._queues = self._events.queues
        self._changelog = ChangelogWriter(shared.outbox, config.changelog_topic, self.partition)
        self._layout = self._saved_layout = stored.read_layout(entries)
        self._saves = self._layout.saves if self._layout else 0
        self._take_output_of(self._layout)
        self._finder = InputFinder(shared, self.partition, stored.positions_in(entries))
        self._finding: asyncio.Task[FoundInputs | None] | None = None
        self._covered = 0  # of the input's partitions
        self._expiry_due = 0.0
        self.former: FormerState | None = None  # until it has been moved

    @classmethod
    async def recover(
        cls, home: Partition, changelog: Changelog, committed: GroupOffset | None, shared: LoopResources
    ) -> "StepTask":
        """It leaves the table alone, since recovery may yet fail. `restore_events` comes next."""
        config, cluster = shared.worker.config, shared.cluster
        former = former_state(home, changelog, shared)
        entries = former.entries if former else changelog.get(home.topic, {})
        name, layout = config.steps_by_answers[home.topic], stored.read_layout(entries)
        saves = HomeMark.of(committed).saves
        if layout and saves > layout.saves:
            raise StaleChangelog

        async def reader_of(partition: Partition) -> PartitionReader:
            if position := stored.read_position(entries, partition):
                return PartitionReader(partition, position)
            start = (await cluster.offsets([partition], EARLIEST))[partition]
            return PartitionReader(partition, ReadPosition(start, cluster.topic_id(partition.topic), NO_EPOCH))

        answers = await reader_of(home)
        replays = await reader_of(Partition(config.step_topic(name, "replays"), 0)) if home.partition == 0 else None
        task = cls(answers, entries, shared)
        task.former = former
        former_topics = await usable_former_topics(home, entries, shared)
        task._former_answers = [await reader_of(Partition(topic, home.partition)) for topic in former_topics]
        if replays:
            task.inputs[replays.partition] = replays
        if home.partition == 0 and cluster.partition_count(config.steps[name].input):
            # The worker is ready after its first commit, which must therefore say where the step begins.
            task._take_inputs(await task._finder.find(layout, (), has_run=saves > 0))
        return task

    def restore_events(self, changelog: Changelog) -> None:
        entries = self.former.entries if self.former else changelog.get(self.partition.topic, {})
        self._events.restore(entries, {"", self.partition.topic, *self.former_topics})

    @property
    def former_topics(self) -> list[str]:
        return [reader.partition.topic for reader in self._former_answers]

    @property
    def has_work(self) -> bool:
        has_events = any(map(self._can_take_from, self.inputs.values()))
        has_answers = self._answers.has_work or any(reader.has_work for reader in self._former_answers)
        return (has_answers or self._events.can_go_on or has_events) and self._writer.is_open

    def _can_take_from(self, reader: PartitionReader) -> bool:
        return reader.has_work and self._queues.has_room_for(reader.partition)

    @property
    def waiting(self) -> bool:
        """Whether its answers stand still for a cause that a restart would not mend."""
        return not self._writer.is_open

    @property
    def holds_back_input(self) -> bool:
        """The same for its events."""
        has_room = all(map(self._queues.has_room_for, self.inputs))
        return self.waiting or not has_room or bool(self._queues.oldest()) or self.awaits_schema

    @property
    def awaits_schema(self) -> bool:
        return any(reader.is_waiting for reader in self.inputs.values())

    @property
    def held_bytes(self) -> int:
        """Events that wait for room must not keep other partitions from being fetched."""
        return self._answers.held_bytes

    @property
    def oldest_timestamp(self) -> int | None:
        """Of the events that have not been written, as far as they have been fetched."""
        in_hand = [event.timestamp for event in self._queues.oldest().values()]
        fetched = [reader.records[0].timestamp for reader in self.inputs.values() if reader.records]
        return min((timestamp for timestamp in in_hand + fetched if timestamp > 0), default=None)

    def cursors_to_fetch(self) -> Iterator[tuple[str, Partition, FetchCursor]]:
        """A paused cursor makes polls short, which is of no use while its records cannot be taken."""
        for reader in self._former_answers:
            if not reader.cursor.paused or self._writer.is_open:
                yield self.name, reader.partition, reader.cursor
        for partition, reader in self.inputs.items():
            if not reader.cursor.paused or (self._can_take_from(reader) and self._writer.is_open):
                yield self.name, partition, reader.cursor

    def close(self) -> None:
        if self._finding and not self._finding.cancel() and not self._finding.cancelled():
            self._finding.exception()  # or asyncio would log it as never retrieved

    def tick(self) -> StepSlice:
        """A slice in which it only looks after itself."""
        self._look_for_inputs()
        return StepSlice(self.partition, self, 0)

    async def next_slice(self, room: int) -> StepSlice:
        self.served_at, metrics = time.monotonic(), self._shared.worker.metrics
        self._look_for_inputs()
        for reader in (self._answers, *self._former_answers):
            await reader.unpack(room, metrics)
        for reader in self.inputs.values():
            await reader.unpack(room // len(self.inputs) + 1, metrics)
        return StepSlice(self.partition, self, room)

    def run(self, room: int) -> int:
        """The agent calls this. It gives the bytes that it has read and written."""
        writer, events = self._writer, self._events
        if not writer.is_open:
            return 0
        writer.look_at_output()
        writer.written_bytes, read_bytes = 0, 0
        until = time.monotonic() + _SLICE_SECONDS

        def may_go_on() -> bool:
            return read_bytes + writer.written_bytes < room and time.monotonic() < until

        for answers in (*self._former_answers, self._answers):
            while (events.can_go_on or answers.records) and may_go_on():
                if events.can_go_on:
                    events.go_on()
                else:
                    read_bytes += answers.records[0].size
                    events.answer(answers.records.popleft())
            answers.settle()

        for reader in list(self.inputs.values()):
            had = len(reader.records)
            while reader.records and may_go_on() and self._take_next(reader):
                read_bytes += reader.records.popleft().size
            reader.settle()
            if len(reader.records) < had:  # The other partitions come first next time.
                self.inputs[reader.partition] = self.inputs.pop(reader.partition)
        events.send_batches()
        self._expire()
        return read_bytes + writer.written_bytes

    def _take_next(self, reader: PartitionReader) -> bool:
        """False if it has to wait for room, or for the registry."""
        if reader.is_waiting or not self._queues.has_room_for(reader.partition):
            return False
        record = reader.records[0]
        try:
            decoded: bytes | RecordError | None = self._decoded(record)
        except SchemaNeeded as needed:
            reader.needs = self._decoder.fetch(needed.schema_id)
            reader.needs.add_done_callback(lambda _: self._shared.wake.set())
            return False
        except UnreadableEvent as error:
            decoded = RecordError(error.reason, str(error))
        except Exception as error:
            decoded = RecordError.of(error)
        self._events.take(reader.partition, record, decoded)
        return True

    def _decoded(self, record: FetchedRecord) -> bytes | None:
        """None for a tombstone, and for a value that is JSON already."""
        if record.value is None:
            return None
        as_json = self._decoder.to_json(record.value, record.headers)
        return None if as_json is record.value else as_json

    def _expire(self) -> None:
        """Only once all answers have been read, and Kafka has been in reach for long enough to bring any others."""
        timeout = self._shared.worker.config.idle_timeout
        is_behind = any(reader.cursor.paused for reader in (self._answers, *self._former_answers))
        if time.monotonic() < self._expiry_due or is_behind or self.cursor.silent_before(timeout) == -math.inf:
            return
        self._expiry_due = time.monotonic() + timeout / 4
        self._events.expire(time.time() - (time.monotonic() - self.cursor.silent_before(0)))

    # Finding its inputs.

    def _look_for_inputs(self) -> None:
        if self._finding and self._finding.done():
            finding, self._finding = self._finding, None
            self._take_inputs(finding.result())
        if not self._finding and self._shared.cluster.partition_count(self._input_topic) > self._covered:
            self._finding = asyncio.create_task(self._find_inputs())

    async def _find_inputs(self) -> FoundInputs | None:
        try:
            return await self._finder.find(self._layout, set(self.inputs))
        except errors.KafkaError as error:
            log.warning("a step cannot find its place in its input", extra={"topic": self._input_topic, "error": error})
            await asyncio.sleep(1)
            return None

    def _take_inputs(self, found: FoundInputs | None) -> None:
        if found is None:
            return
        if self._layout is None:
            self._take_output_of(found.layout)
        if self._layout is None or self._layout.input != found.layout.input:
            self._layout = found.layout
        self._covered = found.covered
        for partition, position in found.positions.items():
            reader = self.inputs[partition] = PartitionReader(partition, position)
            if partition in found.skips:
                reader.cursor.jump_to(Jump("skipped", position.offset, found.skips[partition]))

    def _take_output_of(self, layout: stored.Layout | None) -> None:
        if layout and layout.output == self._writer.output_topic:
            self._writer.used_partitions = layout.output_partitions

    # Saving.

    def save(self) -> Offsets:
        """Add what has changed to the outbox. Gives the offsets that the transaction needs, if it needs any."""
        if self.former:
            self.former.move_to(self._changelog, self._shared)
            self.former = self._saved_layout = None
        changed, unwritten = self._changelog.write(self._events.take_changes()), self._first_unwritten()
        growth = self._finder.growth
        if growth and self._layout and self._layout.input == self._input_topic and growth.is_passed_by(unwritten):
            self._layout = replace(self._layout, input_partitions=growth.partitions)
        for reader in (self._answers, *self._former_answers, *self.inputs.values()):
            if reader.position != reader.saved_position:
                change = stored.position_key(reader.partition), stored.encode(reader.position)
                changed = self._changelog.write([change])
                reader.saved_position = reader.position
        if self._former_answers and not self._events.has_restored_events:
            self._former_answers = []
        layout = self._layout and replace(
            self._layout,
            output=self._writer.output_topic,
            output_partitions=self._writer.used_partitions,
            saves=self._saves,
        )
        if not changed and layout == self._saved_layout:
            return {}
        if layout:
            self._saves = layout.saves = self._saves + 1
            self._changelog.write([(stored.LAYOUT_KEY, stored.encode(layout))])
            self._saved_layout = layout
        mark = HomeMark(self._saves, layout.input_partitions if layout else 0)
        own = mark.at(self._answers.position.offset)
        return {self.partition: own, **moved_offsets(self.name, unwritten, self._shared)}

    def _first_unwritten(self) -> dict[Partition, int]:
        offsets = {partition: reader.position.offset for partition, reader in self.inputs.items()}
        for partition, event in self._queues.oldest().items():
            if partition in offsets:
                offsets[partition] = min(offsets[partition], event.offset)
        return offsets
