"""Takes the place of Faust's consumer and producer: it keeps a commit loop running on the worker's partitions.

Faust starts the driver as a service, and calls `subscribe` as it would on its own consumer. The driver then
joins the group. The loop runs on through a rebalance, and takes any new partitions in. Only if the
worker loses a partition does it start a new loop, since the transaction under way may hold that partition's work.

The loop hands its records to `_deliver`, which wraps the whole batch in one Faust message. Faust routes that to the
agent like any other.
"""

import asyncio
import logging
from collections.abc import Collection, Coroutine
from typing import Any

from faust.types import TP, Message
from mode import Service

from milena.topics.config import Config
from milena.topics.kafka.records import Partition
from milena.topics.kafka.security import connection_options
from milena.topics.kafka.transactional import Generation
from milena.workers.monitoring.metrics import Metrics
from milena.workers.steps.event_table import EventTable
from milena.workers.translator.driver.commit_loop import CommitLoop
from milena.workers.translator.driver.failures import pause_after
from milena.workers.translator.driver.faust_table import FAUST_LOG
from milena.workers.translator.driver.helper_pool import HelperPool
from milena.workers.translator.driver.input_batch import InputBatch
from milena.workers.translator.driver.membership import Assignment, Membership
from milena.workers.translator.driver.pacing import Pacing
from milena.workers.translator.driver.preflight import destinations_for
from milena.workers.translator.driver.resources import WorkerResources
from milena.workers.translator.driver.stored_bodies import WorkerBodies
from milena.workers.translator.driver.watchdog import Watchdog
from milena.workers.translator.steps.resources import Steps
from milena.workers.translator.steps.task import StepTask
from milena.workers.translator.stream_states import StreamStates
from milena.workers.translator.translator_cache import Translators

_CLOSING_SECONDS = 6

log = logging.getLogger(__name__)


class Driver(Service):
    logger = FAUST_LOG

    def __init__(self, app: Any, config: Config, table: StreamStates, events: EventTable, metrics: Metrics) -> None:
        super().__init__(beacon=app.beacon)
        self.app = app
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._assignment: Assignment = {}
        self._generation = Generation(-1, "")
        self._in_group = asyncio.Event()  # clear during a rebalance, when no new loop may start and fence another
        self._commit_loop: CommitLoop | None = None
        self._running: asyncio.Task[None] | None = None  # runs one loop after another
        self._background: list[asyncio.Task[None]] = []
        self._reassigning = asyncio.Lock()
        translators, helpers = Translators(config), HelperPool(config)
        self._resources = WorkerResources(
            config,
            connection_options(config.kafka),
            destinations_for(config),
            table,
            translators,
            Steps(config, events, translators),
            helpers,
            WorkerBodies(config, helpers),
            Pacing(config.kafka.transaction_timeout_ms / 1000),
            metrics,
            self._deliver,
        )
        self.watchdog = Watchdog(self._resources, self._watched, self._is_busy_with)

    @property
    def ready(self) -> bool:
        recovered = self._commit_loop.ready if self._commit_loop else not self._assignment
        return self._in_group.is_set() and recovered and self.watchdog.reachable and not self.should_stop

    @property
    def step_tasks(self) -> list[StepTask]:
        return self._commit_loop.steps if self._commit_loop else []

    @property
    def may_lack_a_route(self) -> bool:
        return self._commit_loop is not None and self._commit_loop.may_lack_a_route

    async def on_stop(self) -> None:
        """Commit what is under way, and only then leave the group."""
        async with self._reassigning:
            await self._stop_running()
        self._resources.helpers.stop()
        await self._resources.steps.decoder.close()
        for job in self._background:
            job.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)

    # What Faust's conductor, streams and table manager ask of a consumer.

    unacked = _unacked_messages = set[Message]()  # noqa: RUF012 - never filled, since no input is acked

    async def subscribe(self, topics: Collection[str]) -> None:
        self._background.append(self._spawn(self._join(set(topics))))

    def assignment(self) -> set[TP]:
        return {TP(*partition) for partition in self._owned()}

    def pause_partitions(self, partitions: object) -> None:
        """The loop fetches only after the agent has handled its last batch, so there is never anything to pause."""

    on_buffer_full = on_buffer_drop = pause_partitions

    async def _join(self, topics: set[str]) -> None:
        config, connection = self._resources.config, self._resources.connection
        self._background.append(self._spawn(self.watchdog.run()))
        await self._resources.bodies.open()
        await Membership(config, connection, self.app.assignor, self._on_revoked, self._on_assigned).run(topics)

    def _owned(self) -> list[Partition]:
        return [partition for inputs in self._assignment.values() for partition in inputs]

    def _watched(self) -> list[Partition]:
        return self._owned() + (self._commit_loop.step_inputs() if self._commit_loop else [])

    def _is_busy_with(self, partition: Partition) -> bool:
        return self._commit_loop is not None and self._commit_loop.is_busy_with(partition)

    def _on_revoked(self) -> None:
        """The loop keeps running through a rebalance: the group refuses its commits once partitions may have moved."""
        self._in_group.clear()

    async def _on_assigned(self, assignment: Assignment, generation: Generation) -> None:
        async with self._reassigning:
            if self.should_stop:
                return
            # If this worker missed a generation, another may have had its partitions in the meantime.
            loop = self._commit_loop if generation.follows(self._generation) else None
            if not (loop and loop.extend(assignment, generation)):
                await self._stop_running()
            self._assignment, self._generation = assignment, generation
            await self.app.topics.on_partitions_assigned(self.assignment())
            self._in_group.set()
            if assignment and not self._running:
                self._running = self._spawn(self._run_loops())
        self._resources.metrics.rebalanced()
        log.info("partitions assigned", extra={"partitions": sorted(assignment)})

    async def _run_loops(self) -> None:
        """Runs until cancelled. Raises only SetupError, for what no retry can mend."""
        failures = 0  # since the last commit
        while True:
            await self._in_group.wait()
            loop = self._commit_loop = CommitLoop(self._assignment, self._generation, self._resources)
            try:
                await loop.run()
            except Exception as error:
                failures = 1 if loop.committer.commits else failures + 1
                pause = pause_after(error, failures, sorted(self._assignment), self._resources)
            finally:
                self._commit_loop = None
            await asyncio.sleep(pause)

    async def _stop_running(self) -> None:
        running, self._running = self._running, None
        while running and not running.done():
            running.cancel()
            # A loop that fails while it closes raises that error in place of the cancellation, and starts again.
            await asyncio.wait([running], timeout=_CLOSING_SECONDS)

    async def _deliver(self, batch: InputBatch[Any]) -> None:
        topic, number = batch.slices[0].partition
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
