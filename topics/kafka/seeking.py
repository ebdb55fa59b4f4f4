"""A reader that passes over what it does not need, without fetching it."""

from aiokafka import TopicPartition

from milena.topics.kafka.reader import TopicReader, _explained


class SeekingReader(TopicReader):
    async def skip_to_time(self, timestamp: int) -> None:
        """In each partition, go to the first record that is no older. Older ones may still follow it."""
        with _explained():
            found = await self._consumer.offsets_for_times(dict.fromkeys(self._ends, timestamp))
        for partition, end in self._ends.items():
            self._consumer.seek(partition, min(found[partition].offset, end) if found.get(partition) else end)

    def skip_to_offset(self, topic: str, partition: int, offset: int) -> None:
        place = TopicPartition(topic, partition)
        self._consumer.seek(place, min(offset, self._ends[place]))
