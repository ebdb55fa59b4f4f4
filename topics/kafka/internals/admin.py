"""Single requests on a single connection, for the commands that look at a cluster or create topics.

They return Kafka's error codes as they come. The caller knows what it was trying to do, and so can say what is wrong.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from aiokafka.conn import AIOKafkaConnection, collect_hosts, create_conn
from aiokafka.protocol.admin import CreateTopicsRequest, DescribeConfigsRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest

from milena.topics.kafka.internals.describe_requests import (
    DescribeFeatures,
    DescribeGroup,
    DescribeTopics,
    allowed_operations,
)

BrokerConnection: TypeAlias = AIOKafkaConnection
BrokerAddress = tuple[str, int]

TOPIC_RESOURCE = 2  # Kafka's number for a topic, among the things that have settings
GROUP_COORDINATOR, TRANSACTION_COORDINATOR = 0, 1


class NewTopic(NamedTuple):
    name: str
    partitions: int
    replicas: int
    settings: Mapping[str, str]


class GroupDescription(NamedTuple):
    error_code: int
    members: int
    allowed: frozenset[str]  # the operations that this user's ACLs allow


def parse_servers(servers: list[str]) -> list[BrokerAddress]:
    return [(host, port) for host, port, _ in collect_hosts(servers, randomize=False)]


async def open_connection(host: str, port: int, options: Mapping[str, Any]) -> BrokerConnection:
    """`options` are those of `connection_options`, without the bootstrap servers."""
    return await create_conn(host, port, **options)


async def topic_metadata(connection: BrokerConnection, topics: list[str]) -> dict[str, Any]:
    """The brokers and these topics, with the members that describe_requests.py lists. It creates no topic."""
    response = await connection.send(DescribeTopics(topics))
    metadata: dict[str, Any] = response.to_object()
    return metadata


async def topic_settings(
    connection: BrokerConnection, topics: Sequence[str], names: list[str]
) -> dict[str, dict[str, str]]:
    """These settings of each topic. A topic that this user may not describe has none."""
    if not topics:
        return {}
    response = await connection.send(DescribeConfigsRequest([(TOPIC_RESOURCE, topic, names) for topic in topics]))
    return {topic: {name: value for name, value, *_ in entries} for _, _, _, topic, entries in response.resources}


async def request_topics(
    connection: BrokerConnection, topics: Iterable[NewTopic], timeout_ms: int, validate_only: bool = False
) -> list[tuple[str, int, str | None]]:
    """Ask the controller to create topics. Gives each one's name, error code and error message."""
    entries: list[Any] = [
        (topic.name, topic.partitions, topic.replicas, [], list(topic.settings.items())) for topic in topics
    ]
    response = await connection.send(CreateTopicsRequest(entries, timeout_ms, validate_only))
    return list(response.topic_errors)


async def supported_features(connection: BrokerConnection) -> dict[str, int]:
    response = await connection.send(DescribeFeatures())
    features: dict[str, int] = response.features
    return features


async def find_coordinator(connection: BrokerConnection, key: str, kind: int) -> tuple[int, BrokerAddress]:
    """An error code, and the broker that coordinates this group or transactional id."""
    response = await connection.send(FindCoordinatorRequest(key, kind))
    return response.error_code, (response.host, response.port)


async def describe_group(connection: BrokerConnection, group: str) -> GroupDescription:
    """The connection must be to the group's coordinator."""
    response = await connection.send(DescribeGroup(group))
    code, _, _, _, _, members, operations = response.groups[0]
    return GroupDescription(code, len(members), allowed_operations(operations))
