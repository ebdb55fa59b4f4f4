"""Sends a worker's transactions, one at a time and in the background, and says when they have happened."""

import asyncio
import contextlib
import logging
import math
import time

from milena.topics.kafka.records import Partition
from milena.topics.kafka.transactional import (
    Generation,
    Offsets,
    PartitionsMoved,
    TransactionalWriter,
    TransactionTooSlow,
)
from milena.workers.translator.driver.failures import reason_for
from milena.workers.translator.driver.outbox import PendingTransaction
from milena.workers.translator.driver.resources import WorkerResources

_WARNINGS_A_COMMIT = 20
_LAST_COMMIT_SECONDS = 5
_THROTTLING_LOGGED_EVERY = 60  # seconds

log = logging.getLogger(__name__)


class Committer:
    def __init__(self, generation: Generation, resources: WorkerResources) -> None:
        self.committed: set[Partition] = set()  # the inputs that have been in a commit
        self.commits = 0
        self.last_seconds = 0.0  # that a commit took
        self._generation = generation
        self._closing = False
        self._new_generation = asyncio.Event()
        self._resources = resources
        self._commit: asyncio.Task[None] | None = None
        self._throttling_logged_at = -math.inf

    def continue_in(self, generation: Generation) -> None:
        """Only for a generation in which this worker has kept all of its partitions."""
        self._generation = generation
        self._new_generation.set()

    def start(self, writer: TransactionalWriter, transaction: PendingTransaction, offsets: Offsets, size: int) -> None:
        """`size` is that of the input, in bytes."""
        assert self._commit is None
        self._commit = asyncio.create_task(self._transact(writer, transaction, offsets, size))

    async def wait(self) -> None:
        """Raises what the transaction under way fails with."""
        if self._commit:
            await asyncio.shield(self._commit)  # If the caller is cancelled, `close` still waits for it.
            self._commit = None

    async def close(self) -> None:
        """A transaction left open would hold up every reader of its topics until the next owner fences it."""
        self._closing = True
        self._new_generation.set()
        commit, self._commit = self._commit, None
        if commit:
            with contextlib.suppress(Exception):
                async with asyncio.timeout(_LAST_COMMIT_SECONDS):  # Python 3.11's wait_for can swallow a cancellation.
                    await commit

    async def _generation_after(self, refused: Generation | None) -> Generation:
        """A rebalance may end in the middle of a transaction, which then goes on if no partition has left."""
        while self._generation == refused:
            if self._closing:
                raise PartitionsMoved
            self._new_generation.clear()
            await self._new_generation.wait()
        return self._generation

    async def _transact(
        self, writer: TransactionalWriter, transaction: PendingTransaction, offsets: Offsets, size: int
    ) -> None:
        metrics, pacing = self._resources.metrics, self._resources.pacing
        if transaction.bodies:
            await self._resources.bodies.store_for_commit(transaction)
        if pacing.throttled_for:
            await asyncio.sleep(pacing.throttled_for)  # Waiting inside the transaction would hold up its readers.
        started = time.monotonic()
        try:
            await writer.commit(transaction.batches, offsets, self._generation_after)
        except Exception as error:
            if isinstance(error, TransactionTooSlow):
                pacing.timed_out(size)
            metrics.aborted()
            metrics.produce_error(reason_for(error))
            raise
        finally:
            self._note_throttling(writer.throttled_for)
        seconds = time.monotonic() - started
        pacing.committed(size, seconds)
        self.committed.update(offsets)
        self.commits += 1
        self.last_seconds = seconds
        for act in transaction.on_commit:
            act()
        # Only now has the work happened, so only now is it counted and logged.
        metrics.committed(transaction.stats, seconds)
        for message, facts in transaction.warnings[:_WARNINGS_A_COMMIT]:
            log.warning(message, extra=facts)
        if (unlogged := len(transaction.warnings) - _WARNINGS_A_COMMIT) > 0:
            log.warning("more failures than are logged", extra={"count": unlogged})

    def _note_throttling(self, seconds: float) -> None:
        if not seconds:
            return
        self._resources.pacing.note_throttling(seconds)
        self._resources.metrics.throttled(seconds)
        if time.monotonic() > self._throttling_logged_at + _THROTTLING_LOGGED_EVERY:
            self._throttling_logged_at = time.monotonic()
            log.warning("a quota throttles this worker's writes", extra={"seconds": seconds})
