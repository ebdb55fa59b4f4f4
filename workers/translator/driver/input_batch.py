"""What a task hands to the Faust agent."""

import asyncio
from collections.abc import Callable

from milena.topics.kafka.internals.cluster import Partition
from milena.topics.kafka.internals.fetcher import FETCH_BYTES
from milena.topics.kafka.internals.record_batches import FetchedRecord

_HEAVY_RECORDS = 10_000


class InputBatch:
    """One Faust event: the next records of one partition. The agent handles it inside `with batch:`."""

    def __init__(
        self, source: Partition, records: list[FetchedRecord], silent_before: Callable[[float], float]
    ) -> None:
        self.source = source
        self.records = records
        self.silent_before = silent_before
        self.handled: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def heavy(self) -> bool:
        """Whether it could hold up the event loop for seconds: a huge record, or a fetch that was well compressed."""
        if len(self.records) > _HEAVY_RECORDS:
            return True
        return sum([len(record.value or b"") for record in self.records]) > FETCH_BYTES

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> bool:
        """A failure goes to the task, which must drop its state, and the agent lives on."""
        self.records = []  # Faust holds on to its last event
        if not self.handled.done():
            if error is None:
                self.handled.set_result(None)
            else:
                self.handled.set_exception(error)
        return isinstance(error, Exception)
