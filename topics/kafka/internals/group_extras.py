"""Two things that aiokafka's public consumer lacks: a commit's metadata, and an assignor that leaves members idle."""

from collections.abc import Collection, Mapping
from typing import Any

from aiokafka import AIOKafkaConsumer, OffsetAndMetadata, TopicPartition
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment


async def committed_with_metadata(
    consumer: AIOKafkaConsumer, partitions: Collection[TopicPartition]
) -> dict[TopicPartition, OffsetAndMetadata]:
    """A partition with no commit is left out."""
    return dict(await consumer._coordinator.fetch_committed_offsets(list(partitions)))


def round_robin_among(most_members: int) -> type:
    """An assignor that deals the partitions out, from the first, to no more members than this."""

    class Assignor(RoundRobinPartitionAssignor):  # type: ignore[misc]
        @classmethod
        def assign(cls, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
            chosen = {name: members[name] for name in sorted(members)[:most_members]}
            nothing = ConsumerProtocolMemberAssignment(cls.version, [], b"")
            return dict.fromkeys(members, nothing) | dict(super().assign(cluster, chosen))

    return Assignor
