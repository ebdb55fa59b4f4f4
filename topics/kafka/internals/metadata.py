"""What a client knows of its topics: their ids, and each partition's leader with that leader's epoch.

aiokafka asks for neither. A topic's id tells it from an earlier topic of the same name. A leader's epoch rises at each
election, so it tells which of two brokers' answers is the newer (KIP-320).
"""

from io import BytesIO
from types import SimpleNamespace
from typing import Any, NamedTuple

from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema, TaggedFields

from milena.topics.kafka.internals.describe_requests import DescribeTopics
from milena.topics.kafka.internals.offset_requests import ApiVersions, supports

_TEXT = CompactString("utf-8")
_TAGS = ("tags", TaggedFields)
_NO_ID = bytes(16)


class Leader(NamedTuple):
    node: int  # negative while the partition has none
    epoch: int


class TopicMetadata(NamedTuple):
    id: bytes | None  # None before Kafka 2.8
    leaders: dict[int, Leader]  # by partition number

    def updated(self, news: "TopicMetadata") -> "TopicMetadata":
        """Take in a broker's answer, but for whatever in it is older than what is known already."""
        if news.id is None or news.id != self.id:
            return news
        leaders = dict(self.leaders)
        for number, leader in news.leaders.items():
            if number not in leaders or leader.epoch >= leaders[number].epoch or leader.epoch < 0:
                leaders[number] = leader
        return TopicMetadata(self.id, leaders)


class _Uuid:
    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(len(_NO_ID))


class _Response(Response):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    _PARTITIONS = CompactArray(
        ("error_code", Int16),
        ("partition", Int32),
        ("leader", Int32),
        ("leader_epoch", Int32),
        ("replicas", CompactArray(Int32)),
        ("in_sync", CompactArray(Int32)),
        ("offline", CompactArray(Int32)),
        _TAGS,
    )
    _TOPICS = CompactArray(
        ("error_code", Int16),
        ("name", _TEXT),
        ("id", _Uuid),
        ("is_internal", Boolean),
        ("partitions", _PARTITIONS),
        ("authorized_operations", Int32),
        _TAGS,
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", CompactArray(("node_id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), _TAGS)),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        ("topics", _TOPICS),
        ("cluster_authorized_operations", Int32),
        _TAGS,
    )


class _Request(RequestStruct):  # type: ignore[misc]
    FLEXIBLE_VERSION = True
    API_KEY = 3
    API_VERSION = 10
    RESPONSE_TYPE = _Response
    SCHEMA = Schema(
        ("topics", CompactArray(("id", _Uuid), ("name", _TEXT), _TAGS)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        _TAGS,
    )


class MetadataRequest:
    """It never lets the broker create a topic, as aiokafka's own would."""

    def __init__(self, topics: list[str]) -> None:
        self._topics = topics

    def prepare(self, versions: ApiVersions) -> Any:
        if supports(versions, _Request):
            return _Request([(_NO_ID, name, {}) for name in self._topics], False, False, False, {})
        return DescribeTopics(self._topics).prepare(versions)


def topics_in(response: Any) -> dict[str, TopicMetadata]:
    """The topics that exist and that this user may see."""
    topics = {}
    for code, name, *fields in response.topics:
        if response.API_VERSION == _Response.API_VERSION:
            topic_id, _, partitions, *_ = fields
        else:
            topic_id, partitions = _NO_ID, fields[1]
        if not code:
            leaders = {number: Leader(node, epoch) for _, number, node, epoch, *_ in partitions}
            topics[name] = TopicMetadata(None if topic_id == _NO_ID else topic_id, leaders)
    return topics


def in_aiokafkas_shape(response: Any, topics: dict[str, TopicMetadata]) -> Any:
    """For its ClusterMetadata, from which the group's coordinator and the assignor learn of brokers and partitions."""
    entries = []
    for name, topic in topics.items():
        partitions: list[Any] = [(0, number, leader.node, [], []) for number, leader in topic.leaders.items()]
        entries.append((0, name, False, partitions))
    brokers = [broker[:4] for broker in response.brokers]
    return SimpleNamespace(API_VERSION=1, brokers=brokers, controller_id=response.controller_id, topics=entries)
