"""Requests about offsets, in versions that aiokafka lacks. Exactly-once depends on a field of each.

OffsetFetch 7       asks for *stable* offsets: the answer waits until no transaction can still change them
TxnOffsetCommit 3   names the group's generation, so that a worker which has lost a partition cannot commit (KIP-447)
ListOffsets 4       names the leader's epoch, so that a broker which has been deposed cannot answer (KIP-320)
"""

from typing import Any

from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.offset import OffsetResponse_v4
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
    TaggedFields,
)

from milena.topics.exceptions import SetupError

ApiVersions = dict[int, tuple[int, int]]  # for each kind of request, the oldest and newest version that a broker takes

_TEXT = CompactString("utf-8")
_TAGS = ("tags", TaggedFields)


def supports(versions: ApiVersions, request: Any) -> bool:
    oldest, newest = versions.get(request.API_KEY, (0, 0))
    return bool(oldest <= request.API_VERSION <= newest)


class _OneVersion:
    """aiokafka's connections ask a request to `prepare` the version to send. These have no other to fall back on."""

    def prepare(self, versions: ApiVersions) -> Any:
        if not supports(versions, self):
            raise SetupError("the brokers lack requests that exactly-once needs: use Kafka 2.5 or later")
        return self


class _OffsetFetchResponse(Response):  # type: ignore[misc]
    API_KEY = 9
    API_VERSION = 7
    _PARTITIONS = CompactArray(
        ("partition", Int32), ("offset", Int64), ("leader_epoch", Int32), ("metadata", _TEXT), ("code", Int16), _TAGS
    )
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("topics", CompactArray(("topic", _TEXT), ("partitions", _PARTITIONS), _TAGS)),
        ("error_code", Int16),
        _TAGS,
    )


class OffsetFetchRequest(_OneVersion, RequestStruct):  # type: ignore[misc]
    FLEXIBLE_VERSION = True
    API_KEY = 9
    API_VERSION = 7
    RESPONSE_TYPE = _OffsetFetchResponse
    SCHEMA = Schema(
        ("group", _TEXT),
        ("topics", CompactArray(("topic", _TEXT), ("partitions", CompactArray(Int32)), _TAGS)),
        ("require_stable", Boolean),
        _TAGS,
    )


class _TxnOffsetCommitResponse(Response):  # type: ignore[misc]
    API_KEY = 28
    API_VERSION = 3
    _PARTITIONS = CompactArray(("partition", Int32), ("code", Int16), _TAGS)
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("topics", CompactArray(("topic", _TEXT), ("partitions", _PARTITIONS), _TAGS)),
        _TAGS,
    )


class TxnOffsetCommitRequest(_OneVersion, RequestStruct):  # type: ignore[misc]
    FLEXIBLE_VERSION = True
    API_KEY = 28
    API_VERSION = 3
    RESPONSE_TYPE = _TxnOffsetCommitResponse
    _PARTITIONS = CompactArray(
        ("partition", Int32), ("offset", Int64), ("leader_epoch", Int32), ("metadata", _TEXT), _TAGS
    )
    SCHEMA = Schema(
        ("transactional_id", _TEXT),
        ("group", _TEXT),
        ("producer_id", Int64),
        ("producer_epoch", Int16),
        ("generation", Int32),
        ("member_id", _TEXT),
        ("group_instance_id", _TEXT),
        ("topics", CompactArray(("topic", _TEXT), ("partitions", _PARTITIONS), _TAGS)),
        _TAGS,
    )


class ListOffsetsRequest(_OneVersion, RequestStruct):  # type: ignore[misc]
    API_KEY = 2
    API_VERSION = 4
    RESPONSE_TYPE = OffsetResponse_v4
    _PARTITIONS = Array(("partition", Int32), ("current_leader_epoch", Int32), ("timestamp", Int64))
    SCHEMA = Schema(
        ("replica_id", Int32),
        ("isolation_level", Int8),
        ("topics", Array(("topic", String("utf-8")), ("partitions", _PARTITIONS))),
    )
