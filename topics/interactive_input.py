"""A client's way into its route's input for interactive calls, which no backlog shares.

That input is optional. The topic may not have been made yet, ACLs may lack it, or the workers may be of a release that
does not know it. A call that was written there would then never be read. So it counts as open only while this user may
write to it and every worker in the group has subscribed to it, which a worker does only if it reads all its partitions.
A client that starts while the group is empty or rebalancing goes by whether the group has an offset there. Until one of
those has been seen, calls take the ordinary input.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from aiokafka import errors

from milena.topics.config import Config
from milena.topics.exceptions import SetupError
from milena.topics.kafka.records import Partition
from milena.topics.kafka.security import connection_options
from milena.topics.kafka.sender import Sender
from milena.topics.kafka.serving_group import with_serving_group
from milena.topics.kafka.transactional import Cluster

_LOOK_SECONDS = 2.0
_FIRST_WORKER_SECONDS = 0.1  # between two looks, for as long as a worker that started with this client may take
_FIRST_WORKER_LOOKS = 300


class InteractiveInput:
    """Use it inside `watched`. `sender` is None while calls must take the ordinary input."""

    def __init__(self, config: Config, topic: str) -> None:
        self.topic = topic
        self.sender: Sender | None = None
        self._config = config
        self._resources = AsyncExitStack()
        self._opened_sender: Sender | None = None
        self._is_read: bool | None = None  # None until the group has had a member

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        async with Cluster(connection_options(self._config.kafka), ()) as self._cluster, self._resources:
            await self._look()
            if self._is_read is None:
                with suppress(SetupError):  # Then no worker runs with this configuration either.
                    self._config = await with_serving_group(self._config)
                await self._look()
            watching = asyncio.create_task(self._watch())
            try:
                yield
            finally:
                watching.cancel()
                await asyncio.wait([watching])

    async def _watch(self) -> None:
        for _ in range(_FIRST_WORKER_LOOKS):
            if self._is_read is not None:
                break
            await asyncio.sleep(_FIRST_WORKER_SECONDS)
            await self._look()
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self._look()

    async def _look(self) -> None:
        try:
            if not await self._is_open():
                self.sender = None
            elif self._opened_sender:
                self.sender = self._opened_sender
            else:
                self.sender = self._opened_sender = await self._open()
        except errors.GroupAuthorizationFailedError:
            self.sender, self._is_read = None, False
        except (errors.KafkaError, OSError, SetupError):
            pass  # Kafka is away, which changes nothing for this input.

    async def _open(self) -> Sender:
        return await self._resources.enter_async_context(Sender(self._config, [self.topic]))

    async def _is_open(self) -> bool:
        # While the group is empty or rebalancing, what its last members read still holds.
        if subscriptions := await self._cluster.subscriptions(self._config.group_id):
            self._is_read = all(self.topic in topics for topics in subscriptions)
        if self._is_read is False or not await self._cluster.usable_topics([self.topic], "Write"):
            return False
        first = [Partition(self.topic, 0)]
        return self._is_read or bool(await self._cluster.committed(self._config.group_id, first, stable=False))
