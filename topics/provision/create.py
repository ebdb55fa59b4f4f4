"""Looks at a cluster's topics, and creates the missing ones when asked to."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from aiokafka import errors
from aiokafka.protocol.admin import CreateTopicsRequest, DescribeConfigsRequest
from msgspec import Struct

from milena.topics.config.kafka_settings import KafkaSettings
from milena.topics.config.model import Config
from milena.topics.exceptions import SetupError, Unreachable
from milena.topics.kafka.connection import connect
from milena.topics.kafka.internals.describe_requests import DescribeTopics, allowed_operations
from milena.topics.provision.plan import TopicPlan, planned_topics

DEFAULT_PARTITIONS = 4

_TOPIC_RESOURCE = 2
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
    async with connect(settings) as connection:
        metadata = (await connection.send(DescribeTopics(list(dict.fromkeys(names))))).to_object()
        visible = [topic for topic in metadata["topics"] if topic["error_code"] not in (*_MISSING, _FORBIDDEN)]
        resources = [(_TOPIC_RESOURCE, topic["name"], _SETTINGS_READ) for topic in visible]
        described = (await connection.send(DescribeConfigsRequest(resources))).resources if resources else []
    values = {name: {entry[0]: entry[1] for entry in entries} for _, _, _, name, entries in described}
    return ClusterState(
        brokers={broker["node_id"]: (broker["host"], broker["port"]) for broker in metadata["brokers"]},
        controller=metadata["controller_id"],
        topics={topic["name"]: _topic_state(topic, values.get(topic["name"], {})) for topic in visible},
        missing=sorted(topic["name"] for topic in metadata["topics"] if topic["error_code"] in _MISSING),
        forbidden=sorted(topic["name"] for topic in metadata["topics"] if topic["error_code"] == _FORBIDDEN),
    )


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


def setting_problems(config: Config, topics: Mapping[str, TopicState]) -> Iterator[str]:
    """Faults of existing topics that would lose records, or lose or misplace stream state."""
    for plan in planned_topics(config):
        if plan.role not in ("input", "changelog") and plan.name in topics and topics[plan.name].compacted:
            yield f"{plan.name} is compacted, so it would keep only a stream's last record. Set cleanup.policy=delete."
    name = config.changelog_topic
    if name not in topics:
        return
    policy = topics[name].settings.get("cleanup.policy", "compact")
    if "compact" not in policy:
        yield f"{name} has cleanup.policy={policy}, so it would forget open streams. Set cleanup.policy=compact."
    widest = _widest_input(config, topics)
    if topics[name].partitions < widest:
        yield (
            f"{name} has {topics[name].partitions} partitions, and needs as many as the widest input topic, which has "
            f"{widest}. Add partitions to it."
        )


def _widest_input(config: Config, topics: Mapping[str, TopicState]) -> int:
    return max((topics[name].partitions for name in config.inputs if name in topics), default=0)


async def require_existing(
    settings: KafkaSettings, names: Iterable[str], operation: str = "Describe"
) -> dict[str, TopicState]:
    """Call this before any aiokafka client names a topic: many brokers would create a missing one."""
    cluster = await describe(settings, names)
    _raise_any(access_problems(cluster))
    if denied := [name for name, topic in cluster.topics.items() if operation not in topic.allowed]:
        raise SetupError(f"This user lacks {operation} on {', '.join(denied)}.")
    return cluster.topics


async def require_topics(config: Config) -> dict[str, TopicState]:
    """Every topic that a worker needs, or a SetupError that says what is wrong."""
    topics = await require_existing(config.kafka, (topic.name for topic in planned_topics(config)))
    _raise_any(setting_problems(config, topics))
    return topics


async def create_topics(
    config: Config, partitions: int | None = None, replication_factor: int | None = None
) -> list[str]:
    """Creates the topics that are missing, changes no other, and gives the new names once they can be used.

    By default new topics have as many partitions as the widest input, and three copies if there are three brokers.
    """
    plans = planned_topics(config)
    cluster = await describe(config.kafka, (plan.name for plan in plans))
    if cluster.forbidden:
        raise SetupError(f"This user may not see or create {', '.join(cluster.forbidden)}. {_ASK_AN_ADMINISTRATOR}")
    widest = _widest_input(config, cluster.topics)
    partitions = partitions or widest or DEFAULT_PARTITIONS
    replicas = replication_factor or min(len(cluster.brokers), 3)

    missing = [plan for plan in plans if plan.name in cluster.missing]
    if missing:
        counts = {plan.name: max(partitions, widest) if plan.role == "changelog" else partitions for plan in missing}
        await _create(config.kafka, cluster, missing, counts, replicas)
        await _wait_until_served(config.kafka, list(counts))
    await require_topics(config)
    return [plan.name for plan in missing]


_ASK_AN_ADMINISTRATOR = "Use an administrator's credentials, or hand the output of `milena topics` to one."


async def _create(
    settings: KafkaSettings, cluster: ClusterState, plans: list[TopicPlan], partitions: Mapping[str, int], replicas: int
) -> None:
    topics: list[Any] = [
        (plan.name, partitions[plan.name], replicas, [], list(plan.settings_for(replicas).items())) for plan in plans
    ]
    async with connect(settings, cluster.brokers.get(cluster.controller)) as connection:
        response = await connection.send(CreateTopicsRequest(topics, settings.request_timeout_ms, False))
    for name, code, message in response.topic_errors:
        if code == _FORBIDDEN:
            raise SetupError(f"This user may not create {name}. {_ASK_AN_ADMINISTRATOR}")
        if code not in (0, errors.TopicAlreadyExistsError.errno):
            raise SetupError(f"Kafka would not create {name}: {message or errors.for_code(code).__name__}")


async def _wait_until_served(settings: KafkaSettings, names: list[str]) -> None:
    """The controller answers before the brokers have heard of the new topics."""
    deadline = time.monotonic() + 2 * settings.request_timeout_ms / 1000
    while time.monotonic() < deadline:
        cluster = await describe(settings, names)
        if not cluster.missing and all(topic.partitions and not topic.leaderless for topic in cluster.topics.values()):
            return
        await asyncio.sleep(0.1)
    raise Unreachable("The topics were created, but some partitions have no leader yet. Try `milena check`.")


def _raise_any(problems: Iterable[str]) -> None:
    if message := "\n".join(problems):
        raise SetupError(message)
