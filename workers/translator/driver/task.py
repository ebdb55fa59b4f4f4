"""A lane runs one partition number: fetch, hand to the agent, commit. After any failure it starts again from Kafka."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from aiokafka import errors

from milena.topics.config.model import Config
from milena.topics.exceptions import SetupError
from milena.topics.kafka.internals.cluster import EARLIEST, LATEST, Cluster, Partition
from milena.topics.kafka.internals.fetcher import FETCH_BYTES, Reader
from milena.topics.kafka.internals.record_batches import Record
from milena.topics.kafka.internals.transactions import Refused, TransactionalWriter, Unanswered
from milena.workers.monitoring.metrics import Metrics
from milena.workers.translator.driver.faust_table import PartitionTable
from milena.workers.translator.driver.outbox import Destinations, Outbox, Parcel

RESET_POLICIES = {"earliest": EARLIEST, "latest": LATEST}

_TICK_SECONDS = 0.25  # how often the agent is shown a partition with nothing new, so that it can time streams out
_HEAVY_RECORDS = 10_000
_LONGEST_BACKOFF = 2.0
_WARNINGS_A_COMMIT = 20
_FENCED = (errors.InvalidProducerEpoch, errors.InvalidProducerIdMapping)

log = logging.getLogger(__name__)


class Batch:
    """One Faust event: the next records of one partition. The agent handles it inside `with batch:`."""

    def __init__(self, source: Partition, records: list[Record], silent_before: Callable[[float], float]) -> None:
        self.source = source
        self.records = records
        self.silent_before = silent_before
        self.handled: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def heavy(self) -> bool:
        """Whether it could hold up the event loop for seconds: a huge record, or a fetch that was well compressed."""
        records = self.records
        return len(records) > _HEAVY_RECORDS or sum([len(record.value or b"") for record in records]) > FETCH_BYTES

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> bool:
        """A failure goes to the lane, which must drop its state, and the agent lives on."""
        self.records = []  # Faust holds on to its last event
        if not self.handled.done():
            if error is None:
                self.handled.set_result(None)
            else:
                self.handled.set_exception(error)
        return isinstance(error, Exception)


@dataclass(frozen=True)
class Surroundings:
    """What all the lanes of a worker share."""

    config: Config
    connection: Mapping[str, Any]
    destinations: Destinations
    table: PartitionTable
    metrics: Metrics
    deliver: Callable[[Batch], Awaitable[None]]
    in_group: asyncio.Event


class Lane:
    """Every run goes: fence the last writer, load the state, read the offsets, then commit under the same epoch.

    If anyone else takes the partition at any point after the fence, the epoch moves and this lane commits nothing
    more. So correctness never depends on what the worker believes about the consumer group.
    """

    def __init__(self, number: int, inputs: list[Partition], around: Surroundings) -> None:
        self.number = number
        self.inputs = inputs
        self.live = False
        self.recovering = False  # loading state, and getting on with it
        self._around = around
        self._failures = 0
        self._commit: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Runs until cancelled. Raises only SetupError, for what no retry can mend."""
        while True:
            await self._around.in_group.wait()
            try:
                topics = [*self._around.destinations.topics, *self._around.config.inputs]
                async with Cluster(self._around.connection, topics) as cluster:
                    await self._serve(cluster)
            except SetupError:
                raise
            except Exception as error:
                await asyncio.sleep(self._pause_after(error))

    async def _serve(self, cluster: Cluster) -> None:
        config, table = self._around.config, self._around.table
        outbox = Outbox(self._around.destinations, config.kafka.compression_type)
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
            with contextlib.closing(Reader(cluster, positions)) as reader:
                await self._pump(reader, writer, outbox)
        finally:
            self.recovering = self.live = False
            for source in self.inputs:
                table.pop(source, None)  # memory may be ahead of Kafka
            await self._finish_commit()

    def _set_recovering(self, moving: bool) -> None:
        self.recovering = moving

    async def _pump(self, reader: Reader, writer: TransactionalWriter, outbox: Outbox) -> None:
        """Memory is bounded by bytes: one fetch is being translated while at most one transaction is on its way."""
        sent = {source: cursor.position for source, cursor in reader.cursors.items()}
        shown = dict.fromkeys(sent, 0.0)
        while True:
            for source, records in (await reader.fetch()).items():
                if records or time.monotonic() - shown[source] > _TICK_SECONDS:
                    shown[source] = time.monotonic()
                    batch = Batch(source, records, reader.cursors[source].silent_before)
                    await self._around.deliver(batch)
                    await batch.handled
                    self._around.table.checkpoint(source, outbox)
            offsets = {source: c.position for source, c in reader.cursors.items() if c.position != sent[source]}
            await self._await_commit()
            if not (offsets or outbox.filled):
                continue
            sent |= offsets
            self._commit = asyncio.create_task(self._transact(writer, outbox.take(), offsets))
            # On live traffic, what arrives during this commit makes one fetch and not many small ones.
            if not any(cursor.behind for cursor in reader.cursors.values()):
                await self._await_commit()

    async def _transact(self, writer: TransactionalWriter, parcel: Parcel, offsets: dict[Partition, int]) -> None:
        metrics = self._around.metrics
        started = time.monotonic()
        try:
            await writer.commit(parcel.batches, offsets)
        except Exception as error:
            metrics.aborted()
            metrics.produce_error(_reason(error))
            raise
        self._failures = 0
        metrics.committed(parcel.tally, time.monotonic() - started)
        for message, facts in parcel.warnings[:_WARNINGS_A_COMMIT]:
            log.warning(message, extra=facts)
        if unlogged := len(parcel.warnings[_WARNINGS_A_COMMIT:]):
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
                async with asyncio.timeout(5):  # Python 3.11's wait_for can swallow the lane's cancellation
                    await commit

    def _pause_after(self, error: Exception) -> float:
        config = self._around.config
        if isinstance(error, errors.TransactionalIdAuthorizationFailed):
            raise SetupError(
                f"Kafka denies Write on the transactional ids that start with {config.transactional_id_prefix!r}. "
                "`milena topics` prints the ACLs that a worker needs."
            )
        if isinstance(error, errors.InvalidTransactionTimeout):
            raise SetupError("transaction.timeout.ms is above the brokers' transaction.max.timeout.ms")
        self._failures += 1
        facts: dict[str, object] = {"partition": self.number, "reason": _reason(error), "error": error}
        if isinstance(error, Refused):
            facts["topic"] = error.topic
            # Records for a closed output become dead letters. The worker's own topics have no such way out.
            if error.size or error.topic in config.outputs.values():
                self._around.destinations.note_refusal(error.topic, error.size)
        expected = isinstance(error, errors.KafkaError | Refused | Unanswered)
        log.warning("partition restarts from its last commit", extra=facts, exc_info=not expected)
        if isinstance(error, _FENCED):
            # Most likely the partition has moved. Let a heartbeat say so, rather than fence its new owner.
            return 2 * config.kafka.heartbeat_interval_ms / 1000
        return min(0.1 * self._failures, _LONGEST_BACKOFF)


def _reason(error: Exception) -> str:
    if isinstance(error, Refused):
        return error.reason
    if isinstance(error, _FENCED):
        return "fenced"
    if isinstance(error, errors.RequestTimedOutError):
        return "timeout"
    if isinstance(error, errors.TopicAuthorizationFailedError | errors.GroupAuthorizationFailedError):
        return "unauthorized"
    passing = isinstance(error, Unanswered | errors.ConcurrentTransactions) or getattr(error, "retriable", False)
    return "unavailable" if passing else "other"
