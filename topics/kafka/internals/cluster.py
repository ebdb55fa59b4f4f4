"""A pool of connections to the brokers, and the look-ups that fetching and committing share.

Each request must go to one particular broker: a partition's leader, or the coordinator of a group or a transactional
id. Those roles move when a broker restarts, and a request then fails with an error that Kafka marks as retriable.
`with_retries` handles that in one place. It forgets where the roles were, asks again, and repeats the request. So the
function that it is given must look up its broker at every attempt.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from aiokafka import errors
from aiokafka.client import AIOKafkaClient, CoordinationType
from aiokafka.protocol.admin import DescribeConfigsRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from milena.topics.kafka.internals.admin import TOPIC_RESOURCE
from milena.topics.kafka.internals.offset_fetch import UNSTABLE_OFFSET_COMMIT, OffsetFetchRequest, UnstableOffsets

T = TypeVar("T")

EARLIEST, LATEST = -2, -1
READ_UNCOMMITTED, READ_COMMITTED = 0, 1
RETRY_SECONDS = 10.0  # long enough for a leader election; after that the caller starts afresh

_LONGEST_PAUSE = 0.25  # seconds


class Partition(NamedTuple):
    topic: str
    partition: int


def raise_for_code(code: int) -> None:
    """Raise the error that a response's code stands for."""
    if code == UNSTABLE_OFFSET_COMMIT:
        raise UnstableOffsets
    if code:
        raise errors.for_code(code)()


def by_topic(entries: Iterable[tuple[Partition, tuple[Any, ...]]]) -> list[tuple[str, list[tuple[Any, ...]]]]:
    """Nest per-partition fields as every Kafka request does."""
    topics = defaultdict(list)
    for (topic, number), fields in entries:
        topics[topic].append((number, *fields))
    return list(topics.items())


def numbers_by_topic(partitions: Iterable[Partition]) -> list[tuple[str, list[int]]]:
    topics = defaultdict(list)
    for topic, number in partitions:
        topics[topic].append(number)
    return list(topics.items())


def per_partition(topics: Iterable[tuple[Any, ...]]) -> list[tuple[Partition, list[Any]]]:
    """Flatten a response's per-partition fields."""
    flat = []
    for topic, partitions, *_ in topics:
        for number, *fields in partitions:
            flat.append((Partition(topic, number), fields))
    return flat


class Cluster(AIOKafkaClient):  # type: ignore[misc]
    """aiokafka's connection pool. Use it as an asynchronous context manager."""

    def __init__(self, connection: Mapping[str, Any], topics: Iterable[str], refresh_ms: int = 30_000) -> None:
        super().__init__(metadata_max_age_ms=refresh_ms, **connection)
        self.request_timeout_ms: int = connection["request_timeout_ms"]
        self._topics = set(topics)
        self._coordinators: dict[tuple[int, str], int] = {}

    async def __aenter__(self) -> "Cluster":
        try:
            await self.bootstrap()
            if not await self.force_metadata_update():
                raise errors.KafkaConnectionError
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self.close()

    async def close(self) -> None:
        # aiokafka's swallows its caller's cancellation, and a task that misses one holds up the rebalance for ever.
        await asyncio.shield(super().close())

    async def _metadata_update(self, metadata: Any, topics: Iterable[str]) -> bool:
        # aiokafka's own version lets the broker create any topic that it asks about.
        request = MetadataRequest(list(topics), allow_auto_topic_creation=False)
        nodes = [broker.nodeId for broker in self.cluster.brokers()]
        for node in random.sample(nodes, len(nodes)):
            try:
                response = await self.send(node, request)
            except errors.KafkaError:
                continue
            if response.brokers:
                metadata.update_metadata(response)
                return True
        return False

    async def refresh_metadata(self) -> None:
        await self.force_metadata_update()

    def partition_count(self, topic: str) -> int:
        """0 for a topic that is missing or hidden from this user."""
        return len(self.cluster.partitions_for_topic(topic) or ())

    def by_leader(self, partitions: Iterable[Partition]) -> dict[int, list[Partition]]:
        """The partitions, grouped by the id of the broker that leads them."""
        nodes = defaultdict(list)
        for partition in partitions:
            leader = self.cluster.leader_for_partition(partition)
            if leader is None or leader < 0:
                raise errors.LeaderNotAvailableError
            nodes[leader].append(partition)
        return nodes

    async def coordinator(self, kind: int, name: str) -> int:
        if (kind, name) not in self._coordinators:
            self._coordinators[kind, name] = await self.coordinator_lookup(kind, name)
        return self._coordinators[kind, name]

    async def with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` while it fails for a reason that passes, such as a leader that has moved."""
        deadline, pause = time.monotonic() + RETRY_SECONDS, 0.001
        while True:
            try:
                return await attempt()
            except errors.KafkaError as error:
                # The coordinator is still writing the last transaction's markers, which takes a millisecond or two.
                busy = isinstance(error, errors.ConcurrentTransactions)
                if not (busy or error.retriable) or time.monotonic() > deadline:
                    raise
                if not busy:
                    self._coordinators.clear()
                    await self.force_metadata_update()
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    async def offsets(
        self, partitions: Iterable[Partition], which: int, isolation: int = READ_COMMITTED
    ) -> dict[Partition, int]:
        """The EARLIEST or LATEST offset of each partition."""
        wanted = list(partitions)

        async def ask_leaders() -> dict[Partition, int]:
            found = {}
            for node, led in self.by_leader(wanted).items():
                request = OffsetRequest(-1, isolation, by_topic((partition, (which,)) for partition in led))
                for partition, (code, _, offset) in per_partition((await self.send(node, request)).topics):
                    raise_for_code(code)
                    found[partition] = offset
            return found

        return await self.with_retries(ask_leaders)

    async def committed(self, group: str, partitions: Iterable[Partition], stable: bool) -> dict[Partition, int]:
        """The group's offsets, for those partitions that have one. Unless `stable`, they may be out of date."""
        topics = numbers_by_topic(partitions)

        async def ask_coordinator() -> dict[Partition, int]:
            node = await self.coordinator(CoordinationType.GROUP, group)
            response = await self.send(node, OffsetFetchRequest(group, topics, stable))
            # aiokafka ignores this code, and so takes a coordinator that is still loading for one with no offsets.
            raise_for_code(response.error_code)
            found = {}
            for partition, (offset, _, _, code, _) in per_partition(response.topics):
                raise_for_code(code)
                if offset >= 0:
                    found[partition] = offset
            return found

        return await self.with_retries(ask_coordinator)

    async def starting_points(
        self, group: str, partitions: list[Partition], otherwise: int, stable: bool = True
    ) -> dict[Partition, int]:
        """The group's offsets, and the EARLIEST or LATEST one where it has none."""
        committed = await self.committed(group, partitions, stable)
        uncommitted = [partition for partition in partitions if partition not in committed]
        return committed | await self.offsets(uncommitted, otherwise)

    async def topic_settings(self, topics: Iterable[str], *names: str) -> dict[str, dict[str, str]]:
        """Some settings of each topic that this user may describe."""
        request = DescribeConfigsRequest([(TOPIC_RESOURCE, topic, list(names)) for topic in topics])
        response = await self.with_retries(lambda: self.send(self.get_random_node(), request))
        settings = {}
        for code, _, _, topic, entries in response.resources:
            if not code:
                settings[topic] = {name: value for name, value, *_ in entries}
        return settings
