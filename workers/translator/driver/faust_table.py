"""A Faust table whose changelog is written inside the tasks' transactions, and recovered one partition at a time.

Faust would write a changelog record at every assignment to the table, and stop all partitions to recover any. Here a
value is changed in place, and asked for its changes once before each commit.

All inputs share one changelog topic. The state of an input's partition N lies in the changelog's partition N, under
keys that start with the input's name. What follows that prefix, and the values, are the translator's own business.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any, Protocol

import faust
from faust.tables import TableManager

from milena.topics.kafka.internals.cluster import EARLIEST, LATEST, READ_UNCOMMITTED, Cluster, Partition
from milena.topics.kafka.internals.fetcher import Fetcher
from milena.topics.provision.plan import CHANGELOG_RECORD_BYTES
from milena.workers.translator.driver.outbox import Outbox

# A service logs under its subclass's module by default, and Faust's words would then be trusted as Milena's own.
FAUST_LOG = logging.getLogger("faust")

_SEPARATOR = b"\0"  # between the input topic's name and the rest of a changelog key


class PartitionState(Protocol):
    """The table's value for one input partition. It is changed in place, and asked for its changes at each commit."""

    def changes(self, room: int) -> Iterable[tuple[bytes, bytes | None]]:
        """Entries to set, or to delete (None). No key and value together may exceed `room` bytes."""


Restore = Callable[[Partition, Mapping[bytes, bytes], Outbox], PartitionState]


class PartitionTable(faust.Table[Partition, Any]):
    """Maps each input partition that this worker owns to its `PartitionState`."""

    logger = FAUST_LOG
    restore: Restore

    def on_key_set(self, key: Partition, value: PartitionState) -> None:
        """Faust would send a changelog record here. `checkpoint` does it, once a transaction."""

    def on_key_del(self, key: Partition) -> None:
        """A partition that moves to another worker leaves its state in the changelog."""

    async def recover(
        self,
        cluster: Cluster,
        number: int,
        inputs: Iterable[Partition],
        outbox: Outbox,
        progressing: Callable[[bool], None],
    ) -> None:
        """Load the state of these inputs. The partition's last writer must be fenced by now.

        `progressing` hears whether the load makes progress, or waits for a transaction that the fence did not end.
        """
        latest = await _read_changelog(cluster, Partition(self.changelog_topic_name, number), progressing)
        progressing(True)
        for source in inputs:
            prefix = source.topic.encode() + _SEPARATOR
            entries = {key[len(prefix) :]: value for key, value in latest.items() if key.startswith(prefix)}
            # In a thread, because many thousands of streams take seconds, and heartbeats must go on.
            self[source] = await asyncio.to_thread(self.restore, source, entries, outbox)

    def checkpoint(self, source: Partition, outbox: Outbox) -> None:
        """Add what changed since the last checkpoint to the outbox's transaction."""
        topic = self.changelog_topic_name
        prefix = source.topic.encode() + _SEPARATOR
        # Streams' heads are nearly alike, and shrink up to tenfold. No other client has to read this topic.
        add = outbox.appender(topic, source.partition, "zstd").add
        room = min(outbox.destinations.room(topic), CHANGELOG_RECORD_BYTES)
        for key, value in self[source].changes(room - len(prefix)):
            add(prefix + key, value, [])


class Tables(TableManager):
    """Faust's table manager without its recovery service, which stops every partition to recover any."""

    logger = FAUST_LOG

    async def on_start(self) -> None:
        await self._update_channels()

    async def on_stop(self) -> None:
        table: Any
        for table in self.values():
            await table.stop()


async def _read_changelog(
    cluster: Cluster, changelog: Partition, progressing: Callable[[bool], None]
) -> dict[bytes, bytes]:
    """The last value of each key that has not been deleted, in the order of their last writes."""
    # The very end, and not the stable one: committed state may lie beyond a transaction that is still open.
    end = (await cluster.offsets([changelog], LATEST, READ_UNCOMMITTED))[changelog]
    start = await cluster.offsets([changelog], EARLIEST)
    latest: dict[bytes, bytes] = {}
    with closing(Fetcher(cluster, start)) as fetcher:
        cursor = fetcher.cursors[changelog]
        while cursor.position < end:
            progressing(not cursor.held_up)
            fetched = await fetcher.fetch()
            for record in fetched.get(changelog, ()):
                key = record.key or b""
                latest.pop(key, None)  # so that a key that is written again moves to the end
                if record.value is not None:
                    latest[key] = record.value
    return latest
