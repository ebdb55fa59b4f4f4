"""Requests that describe a cluster and what its ACLs allow, in versions that aiokafka lacks or misreads."""

from io import BytesIO

from aiokafka.protocol.admin import DescribeGroupsRequest_v3, DescribeGroupsResponse_v3
from aiokafka.protocol.api import Request, RequestStruct, Response, ResponseHeader_v0
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int16,
    Int32,
    Schema,
    String,
    TaggedFields,
)

_TEXT = String("utf-8")
_COMPACT_TEXT = CompactString("utf-8")
_TAGS = ("tags", TaggedFields)
_SUPPORTED_FEATURES_TAG = 0
_OPERATION_BITS = {"Read": 3, "Write": 4, "Describe": 8, "DescribeConfigs": 10}
_NOT_REPORTED = -(2**31)


def allowed_operations(bits: int) -> frozenset[str]:
    """Decodes an `authorized_operations` field. A broker that reports none is taken to allow all."""
    return frozenset(name for name, bit in _OPERATION_BITS.items() if bits == _NOT_REPORTED or bits >> bit & 1)


class _MetadataResponse(Response):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 8
    _PARTITION = (
        ("error_code", Int16),
        ("partition", Int32),
        ("leader", Int32),
        ("leader_epoch", Int32),
        ("replicas", Array(Int32)),
        ("in_sync", Array(Int32)),
        ("offline", Array(Int32)),
    )
    _TOPIC = (
        ("error_code", Int16),
        ("name", _TEXT),
        ("is_internal", Boolean),
        ("partitions", Array(*_PARTITION)),
        ("authorized_operations", Int32),
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", Array(("node_id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))),
        ("cluster_id", _TEXT),
        ("controller_id", Int32),
        ("topics", Array(*_TOPIC)),
        ("cluster_authorized_operations", Int32),
    )


class _MetadataRequest(RequestStruct):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 8
    RESPONSE_TYPE = _MetadataResponse
    SCHEMA = Schema(
        ("topics", Array(_TEXT)),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
    )


class DescribeTopics(Request[_MetadataRequest]):  # type: ignore[misc]
    """Unlike aiokafka's own metadata requests, this never lets the broker create a topic."""

    API_KEY = 3

    def __init__(self, topics: list[str]) -> None:
        self._topics = topics

    def build(self, request_struct_class: type[_MetadataRequest]) -> _MetadataRequest:
        return request_struct_class(self._topics, False, False, True)


class _GroupsRequest(DescribeGroupsRequest_v3):  # type: ignore[misc]
    RESPONSE_TYPE = DescribeGroupsResponse_v3  # aiokafka reads the answer as version 2, without the operations.


class DescribeGroup(Request[_GroupsRequest]):  # type: ignore[misc]
    API_KEY = 15

    def __init__(self, group: str) -> None:
        self._group = group

    def build(self, request_struct_class: type[_GroupsRequest]) -> _GroupsRequest:
        return request_struct_class([self._group], True)


class _VersionsResponse(Response):  # type: ignore[misc]
    API_KEY = 18
    API_VERSION = 3
    _FEATURES = CompactArray(("name", _COMPACT_TEXT), ("oldest", Int16), ("newest", Int16), _TAGS)
    SCHEMA = Schema(
        ("error_code", Int16),
        ("apis", CompactArray(("key", Int16), ("oldest", Int16), ("newest", Int16), _TAGS)),
        ("throttle_time_ms", Int32),
        _TAGS,
    )

    @property
    def features(self) -> dict[str, int]:
        """The newest level of each feature that the broker's release supports."""
        field = self.tags.get(_SUPPORTED_FEATURES_TAG)
        return {name: newest for name, _, newest, _ in self._FEATURES.decode(BytesIO(field))} if field else {}


class _VersionsRequest(RequestStruct):  # type: ignore[misc]
    FLEXIBLE_VERSION = True
    API_KEY = 18
    API_VERSION = 3
    RESPONSE_TYPE = _VersionsResponse
    SCHEMA = Schema(("software_name", _COMPACT_TEXT), ("software_version", _COMPACT_TEXT), _TAGS)

    def parse_response_header(self, read_buffer: BytesIO) -> ResponseHeader_v0:
        """This one answer keeps the old header, so that any client can read it."""
        return ResponseHeader_v0.decode(read_buffer)


class DescribeFeatures(Request[_VersionsRequest]):  # type: ignore[misc]
    API_KEY = 18

    def build(self, request_struct_class: type[_VersionsRequest]) -> _VersionsRequest:
        return request_struct_class("milena", "unknown", {})
