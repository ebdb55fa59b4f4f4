"""Whether Kafka, a worker and each provider's executors are there, so that a caller need not wait to find out.

Kafka knows the members of each consumer group, and is asked every moment. A service that crashed stays a member until
its session ends, so its absence shows after `session.timeout.ms`.

An executor that is stopping leaves its group, and goes on with the calls that it has. It keeps writing to the handovers
topic while it does. So new calls are refused as soon as a group is empty, but those under way are given up only once
that topic has gone quiet too.
"""

import asyncio
import time
from contextlib import AsyncExitStack

from aiokafka import errors

from milena.topics.config import Config
from milena.topics.exceptions import SetupError
from milena.topics.kafka.describe import require_existing
from milena.topics.kafka.records import Partition
from milena.topics.kafka.security import connection_options
from milena.topics.kafka.transactional import LATEST, READ_UNCOMMITTED, Cluster

_LOOK_SECONDS, _LOOK_TIMEOUT = 1.0, 5.0
_NEW_CALL_GRACE = 3.0  # Enough for one service to take another's place.
_KAFKA_GRACE = 8.0
_RUNNING_CALL_GRACE = 15.0


class Presence:
    """Call `open`, and then run `watch` in a task."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._seen_at: dict[str, float] = {}  # By provider, and under "" for the workers.
        self._looked_at = self._handover_at = 0.0
        self._handovers_end = -1

    @property
    def _groups(self) -> dict[str, str]:
        config = self._config
        return {"": config.group_id} | {name: config.executor_group(name) for name in config.providers}

    async def open(self, resources: AsyncExitStack) -> None:
        topics = [self._config.handovers_topic] if self._config.providers else []
        await require_existing(self._config.kafka, topics)
        self._cluster = await resources.enter_async_context(Cluster(connection_options(self._config.kafka), topics))
        await self._look()

    async def watch(self) -> None:
        while True:
            all_there = all(self._seen_at.get(name) == self._looked_at for name in self._groups)
            await asyncio.sleep(_LOOK_SECONDS if all_there else _LOOK_SECONDS / 4)
            await self._look()

    @property
    def present(self) -> dict[str, bool]:
        """For each provider, whether a new call could reach it."""
        return {name: self.absent_for_new_call(name) is None for name in self._config.providers}

    @property
    def reaches_kafka(self) -> bool:
        return time.monotonic() - self._looked_at <= _KAFKA_GRACE

    def absent_for_new_call(self, provider: str | None) -> str | None:
        """What is missing, in words. `provider` is None where the target is only a format."""
        return self._absent(provider, _NEW_CALL_GRACE)

    def absent_for_running_call(self, provider: str | None) -> str | None:
        is_handing_over = time.monotonic() - self._handover_at < _RUNNING_CALL_GRACE / 2
        return self._absent(None if is_handing_over else provider, _RUNNING_CALL_GRACE)

    def _absent(self, provider: str | None, grace: float) -> str | None:
        if time.monotonic() - self._looked_at > max(grace, _KAFKA_GRACE):
            return "Kafka does not answer"
        if self._looked_at - self._seen_at.get("", -grace) > grace:
            return "no worker is running"
        if (
            provider
            and provider in self._config.providers
            and self._looked_at - self._seen_at.get(provider, -grace) > grace
        ):
            return f"no executor is running for the provider {provider}"
        return None

    async def _look(self) -> None:
        handovers = Partition(self._config.handovers_topic, 0)
        try:
            async with asyncio.timeout(_LOOK_TIMEOUT):
                members = {group: await self._cluster.member_count(group) for group in self._groups.values()}
                if not all(members.values()) and self._config.providers:
                    end = (await self._cluster.offsets([handovers], LATEST, READ_UNCOMMITTED))[handovers]
                    if end != self._handovers_end:
                        self._handovers_end, self._handover_at = end, time.monotonic()
        except (errors.GroupAuthorizationFailedError, errors.TopicAuthorizationFailedError):
            raise SetupError("A gateway needs more permissions. `milena topics --for gateway` prints them.") from None
        except (errors.KafkaError, OSError):  # A timeout is an OSError too.
            return
        self._looked_at = time.monotonic()
        self._seen_at |= {name: self._looked_at for name, group in self._groups.items() if members.get(group)}
