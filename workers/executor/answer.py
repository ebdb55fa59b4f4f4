"""Writes the records of one answer, as the executor's contract in docs/kafka.md asks."""

import asyncio
from typing import Any

import msgspec

from milena.topics.contract import SEQ, Envelope, Kind
from milena.topics.exceptions import Unreachable
from milena.topics.kafka.sender import OutgoingRecord, Sender


async def enqueue(sender: Sender, record: OutgoingRecord) -> asyncio.Future[Any]:
    """An answer has been paid for, so it waits for Kafka however long that is away."""
    while True:
        try:
            return await sender.enqueue(record)
        except Unreachable:
            await asyncio.sleep(1)


class AnswerWriter:
    """Its methods raise Unsendable for a record that the topic would refuse."""

    def __init__(self, sender: Sender, topic: str, key: bytes, request: Envelope, attempt: int) -> None:
        self.chunks = 0
        self._sender, self._topic, self._key = sender, topic, key
        self._shared = Envelope(
            "chunk",
            request.format,
            attempt=attempt,
            model=request.model,
            context=request.context,
            others=request.others,
        )
        self._chunk_headers = self._shared.headers()

    async def write_chunk(self, data: bytes) -> None:
        """The records of one key are confirmed in order, so only the answer's last needs awaiting."""
        await enqueue(self._sender, self._chunk(data, self.chunks))
        self.chunks += 1

    def whole(self, kind: Kind, body: bytes, status: int, retry_after: float | None = None) -> list[OutgoingRecord]:
        envelope = msgspec.structs.replace(self._shared, kind=kind, status=status, retry_after=retry_after)
        return [self._checked(OutgoingRecord(self._topic, self._key, body, envelope.headers()))]

    def ending(self, last_chunks: list[bytes], outcome: str | None = None) -> list[OutgoingRecord]:
        """With no `outcome`, the worker judges whether the stream was whole."""
        chunks = [self._checked(self._chunk(data, seq)) for seq, data in enumerate(last_chunks, self.chunks)]
        return [*chunks, self._end(self.chunks + len(chunks), outcome)]

    def ending_for_lost_owner(self) -> list[OutgoingRecord]:
        """Nobody knows how far the answer came. If it was whole, the worker drops this as a late record."""
        return [self._end(None, "cut")]

    def _end(self, seq: int | None, outcome: str | None) -> OutgoingRecord:
        envelope = msgspec.structs.replace(self._shared, kind="end", seq=seq, outcome=outcome)
        return self._checked(OutgoingRecord(self._topic, self._key, b"", envelope.headers()))

    def _chunk(self, data: bytes, seq: int) -> OutgoingRecord:
        return OutgoingRecord(self._topic, self._key, data, [*self._chunk_headers, (SEQ, b"%d" % seq)])

    def _checked(self, record: OutgoingRecord) -> OutgoingRecord:
        self._sender.check(record)
        return record
