"""Membership of the consumer group, which decides only who runs which task. The tasks do all the fetching."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from aiokafka import ConsumerRebalanceListener, errors
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.consumer.subscription_state import SubscriptionState

from milena.topics.config import Config
from milena.topics.exceptions import SetupError
from milena.topics.kafka.internals.cluster import Cluster, Partition

Assignment = dict[int, list[Partition]]

_NEVER_MS = 10**15
_REFRESH_MS = 5000  # how soon new partitions start a rebalance

log = logging.getLogger(__name__)


class Membership(ConsumerRebalanceListener):  # type: ignore[misc]
    """Calls `on_assigned(tasks, unbroken)`. `unbroken` says that nobody else can have held a task that stays."""

    def __init__(
        self,
        config: Config,
        connection: Mapping[str, Any],
        assignor: Any,
        on_revoked: Callable[[], None],
        on_assigned: Callable[[Assignment, bool], Awaitable[None]],
    ) -> None:
        self._config = config
        self._connection = connection
        self._assignor = assignor
        self._on_revoked = on_revoked
        self._on_assigned = on_assigned
        self._generation = -1
        self._cluster: Cluster
        self._coordinator: Any

    async def run(self, topics: Collection[str]) -> None:
        """Stays in the group until cancelled, and then leaves it."""
        while True:
            try:
                async with Cluster(self._connection, topics, _REFRESH_MS) as self._cluster:
                    await self._stay(topics)
            except errors.GroupAuthorizationFailedError:
                raise SetupError(
                    f"Kafka denies Read on the group {self._config.group_id!r}. "
                    "`milena topics` prints the ACLs that a worker needs."
                ) from None
            except errors.InvalidSessionTimeoutError:
                raise SetupError("session.timeout.ms is outside the range that the brokers allow") from None
            except errors.InconsistentGroupProtocolError:
                raise SetupError(f"another program uses the group {self._config.group_id!r}; choose --group") from None
            except errors.KafkaError as error:
                log.warning("joining the group again", extra={"error": error})
                self._on_revoked()
                await asyncio.sleep(1)

    async def _stay(self, topics: Collection[str]) -> None:
        kafka = self._config.kafka
        subscription = SubscriptionState()
        subscription.subscribe(set(topics), listener=self)
        self._coordinator = GroupCoordinator(
            self._cluster,
            subscription,
            group_id=self._config.group_id,
            session_timeout_ms=kafka.session_timeout_ms,
            heartbeat_interval_ms=kafka.heartbeat_interval_ms,
            rebalance_timeout_ms=kafka.session_timeout_ms,
            retry_backoff_ms=250,
            enable_auto_commit=False,
            assignors=[self._assignor],
            max_poll_interval_ms=_NEVER_MS,  # heartbeats share the tasks' event loop, so a hung worker sends none
        )
        try:
            while True:
                self._coordinator.check_errors()
                await asyncio.sleep(0.5)
        finally:
            # Leaving hands the partitions over at once. With no broker to tell, the session simply runs out.
            leaving = asyncio.create_task(self._coordinator.close())
            await asyncio.wait([leaving], timeout=3)
            if not leaving.cancel():
                leaving.exception()

    def on_partitions_revoked(self, revoked: object) -> None:
        self._on_revoked()

    async def on_partitions_assigned(self, assigned: Collection[Partition]) -> None:
        """Whoever holds a partition of the changelog runs that partition of every input."""
        config, cluster = self._config, self._cluster
        await cluster.force_metadata_update()
        counts = {topic: cluster.partition_count(topic) for topic in config.inputs}
        tasks = {
            number: [Partition(source, number) for source, count in counts.items() if number < count]
            for topic, number in assigned
            if topic == config.changelog_topic
        }
        previous, self._generation = self._generation, self._coordinator.generation
        await self._on_assigned({n: inputs for n, inputs in tasks.items() if inputs}, self._generation == previous + 1)
        if any(not count for count in counts.values()):
            # A broker that has just started may not know every topic yet.
            asyncio.get_running_loop().call_later(5, self._coordinator.request_rejoin)
