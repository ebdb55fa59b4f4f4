"""OffsetFetch version 7, which aiokafka lacks. It is the first that can ask for stable offsets.

Without that, a coordinator that has just taken over answers from before the last committed transaction, and the task
would translate that transaction's records again.
"""

from typing import Any

from aiokafka import errors
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema, TaggedFields

from milena.topics.exceptions import SetupError

UNSTABLE_OFFSET_COMMIT = 88

_TEXT = CompactString("utf-8")
_TAGS = ("tags", TaggedFields)


class _Response(Response):  # type: ignore[misc]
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


class _Request(RequestStruct):  # type: ignore[misc]
    FLEXIBLE_VERSION = True
    API_KEY = 9
    API_VERSION = 7
    RESPONSE_TYPE = _Response
    SCHEMA = Schema(
        ("group", _TEXT),
        ("topics", CompactArray(("topic", _TEXT), ("partitions", CompactArray(Int32)), _TAGS)),
        ("require_stable", Boolean),
        _TAGS,
    )


class OffsetFetchRequest(Request[_Request]):  # type: ignore[misc]
    API_KEY = 9

    def __init__(self, group: str, topics: list[tuple[str, list[int]]], stable: bool) -> None:
        self._fields: tuple[Any, ...] = (group, [(topic, numbers, {}) for topic, numbers in topics], stable, {})

    def prepare(self, versions: dict[int, tuple[int, int]]) -> _Request:
        oldest, newest = versions.get(self.API_KEY, (0, 0))
        if not oldest <= _Request.API_VERSION <= newest:
            raise SetupError("the brokers cannot give stable offsets, which exactly-once needs: use Kafka 2.5 or later")
        return self.build(_Request)

    def build(self, request_struct_class: type[_Request]) -> _Request:
        return request_struct_class(*self._fields)


class UnstableOffsets(errors.KafkaError):  # type: ignore[misc]
    """A transaction that holds these offsets has not ended yet."""

    retriable = True
