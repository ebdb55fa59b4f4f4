"""A task runs one partition number of every input topic, as a task of Kafka Streams does.

It has its own connections and its own transactional id, `<group>-<number>`. It recovers once (`_recover`), and then
goes round a loop (`_process`): fetch records, have the agent translate them, and commit the output, the changed state
and the new offsets in one transaction. Those three are in Kafka together or not at all, which is what makes the worker
exactly-once.

There is one way to deal with failure. Whatever goes wrong, the task throws away all that it holds in memory and
recovers again from its last commit. Nothing is ever rolled back by hand.

Correctness does not depend on what the worker believes about the consumer group. A task fences its transactional id
before it reads anything, and commits under the epoch that it got then. If another worker takes the partition at any
later time, the epoch moves on, and the brokers refuse this task's commits.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from aiokafka import errors

from milena.topics.config import Config
from milena.topics.exceptions import SetupError
from milena.topics.kafka.internals.cluster import EARLIEST, LATEST, Cluster, Partition
from milena.topics.kafka.internals.fetcher import Fetcher
from milena.topics.kafka.internals.transactions import RequestUnanswered, TransactionalWriter, WriteRefused
from milena.workers.monitoring.metrics import Metrics
from milena.workers.translator.driver.faust_table import PartitionTable
from milena.workers.translator.driver.input_batch import InputBatch
from milena.workers.translator.driver.outbox import Destinations, Outbox, PendingTransaction

RESET_POLICIES = {"earliest": EARLIEST, "latest": LATEST}

_TICK_SECONDS = 0.25  # how often the agent is shown a partition with nothing new, so that it can time streams out
_LONGEST_BACKOFF = 2.0
_WARNINGS_A_COMMIT = 20
_FENCED = (errors.InvalidProducerEpoch, errors.InvalidProducerIdMapping)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerResources:
    """What all the tasks of a worker share."""

    config: Config
    connection: Mapping[str, Any]  # aiokafka's connection options
    destinations: Destinations
    table: PartitionTable
    metrics: Metrics
    deliver: Callable[[InputBatch], Awaitable[None]]  # hands a batch to the Faust agent
    in_group: asyncio.Event  # clear during a rebalance, when no task may start and fence another


class PartitionTask:
    """`number` is the partition number, and `inputs` are the input topics' partitions that have it."""

    def __init__(self, number: int, inputs: list[Partition], resources: WorkerResources) -> None:
        self.number = number
        self.inputs = inputs
        self.live = False  # recovered, and translating
        self.recovering = False  # loading state, and making progress with it
        self._resources = resources
        self._failures = 0  # since the last commit
        self._commit: asyncio.Task[None] | None = None  # the transaction that is on its way

    async def run(self) -> None:
        """Runs until cancelled. Raises only SetupError, for what no retry can mend."""
        while True:
            await self._resources.in_group.wait()
            try:
                topics = [*self._resources.destinations.topics, *self._resources.config.inputs]
                async with Cluster(self._resources.connection, topics) as cluster:
                    await self._serve(cluster)
            except SetupError:
                raise
            except Exception as error:
                await asyncio.sleep(self._pause_after(error))

    async def _serve(self, cluster: Cluster) -> None:
        config = self._resources.config
        outbox = Outbox(self._resources.destinations, config.kafka.compression_type)
        writer = TransactionalWriter(cluster, f"{config.transactional_id_prefix}{self.number}", config.group_id)
        try:
            started = time.monotonic()
            positions = await self._recover(cluster, writer, outbox)
            self.live = True
            log.info("partition ready", extra={"partition": self.number, "seconds": time.monotonic() - started})
            with contextlib.closing(Fetcher(cluster, positions)) as fetcher:
                await self._process(fetcher, writer, outbox)
        finally:
            self.recovering = self.live = False
            for source in self.inputs:
                self._resources.table.pop(source, None)  # memory may be ahead of Kafka
            await self._finish_commit()

    async def _recover(self, cluster: Cluster, writer: TransactionalWriter, outbox: Outbox) -> dict[Partition, int]:
        """Take the partition over, and give the offsets to go on from."""
        config = self._resources.config
        # 1. Learn the outputs' partitions and size limits. Restoring a stream needs them.
        await outbox.destinations.refresh(cluster)
        # 2. Fence the last owner, which also ends its open transaction. Until then it could still commit, and the
        #    state and the offsets that are read next might be from different commits.
        await writer.fence(config.kafka.transaction_timeout_ms)
        # 3. Load the streams' state from the changelog.
        await self._resources.table.recover(cluster, self.number, self.inputs, outbox, self._set_recovering)
        self.recovering = False
        # 4. Read the offsets that were committed with that state.
        reset = RESET_POLICIES[config.kafka.auto_offset_reset]
        positions = await cluster.starting_points(config.group_id, self.inputs, reset)
        # 5. A group that starts at the end commits that place at once, or the next owner would skip to a later end.
        if reset == LATEST:
            await writer.commit({}, positions)
        return positions

    def _set_recovering(self, progressing: bool) -> None:
        self.recovering = progressing

    async def _process(self, fetcher: Fetcher, writer: TransactionalWriter, outbox: Outbox) -> None:
        """Memory is bounded by bytes: one fetch is being translated while at most one transaction is on its way."""
        cursors = fetcher.cursors
        sent = {source: cursor.position for source, cursor in cursors.items()}  # the offsets last given to a commit
        delivered_at = dict.fromkeys(cursors, 0.0)
        while True:
            # 1. Fetch, and have the agent translate. Its output lands in the outbox.
            for source, records in (await fetcher.fetch()).items():
                tick_is_due = time.monotonic() - delivered_at[source] > _TICK_SECONDS
                if not (records or tick_is_due):
                    continue
                delivered_at[source] = time.monotonic()
                batch = InputBatch(source, records, cursors[source].silent_before)
                await self._resources.deliver(batch)
                await batch.handled
                # 2. Add the state that changed. Saved after the whole batch, it reflects exactly the new offset.
                self._resources.table.checkpoint(source, outbox)

            # 3. Take the offsets that moved. One can move with no record, past another producer's transaction marker.
            offsets = {source: cursor.position for source, cursor in cursors.items() if cursor.position != sent[source]}

            # 4. Wait for the previous transaction. A writer has only one at a time, and if that one failed, this work
            #    was built on state that never reached Kafka, and must be dropped with it.
            await self._await_commit()
            if not (offsets or outbox.filled):
                continue

            # 5. Commit output, state and offsets together, in the background.
            sent |= offsets
            self._commit = asyncio.create_task(self._transact(writer, outbox.take(), offsets))

            # 6. On a backlog, go straight on to the next fetch. On live traffic, wait: what arrives during this commit
            #    then makes one fetch and not many small ones.
            has_backlog = any(cursor.behind for cursor in cursors.values())
            if not has_backlog:
                await self._await_commit()

    async def _transact(
        self, writer: TransactionalWriter, transaction: PendingTransaction, offsets: dict[Partition, int]
    ) -> None:
        metrics = self._resources.metrics
        started = time.monotonic()
        try:
            await writer.commit(transaction.batches, offsets)
        except Exception as error:
            metrics.aborted()
            metrics.produce_error(_reason(error))
            raise
        self._failures = 0
        # Only now has the work happened, so only now is it counted and logged.
        metrics.committed(transaction.stats, time.monotonic() - started)
        for message, facts in transaction.warnings[:_WARNINGS_A_COMMIT]:
            log.warning(message, extra=facts)
        unlogged = len(transaction.warnings) - _WARNINGS_A_COMMIT
        if unlogged > 0:
            log.warning("more failures than are logged", extra={"partition": self.number, "count": unlogged})

    async def _await_commit(self) -> None:
        if self._commit:
            await asyncio.shield(self._commit)  # If this task is cancelled, `_finish_commit` still waits for it.
            self._commit = None

    async def _finish_commit(self) -> None:
        """A transaction left open would hold up every reader of its topics until the next owner fences it."""
        commit, self._commit = self._commit, None
        if commit:
            with contextlib.suppress(Exception):
                async with asyncio.timeout(5):  # Python 3.11's wait_for can swallow the task's cancellation
                    await commit

    def _pause_after(self, error: Exception) -> float:
        """Log a failure, and give the seconds to wait before recovering. Raises SetupError if that could not help."""
        config = self._resources.config
        if isinstance(error, errors.TransactionalIdAuthorizationFailed):
            raise SetupError(
                f"Kafka denies Write on the transactional ids that start with {config.transactional_id_prefix!r}. "
                "`milena topics` prints the ACLs that a worker needs."
            )
        if isinstance(error, errors.InvalidTransactionTimeout):
            raise SetupError("transaction.timeout.ms is above the brokers' transaction.max.timeout.ms")
        self._failures += 1
        facts: dict[str, object] = {"partition": self.number, "reason": _reason(error), "error": error}
        if isinstance(error, WriteRefused):
            facts["topic"] = error.topic
            # Records for a closed output become dead letters. The worker's own topics have no such way out.
            if error.size or error.topic in config.outputs.values():
                self._resources.destinations.note_refusal(error.topic, error.size)
        expected = isinstance(error, errors.KafkaError | WriteRefused | RequestUnanswered)
        log.warning("partition restarts from its last commit", extra=facts, exc_info=not expected)
        if isinstance(error, _FENCED):
            # Most likely the partition has moved. Let a heartbeat say so, rather than fence its new owner.
            return 2 * config.kafka.heartbeat_interval_ms / 1000
        return min(0.1 * self._failures, _LONGEST_BACKOFF)


def _reason(error: Exception) -> str:
    """The `reason` label of milena_produce_errors_total."""
    if isinstance(error, WriteRefused):
        return error.reason
    if isinstance(error, _FENCED):
        return "fenced"
    if isinstance(error, errors.RequestTimedOutError):
        return "timeout"
    if isinstance(error, errors.TopicAuthorizationFailedError | errors.GroupAuthorizationFailedError):
        return "unauthorized"
    temporary = isinstance(error, RequestUnanswered | errors.ConcurrentTransactions) or getattr(
        error, "retriable", False
    )
    return "unavailable" if temporary else "other"
