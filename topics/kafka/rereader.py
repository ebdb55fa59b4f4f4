"""Reads a stretch of one partition again, for a consumer that has passed over some of its records."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiokafka import errors

from milena.topics.config.kafka_settings import KafkaSettings
from milena.topics.kafka.internals.cluster import Cluster
from milena.topics.kafka.internals.fetch_cursor import FetchCursor
from milena.topics.kafka.internals.fetcher import read_up_to
from milena.topics.kafka.reader import TopicRecord
from milena.topics.kafka.records import Partition
from milena.topics.kafka.security import connection_options

_RETRY_SECONDS = 1

log = logging.getLogger(__name__)


class Rereader:
    """Enter `cluster` first. Any number of readings may go on at once."""

    def __init__(self, settings: KafkaSettings, topic: str) -> None:
        self.cluster = Cluster(connection_options(settings), [topic])
        self._topic = topic

    async def read(self, partition: int, start: int, end: int) -> AsyncGenerator[TopicRecord, None]:
        """The committed records from `start` up to `end`, and any more that came with the last of them.

        It waits out an outage of Kafka, and passes over what retention has deleted.
        """
        place = Partition(self._topic, partition)
        while True:
            try:
                async with aclosing(read_up_to(self.cluster, place, FetchCursor(start), end)) as batches:
                    async for records in batches:
                        for each in records:
                            start = each.offset + 1
                            yield TopicRecord(
                                *place, each.offset, each.timestamp, each.key, each.value, tuple(each.headers)
                            )
                return
            except (errors.KafkaError, TimeoutError) as error:
                log.warning(
                    "cannot read waiting requests yet", extra={**place._asdict(), "reason": type(error).__name__}
                )
                await asyncio.sleep(_RETRY_SECONDS)
                await self.cluster.force_metadata_update()
