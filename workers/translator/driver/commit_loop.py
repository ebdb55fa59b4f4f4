"""The worker's one loop: fetch records, have the agent translate them, and commit.

Each turn ends in one transaction for all of the worker's partitions, as a thread of Kafka Streams does. It holds the
output, the changed state and the new positions. Those three are in Kafka together or not at all, which is what makes
the worker exactly-once.

There is one way to deal with failure. Whatever goes wrong, the loop ends, all that it held in memory is thrown away,
and a new loop recovers from the last commit. Nothing is ever rolled back by hand.

Correctness does not depend on what the worker believes about the consumer group. Every transaction commits the offsets
of the partitions that it touches, in the name of a generation in which this worker owned them all. Once the group has
moved on, the coordinator refuses those offsets, and the transaction cannot commit.

That alone would leave a dead worker's transaction open until it times out, with readers waiting behind it. So the
transactional id is `<group>-<number>`, after one of the worker's partitions, and whoever takes a partition over fences
that partition's id. This aborts the transaction at once.

Readers see nothing of a transaction until all of it is committed. So a backlog, which is cheapest in long transactions,
gets them only while it is alone. Interactive requests and all answers are *live* traffic, which goes first in each
turn, and leaves the other inputs a short share of that transaction. While there are interactive calls, the share is
only a moment, and a backlog rests between its moments, so that most calls find no commit under way.

Each partition of a step is a task too (../steps/task.py). It has an agent of its own, and gives way as a backlog does.
"""

import asyncio
import logging
import time
from collections import deque

from aiokafka import errors

from milena.topics.kafka.records import Partition
from milena.topics.kafka.transactional import Cluster, Fetcher, Generation, TransactionalWriter
from milena.workers.cpu_share import CpuShare
from milena.workers.translator.driver.committer import Committer
from milena.workers.translator.driver.failures import pause_after
from milena.workers.translator.driver.input_batch import InputBatch, InputSlice
from milena.workers.translator.driver.membership import Assignment
from milena.workers.translator.driver.outbox import Outbox
from milena.workers.translator.driver.recovery import Recovery
from milena.workers.translator.driver.resources import WorkerResources
from milena.workers.translator.driver.task import LoopResources, PartitionTask
from milena.workers.translator.steps.resources import StepFetchers
from milena.workers.translator.steps.task import StepSlice, StepTask

# Bounds each of these, for the whole worker: what is fetched and not yet translated, what is unpacked of that, and
# what tasks keep while they wait. One batch may take each beyond it.
HELD_BYTES = 64 << 20

_EVENT_BYTES = 512 << 10  # Between two events, heartbeats, the web port and live traffic get their turn.
_SHARE_SECONDS = 0.02  # of a backlog beside answers: enough that its commits cost little
_MOMENT_SECONDS, _MOMENT_EVENT_BYTES = 0.0015, 8 << 10  # of a backlog beside interactive calls
_PART_OF_A_COMMIT = 0.1  # Where commits are slow, moments are few, and so must be longer for a backlog to move.
_REST_FACTOR = 2  # times a turn's length. Executors must read past the backlog too, before they find such a call.
_CPU_SHARE, _LONGEST_CPU_REST_SECONDS = 0.25, 0.1  # Each commit keeps the broker busy too.
_TIMEOUT_BYTES = 1024  # what the ending of a silent stream counts for, as if it were input
_TRANSLATING_SECONDS = 0.25  # for one transaction, so that a backlog delays other partitions' streams by little
_TICK_SECONDS = 0.25  # how often the agent is shown a partition with nothing new, so that it can time streams out

Task = PartitionTask | StepTask
Slice = InputSlice | StepSlice

log = logging.getLogger(__name__)


class CommitLoop:
    """`assignment` is not empty."""

    def __init__(self, assignment: Assignment, generation: Generation, resources: WorkerResources) -> None:
        self.committer = Committer(generation, resources)
        self._assignment = assignment
        self._resources = resources
        self._tasks: dict[Partition, Task] = {}
        self.steps: list[StepTask] = []  # of those tasks
        self._taken: Assignment = {}  # recovered, or being recovered
        self._recoveries: set[asyncio.Task[list[Task]]] = set()
        self._loading: set[int] = set()  # the partition numbers whose recovery is making progress
        self._tick_due = 0.0
        self._cpu, self._backlog_rests_until = CpuShare(_CPU_SHARE, _LONGEST_CPU_REST_SECONDS), 0.0
        self._most_timeouts = 1  # in one slice
        self._shared: LoopResources
        self._fetcher: Fetcher
        self._step_fetchers: StepFetchers
        self._recovery: Recovery

    @property
    def ready(self) -> bool:
        """A group that starts at the end must also have committed that place, or a crash would skip to a later end."""
        partitions = {partition for inputs in self._assignment.values() for partition in inputs}
        return partitions <= self._tasks.keys() & self.committer.committed

    @property
    def may_lack_a_route(self) -> bool:
        """Whether anything waits that may be of a step which another worker has begun since this one started."""
        translators = (task.translator for task in self._tasks.values() if isinstance(task, PartitionTask))
        return any(step.former_topics for step in self.steps) or not all(each.unrouted.is_empty for each in translators)

    def is_busy_with(self, partition: Partition) -> bool:
        """Whether the partition stands still for work that a restart would only begin again."""
        if task := self._tasks.get(partition):
            return task.waiting
        readers = [step for step in self.steps if partition in step.inputs]
        return any(step.holds_back_input for step in readers) if readers else partition.partition in self._loading

    def step_inputs(self) -> list[Partition]:
        """Those that exist."""
        partitions = dict.fromkeys(partition for step in self.steps for partition in step.inputs)
        return [each for each in partitions if each.partition < self._shared.cluster.partition_count(each.topic)]

    def extend(self, assignment: Assignment, generation: Generation) -> bool:
        """Go on with more partitions. Returns False, and changes nothing, if any would have to go."""
        for number, inputs in self._assignment.items():
            if number not in assignment or not set(inputs) <= set(assignment[number]):
                return False
        self._assignment = assignment
        self.committer.continue_in(generation)
        if self.steps:
            self._shared.cluster.refresh_metadata_soon()  # The cause may be that a step's input has gained partitions.
        return True

    async def run(self) -> None:
        """Runs until it is cancelled or fails."""
        resources, config = self._resources, self._resources.config
        topics = [*resources.destinations.topics, *config.inputs, *config.step_inputs]
        async with Cluster(resources.connection, topics) as cluster:
            outbox = Outbox(resources.destinations, config.kafka.compression_type)
            self._fetcher = Fetcher(cluster)
            self._shared = LoopResources(resources, cluster, outbox, {}, self._fetcher.news, {})
            self._step_fetchers = StepFetchers(config, cluster, self._fetcher.news)
            self._recovery = Recovery(self._shared)
            try:
                await resources.destinations.refresh(cluster)
                own_number = min(self._assignment)
                writer = await self._fence(own_number)
                self._taken[own_number] = []
                while True:
                    await self._turn(writer)
            finally:
                await self._close()

    async def _turn(self, writer: TransactionalWriter) -> None:
        """Memory is bounded by bytes: one transaction is being filled while at most one other is on its way."""
        # 1. Take in the partitions that have been recovered, and begin with any that are new.
        self._update_tasks()

        # 2. Fetch. A partition is fetched again only when all that it has is translated.
        rest = self._backlog_rests_until - time.monotonic()
        if rest <= 0 or not self._queue(gives_way=False):  # A poll without those would keep them out until it ends.
            self._fetch()
        if not any(task.has_work and not (task.gives_way and rest > 0) for task in self._tasks.values()):
            await self._fetcher.wait(min(rest, _TICK_SECONDS) if rest > 0 else _TICK_SECONDS)
        started = time.monotonic()

        # 3. Have the agent translate. Its output lands in the outbox.
        served, size = await self._translate()

        # 4. Add the state that changed, and the positions. Saved between events, the two agree exactly.
        offsets = {partition: offset for task in served for partition, offset in task.save().items()}

        # 5. Wait for the previous transaction. A writer has only one at a time, and if that one failed, this work was
        #    built on state that never reached Kafka, and must be dropped with it.
        await self.committer.wait()
        if not offsets:
            return

        # 6. Commit in the background. On a backlog that may take its time, go straight on to the next turn. Otherwise
        #    wait: translating would slow the commit, and what arrives during it makes one fetch and not many.
        self.committer.start(writer, self._shared.outbox.take(), offsets, size)
        behind = [task for task in served if task.cursor.behind or task.has_work]
        if not behind:
            await self.committer.wait()
        elif self._cpu.has_interactive_calls(time.monotonic()) and all(task.gives_way for task in behind):
            self._fetch()  # The next turn may not wait for a fetch.
            await self.committer.wait()
            now = time.monotonic()
            rest = max(_REST_FACTOR * (now - started), self._cpu.rest_seconds(now))
            self._backlog_rests_until = now + min(rest, _TICK_SECONDS)

    def _fetch(self) -> None:
        if sum(task.held_bytes for task in self._tasks.values() if task.has_work) < HELD_BYTES:
            self._fetcher.poll(expecting_more=bool(self._recoveries))
            if self.steps:
                self._step_fetchers.poll(wanted for step in self.steps for wanted in step.cursors_to_fetch())

    async def _translate(self) -> tuple[set[Task], int]:
        """One transaction's worth, live traffic first. Gives the tasks that had a turn, and the bytes."""
        started, allowance = time.monotonic(), self._resources.pacing.input_bytes
        self._most_timeouts = allowance // (_TIMEOUT_BYTES * max(len(self._tasks), 1)) + 1
        live, backlog = self._queue(gives_way=False), self._queue(gives_way=True)
        if started < self._backlog_rests_until:
            backlog.clear()
        if live and live[0].is_interactive:
            self._cpu.note_interactive(started)
        is_alone = not live and not self._cpu.has_interactive_calls(started)
        served: set[Task] = set()

        # Neither kind can starve the other: each may have half of the bytes, and a backlog as much time as the rest.
        slices = self._ticks() if started >= self._tick_due else []
        size, live_allowance = 0, (allowance + 1) // 2 if backlog else allowance
        while slices := slices + await self._next_slices(live, min(live_allowance - size, _EVENT_BYTES)):
            size += await self._serve(slices, live, backlog, served)
            slices = []
            if time.monotonic() > started + _TRANSLATING_SECONDS:
                break

        now = time.monotonic()
        if self._cpu.has_interactive_calls(now):
            beside_commit = min(_PART_OF_A_COMMIT * self.committer.last_seconds, _SHARE_SECONDS)
            event_bytes, seconds = _MOMENT_EVENT_BYTES, max(_MOMENT_SECONDS, beside_commit)
        else:
            event_bytes, seconds = _EVENT_BYTES, _TRANSLATING_SECONDS if is_alone else _SHARE_SECONDS
        until = now + max(seconds, now - started)
        while slices := await self._next_slices(backlog, min(max(allowance - size, 1), event_bytes)):
            size += await self._serve(slices, live, backlog, served)
            if is_alone:
                self._fetch()
            if size >= allowance or time.monotonic() > until or (is_alone and self._queue(gives_way=False)):
                break
            if is_alone and not backlog:
                backlog = await self._more_of_backlog(until)
        return served, size

    async def _more_of_backlog(self, until: float) -> deque[Task]:
        """Empty if live traffic comes first, or if the worker has caught up, when nothing must wait for more.

        The fetches that look out for live traffic bring a backlog's partitions a few at a time. To commit after each
        such group would double the number of transactions.
        """
        while not self._queue(gives_way=False):
            behind = [cursor for cursor in self._fetcher.cursors.values() if cursor.behind]
            if behind and (backlog := self._queue(gives_way=True)):
                return backlog
            seconds = until - time.monotonic()
            if seconds <= 0 or all(cursor.paused for cursor in behind):
                break
            await self._fetcher.wait(seconds)
            self._fetch()
        return deque()

    def _queue(self, gives_way: bool) -> deque[Task]:
        """The tasks of one kind that have work: interactive inputs, and then those that have waited longest."""
        tasks = (task for task in self._tasks.values() if task.gives_way == gives_way and task.has_work)
        return deque(sorted(tasks, key=lambda task: (not task.is_interactive, task.served_at)))

    async def _serve(self, slices: list[Slice], live: deque[Task], backlog: deque[Task], served: set[Task]) -> int:
        """Has each agent handle one event, and gives the bytes. Tasks that still have work go back into their queue."""
        for kind in (InputSlice, StepSlice):
            if own := [piece for piece in slices if isinstance(piece, kind)]:
                batch = InputBatch(own)
                await self._resources.deliver(batch)
                await batch.handled
        size = 0
        for piece in slices:
            task = self._tasks[piece.partition]
            if isinstance(task, PartitionTask) and isinstance(piece, InputSlice):
                task.advance(piece, may_hold=not piece.deferred or self._may_hold(task, piece))
                size += piece.timeouts * _TIMEOUT_BYTES
            served.add(task)
            size += piece.size
            if task.has_work:
                (backlog if task.gives_way else live).append(task)
        return size

    def _ticks(self) -> list[Slice]:
        self._tick_due = time.monotonic() + _TICK_SECONDS
        tasks = [task for task in self._tasks.values() if isinstance(task, PartitionTask)]
        moving = {task.partition.topic for task in tasks if task.position.keys_moving}
        for topic in self._shared.unfinished.keys() - moving:
            del self._shared.unfinished[topic]
        ticks = [task.tick(self._most_timeouts) for task in tasks if not task.cursor.paused]
        return [*ticks, *(step.tick() for step in self.steps if not step.has_work)]

    async def _next_slices(self, queue: deque[Task], room: int) -> list[Slice]:
        slices: list[Slice] = []
        unpacked = sum(task.unpacked_bytes for task in queue)
        for _ in range(len(queue)):
            if room <= 0:
                break
            task = queue.popleft()
            if isinstance(task, StepTask):
                return [*slices, await task.next_slice(room)]  # It may use all the room.
            if unpacked >= HELD_BYTES and not task.unpacked_bytes:
                queue.append(task)  # Others must first work off what they have unpacked.
                continue
            unpacked -= task.unpacked_bytes
            slices.append(await task.next_slice(room, self._most_timeouts))
            unpacked += task.unpacked_bytes
            room -= slices[-1].size
        return slices

    def _may_hold(self, task: PartitionTask, piece: InputSlice) -> bool:
        held = sum(other.held_bytes for other in self._tasks.values() if other.waiting)
        return held + task.held_bytes + piece.size < HELD_BYTES

    # Taking partitions over. Each number recovers by itself, so one that is held up does not keep the others waiting.

    def _update_tasks(self) -> None:
        for recovery in [recovery for recovery in self._recoveries if recovery.done()]:
            self._recoveries.remove(recovery)
            for task in recovery.result():
                self._tasks[task.partition] = task
                self._fetcher.cursors[task.partition] = task.cursor
                if isinstance(task, StepTask):
                    self.steps.append(task)
                elif task.saved_position:
                    self.committer.committed.add(task.partition)
            self._tick_due = 0.0
        if self._taken == self._assignment:
            return
        for number, inputs in self._assignment.items():
            new = [partition for partition in inputs if partition not in self._taken.get(number, ())]
            if new or number not in self._taken:
                recovery = asyncio.create_task(self._take_over(number, new, fenced=number in self._taken))
                recovery.add_done_callback(lambda _: self._fetcher.news.set())
                self._recoveries.add(recovery)
        self._taken = dict(self._assignment)

    async def _fence(self, number: int) -> TransactionalWriter:
        config = self._resources.config
        name = f"{config.transactional_id_prefix}{number}"
        writer = TransactionalWriter(self._shared.cluster, name, config.group_id, config.kafka.transaction_timeout_ms)
        await writer.fence()
        return writer

    async def _take_over(self, number: int, inputs: list[Partition], fenced: bool) -> list[Task]:
        def progressing(yes: bool) -> None:
            (self._loading.add if yes else self._loading.discard)(number)

        started, failures = time.monotonic(), 0
        while True:
            try:
                if failures or not all(map(self._shared.cluster.leader, inputs)):
                    await self._shared.cluster.refresh_metadata()
                if not fenced:
                    await self._fence(number)
                    fenced = True
                tasks = await self._recovery.tasks_for(number, inputs, progressing) if inputs else []
            except errors.KafkaError as error:
                progressing(False)
                failures += 1
                await asyncio.sleep(pause_after(error, failures, [number], self._resources))
            else:
                progressing(False)
                log.info("partition ready", extra={"partition": number, "seconds": time.monotonic() - started})
                return tasks

    async def _close(self) -> None:
        self._fetcher.close()
        self._step_fetchers.close()
        for task in self._tasks.values():
            task.close()
        for recovery in self._recoveries:
            recovery.cancel()
        self._tasks, self.steps = {}, []
        try:
            await asyncio.gather(*self._recoveries, return_exceptions=True)
        finally:
            self._resources.table.unload()  # Memory may be ahead of Kafka.
            self._resources.steps.unload()
            await self.committer.close()
