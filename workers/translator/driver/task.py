"""A task runs one partition number: fetch, hand to the agent, commit. After any failure it starts again from Kafka."""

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
    connection: Mapping[str, Any]
    destinations: Destinations
    table: PartitionTable
    metrics: Metrics
    deliver: Callable[[InputBatch], Awaitable[None]]
    in_group: asyncio.Event


class PartitionTask:
    """Every run goes: fence the last writer, load the state, read the offsets, then commit under the same epoch.

    If anyone else takes the partition at any point after the fence, the epoch moves and this task commits nothing
    more. So correctness never depends on what the worker believes about the consumer group.
    """

    def __init__(self, number: int, inputs: list[Partition], resources: WorkerResources) -> None:
        self.number = number
        self.inputs = inputs
        self.live = False
        self.recovering = False  # loading state, and getting on with it
        self._resources = resources
        self._failures = 0
        self._commit: asyncio.Task[None] | None = None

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
        config, table = self._resources.config, self._resources.table
        outbox = Outbox(self._resources.destinations, config.kafka.compression_type)
        writer = TransactionalWriter(cluster, f"{config.transactional_id_prefix}{self.number}", config.group_id)
        try:
            started = time.monotonic()
            await outbox.destinations.refresh(cluster)
            await writer.fence(config.kafka.transaction_timeout_ms)
            await table.recover(cluster, self.number, self.inputs, outbox, self._set_recovering)
            self.recovering = False
            reset = RESET_POLICIES[config.kafka.auto_offset_reset]
            positions = await cluster.starting_points(config.group_id, self.inputs, reset)
            if reset == LATEST:
                await writer.commit({}, positions)  # or the next owner would skip to a later end
            self.live = True
            log.info("partition ready", extra={"partition": self.number, "seconds": time.monotonic() - started})
            with contextlib.closing(Fetcher(cluster, positions)) as reader:
                await self._pump(reader, writer, outbox)
        finally:
            self.recovering = self.live = False
            for source in self.inputs:
                table.pop(source, None)  # memory may be ahead of Kafka
            await self._finish_commit()

    def _set_recovering(self, moving: bool) -> None:
        self.recovering = moving

    async def _pump(self, reader: Fetcher, writer: TransactionalWriter, outbox: Outbox) -> None:
        """Memory is bounded by bytes: one fetch is being translated while at most one transaction is on its way."""
        sent = {source: cursor.position for source, cursor in reader.cursors.items()}
        shown = dict.fromkeys(sent, 0.0)
        while True:
            for source, records in (await reader.fetch()).items():
                if records or time.monotonic() - shown[source] > _TICK_SECONDS:
                    shown[source] = time.monotonic()
                    batch = InputBatch(source, records, reader.cursors[source].silent_before)
                    await self._resources.deliver(batch)
                    await batch.handled
                    self._resources.table.checkpoint(source, outbox)
            offsets = {source: c.position for source, c in reader.cursors.items() if c.position != sent[source]}
            await self._await_commit()
            if not (offsets or outbox.filled):
                continue
            sent |= offsets
            self._commit = asyncio.create_task(self._transact(writer, outbox.take(), offsets))
            # On live traffic, what arrives during this commit makes one fetch and not many small ones.
            if not any(cursor.behind for cursor in reader.cursors.values()):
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
        metrics.committed(transaction.stats, time.monotonic() - started)
        for message, facts in transaction.warnings[:_WARNINGS_A_COMMIT]:
            log.warning(message, extra=facts)
        if unlogged := len(transaction.warnings[_WARNINGS_A_COMMIT:]):
            log.warning("more failures than are logged", extra={"partition": self.number, "count": unlogged})

    async def _await_commit(self) -> None:
        if self._commit:
            await asyncio.shield(self._commit)
            self._commit = None

    async def _finish_commit(self) -> None:
        """A transaction left open would hold up every reader of its topics until the next owner fences it."""
        commit, self._commit = self._commit, None
        if commit:
            with contextlib.suppress(Exception):
                async with asyncio.timeout(5):  # Python 3.11's wait_for can swallow the task's cancellation
                    await commit

    def _pause_after(self, error: Exception) -> float:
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
    if isinstance(error, WriteRefused):
        return error.reason
    if isinstance(error, _FENCED):
        return "fenced"
    if isinstance(error, errors.RequestTimedOutError):
        return "timeout"
    if isinstance(error, errors.TopicAuthorizationFailedError | errors.GroupAuthorizationFailedError):
        return "unauthorized"
    passing = isinstance(error, RequestUnanswered | errors.ConcurrentTransactions) or getattr(error, "retriable", False)
    return "unavailable" if passing else "other"
