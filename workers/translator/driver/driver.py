"""Takes the place of Faust's consumer and producer: it runs a task for each partition number that the group assigns.

Faust starts the driver as a service, and calls `subscribe` as it would on its own consumer. The driver then waits for
the cluster and joins the group. At each rebalance it stops the tasks that have moved away and starts the new ones. The
others run on undisturbed.

A task hands its records to `_deliver`, which wraps the whole batch in one Faust message. Faust routes that to the agent
like any other.
"""

import asyncio
import logging
from collections.abc import Collection, Coroutine
from typing import Any

from faust.types import TP, Message
from mode import Service

from milena.topics.config import Config
from milena.topics.kafka.security import connection_options
from milena.workers.monitoring.metrics import Metrics
from milena.workers.translator.driver.faust_table import FAUST_LOG, PartitionTable
from milena.workers.translator.driver.input_batch import InputBatch
from milena.workers.translator.driver.membership import Assignment, Membership
from milena.workers.translator.driver.outbox import Destinations
from milena.workers.translator.driver.preflight import await_cluster, written_topics
from milena.workers.translator.driver.task import PartitionTask, WorkerResources
from milena.workers.translator.driver.watchdog import Watchdog

log = logging.getLogger(__name__)


class Driver(Service):
    logger = FAUST_LOG

    def __init__(self, app: Any, config: Config, table: PartitionTable, metrics: Metrics) -> None:
        super().__init__(beacon=app.beacon)
        self.app = app
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._partition_tasks: dict[int, PartitionTask] = {}
        self._running: dict[int, asyncio.Task[None]] = {}
        self._background: list[asyncio.Task[None]] = []
        self._reassigning = asyncio.Lock()
        destinations = Destinations(written_topics(config), config.limits.message_bytes)
        connection = connection_options(config.kafka)
        self._resources = WorkerResources(
            config, connection, destinations, table, metrics, self._deliver, asyncio.Event()
        )
        self.watchdog = Watchdog(self._partition_tasks, self._resources)

    @property
    def ready(self) -> bool:
        recovered = all(task.live for task in self._partition_tasks.values())
        return self._resources.in_group.is_set() and recovered and self.watchdog.reachable and not self.should_stop

    async def on_stop(self) -> None:
        """Commit what is under way, and only then leave the group."""
        async with self._reassigning:
            await self._close_tasks(list(self._partition_tasks))
        for job in self._background:
            job.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)

    # What Faust's conductor, streams and table manager ask of a consumer.

    unacked = _unacked_messages = set[Message]()  # noqa: RUF012 - never filled, since no input is acked

    async def subscribe(self, topics: Collection[str]) -> None:
        self._background.append(self._spawn(self._join(set(topics))))

    def assignment(self) -> set[TP]:
        return {TP(*source) for task in self._partition_tasks.values() for source in task.inputs}

    def pause_partitions(self, partitions: object) -> None:
        """A task fetches only after the agent has handled its last batch, so there is never anything to pause."""

    on_buffer_full = on_buffer_drop = pause_partitions

    async def _join(self, topics: set[str]) -> None:
        config, connection = self._resources.config, self._resources.connection
        await await_cluster(config)
        self._background.append(self._spawn(self.watchdog.run()))
        await Membership(config, connection, self.app.assignor, self._on_revoked, self._on_assigned).run(topics)

    def _on_revoked(self) -> None:
        """Tasks keep running through a rebalance: most stay here, and the new owner fences any that moves."""
        self._resources.in_group.clear()

    async def _on_assigned(self, assigned: Assignment, unbroken: bool) -> None:
        async with self._reassigning:
            if self.should_stop:
                return
            outdated = []
            for number, task in self._partition_tasks.items():
                if not unbroken or task.inputs != assigned.get(number):
                    outdated.append(number)
            await self._close_tasks(outdated)
            for number in assigned.keys() - self._partition_tasks.keys():
                self._partition_tasks[number] = PartitionTask(number, assigned[number], self._resources)
                self._running[number] = self._spawn(self._partition_tasks[number].run())
            await self.app.topics.on_partitions_assigned(self.assignment())
            self._resources.in_group.set()
        self._resources.metrics.rebalanced()
        log.info("partitions assigned", extra={"partitions": sorted(assigned)})

    async def _close_tasks(self, numbers: list[int]) -> None:
        running = []
        for number in numbers:
            del self._partition_tasks[number]
            running.append(self._running.pop(number))
            running[-1].cancel()
        await asyncio.gather(*running, return_exceptions=True)

    async def _deliver(self, batch: InputBatch) -> None:
        topic, number = batch.source
        value: Any = batch  # Faust expects bytes here, and the inputs' schema passes anything on
        message = Message(topic, number, 0, 0.0, 0, None, None, value, None, 0, 0)
        message.generation_id = self.app.consumer_generation_id  # a stream skips a message of any other generation
        await self.app.topics.on_message(message)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` in the background. It mends what it can by itself, so if it fails, the worker ends."""

        def report(job: asyncio.Task[None]) -> None:
            if not job.cancelled() and (error := job.exception()) and not self.failure.done():
                self.failure.set_exception(error)

        job = asyncio.create_task(work)
        job.add_done_callback(report)
        return job
