"""Single requests to a single broker, which look at a cluster or create topics.

They return Kafka's error codes as they come. The caller knows what it was trying to do, and so can say what is wrong.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from io import BytesIO
from typing import Any, NamedTuple, TypeAlias

from aiokafka.conn import AIOKafkaConnection, collect_hosts, create_conn
from aiokafka.protocol.admin import CreateTopicsRequest, DescribeConfigsRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.types import Array, Int16, Schema, String

from milena.topics.kafka.internals.requests import ApiVersionsRequest, DescribeGroupsRequest, MetadataByNameRequest

BrokerConnection: TypeAlias = AIOKafkaConnection
BrokerAddress = tuple[str, int]

GROUP_COORDINATOR, TRANSACTION_COORDINATOR = 0, 1

_TOPIC_RESOURCE = 2  # Kafka's number for a topic, among the things that have settings
_BROKER_RESOURCE = 4
_SUPPORTED_FEATURES_TAG = 0
_OPERATION_BITS = {"Read": 3, "Write": 4, "Describe": 8, "DescribeConfigs": 10}
_NOT_REPORTED = -(2**31)
_SUBSCRIPTION = Schema(("version", Int16), ("topics", Array(String("utf-8"))))  # how every version of one begins

Send = Callable[[Any], Awaitable[Any]]  # sends a request to one broker, and gives its answer


class NewTopic(NamedTuple):
    name: str
    partitions: int
    replicas: int
    settings: Mapping[str, str]


class GroupDescription(NamedTuple):
    error_code: int
    members: int
    allowed: frozenset[str]  # the operations that this user's ACLs allow
    subscriptions: list[list[str]]  # each member's topics; empty while the group rebalances


def parse_servers(servers: list[str]) -> list[BrokerAddress]:
    return [(host, port) for host, port, _ in collect_hosts(servers, randomize=False)]


open_connection = create_conn  # It takes a host, a port, and `connection_options` without the bootstrap servers.


def allowed_operations(bits: int) -> frozenset[str]:
    """Decodes an `authorized_operations` field. A broker that reports none is taken to allow all."""
    return frozenset(name for name, bit in _OPERATION_BITS.items() if bits == _NOT_REPORTED or bits >> bit & 1)


async def topic_metadata(connection: BrokerConnection, topics: list[str]) -> Any:
    """The brokers and these topics, with the members that internals/requests.py lists. It creates no topic."""
    return (await connection.send(MetadataByNameRequest(topics, False, False, True))).to_object()


async def topic_settings(send: Send, topics: Sequence[str], names: list[str]) -> dict[str, dict[str, str]]:
    """These settings of each topic. A topic that this user may not describe has none."""
    if not topics:
        return {}
    response = await send(DescribeConfigsRequest([(_TOPIC_RESOURCE, topic, names) for topic in topics]))
    return {topic: {name: value for name, value, *_ in entries} for _, _, _, topic, entries in response.resources}


async def broker_setting(send: Send, node: int, name: str) -> str | None:
    """None if this user may not describe it, or the request went to another broker."""
    response = await send(DescribeConfigsRequest([(_BROKER_RESOURCE, str(node), [name])]))
    return next((value for *_, entries in response.resources for _, value, *_ in entries), None)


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
    """The newest level of each feature that the broker's release supports."""
    response = await connection.send(ApiVersionsRequest("milena", "unknown", {}))
    field = response.tags.get(_SUPPORTED_FEATURES_TAG)
    return {name: newest for name, _, newest, _ in ApiVersionsRequest.FEATURES.decode(BytesIO(field))} if field else {}


async def find_coordinator(connection: BrokerConnection, key: str, kind: int) -> tuple[int, BrokerAddress]:
    """An error code, and the broker that coordinates this group or transactional id."""
    response = await connection.send(FindCoordinatorRequest(key, kind))
    return response.error_code, (response.host, response.port)


async def describe_group(send: Send, group: str) -> GroupDescription:
    """It must be sent to the group's coordinator."""
    response = await send(DescribeGroupsRequest([group], True))
    code, _, state, kind, _, members, operations = response.groups[0]
    settled = members if (state, kind) == ("Stable", "consumer") else []
    subscriptions = [_SUBSCRIPTION.decode(BytesIO(metadata))[1] for _, _, _, metadata, _ in settled]
    return GroupDescription(code, len(members), allowed_operations(operations), subscriptions)
