"""Looks at a cluster: its brokers, the topics that exist, and what this user may do with them."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from aiokafka import errors
from msgspec import Struct

from milena.topics.config.kafka_settings import KafkaSettings
from milena.topics.exceptions import SetupError
from milena.topics.kafka.connection import connect
from milena.topics.kafka.internals.admin import allowed_operations, broker_setting, topic_metadata, topic_settings

_MISSING = (errors.UnknownTopicOrPartitionError.errno, errors.InvalidTopicError.errno)
_FORBIDDEN = errors.TopicAuthorizationFailedError.errno
_SETTINGS_READ = ["max.message.bytes", "cleanup.policy", "min.insync.replicas"]


class TopicState(Struct, frozen=True):
    partitions: int
    replicas: int
    leaderless: int
    allowed: frozenset[str]
    settings: dict[str, str]  # Empty without the DescribeConfigs permission.

    @property
    def compacted(self) -> bool:
        return "compact" in self.settings.get("cleanup.policy", "")

    @property
    def max_message_bytes(self) -> int | None:
        return int(self.settings["max.message.bytes"]) if "max.message.bytes" in self.settings else None


class ClusterState(Struct, frozen=True):
    """The brokers, and the topics that were asked about: each is in `topics`, `missing` or `forbidden`."""

    brokers: dict[int, tuple[str, int]]
    controller: int
    topics: dict[str, TopicState]
    missing: list[str]
    forbidden: list[str]


async def describe(settings: KafkaSettings, names: Iterable[str]) -> ClusterState:
    visible, missing, forbidden = {}, [], []
    async with connect(settings) as connection:
        metadata = await topic_metadata(connection, list(dict.fromkeys(names)))
        for topic in metadata["topics"]:
            if topic["error_code"] in _MISSING:
                missing.append(topic["name"])
            elif topic["error_code"] == _FORBIDDEN:
                forbidden.append(topic["name"])
            else:
                visible[topic["name"]] = topic
        values = await topic_settings(connection.send, list(visible), _SETTINGS_READ)
    return ClusterState(
        brokers={broker["node_id"]: (broker["host"], broker["port"]) for broker in metadata["brokers"]},
        controller=metadata["controller_id"],
        topics={name: _topic_state(topic, values.get(name, {})) for name, topic in visible.items()},
        missing=sorted(missing),
        forbidden=sorted(forbidden),
    )


async def local_data_folder(settings: KafkaSettings) -> Path | None:
    """Where a broker on this machine keeps its data, if it is a first node and tells."""
    if settings.servers[0].rpartition(":")[0] not in ("127.0.0.1", "localhost"):
        return None
    async with connect(settings) as connection:
        folder = await broker_setting(connection.send, 1, "log.dirs")
    return Path(folder) if folder else None


def _topic_state(topic: Mapping[str, Any], settings: dict[str, str]) -> TopicState:
    partitions = topic["partitions"]
    return TopicState(
        partitions=len(partitions),
        replicas=min((len(partition["replicas"]) for partition in partitions), default=0),
        leaderless=sum(partition["leader"] < 0 for partition in partitions),
        allowed=allowed_operations(topic["authorized_operations"]),
        settings=settings,
    )


def access_problems(cluster: ClusterState) -> Iterator[str]:
    if cluster.missing:
        yield f"Missing topics: {', '.join(cluster.missing)}. Check the names, or run `milena topics create`."
    if cluster.forbidden:
        yield f"No ACL allows access to {', '.join(cluster.forbidden)}. `milena topics` prints the ACLs needed."


async def require_existing(
    settings: KafkaSettings, names: Iterable[str], operation: str = "Describe"
) -> dict[str, TopicState]:
    """Call this before any aiokafka client names a topic: many brokers would create a missing one."""
    cluster = await describe(settings, names)
    raise_problems(access_problems(cluster))
    if denied := [name for name, topic in cluster.topics.items() if operation not in topic.allowed]:
        raise SetupError(f"This user lacks {operation} on {', '.join(denied)}.")
    return cluster.topics


def raise_problems(problems: Iterable[str]) -> None:
    if message := "\n".join(problems):
        raise SetupError(message)
