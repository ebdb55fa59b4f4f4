"""Reads topics as lines of the exchange log."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

import msgspec

from milena.topics.config import Config
from milena.topics.contract import CALL_ID, REJECTED, last_header
from milena.topics.dead_letters import is_receipt
from milena.topics.exceptions import SetupError
from milena.topics.kafka.reader import TopicReader, TopicRecord
from milena.topics.reports import LossReport, ReportError
from milena.workers.exchanges.exchange import json_line
from milena.workers.transfer.decoding import Assembler
from milena.workers.transfer.joining import Joiner, Shortfall
from milena.workers.transfer.label import NewerLabel

_FIRST_REACH = 1000


@dataclass
class Tail:
    """One run of `milena tail`."""

    config: Config
    topics: Sequence[str]
    partition: int | None = None
    start: int | Literal["beginning", "end"] = "beginning"
    key: bytes | None = None
    call_id: str | None = None
    follow: bool = False
    limit: int | None = None
    stopping: bool = False  # Set it to end a `follow`.
    shortfall: Shortfall | None = None
    rejected: int = 0  # Lines that hold a worker's error in place of the answer.

    async def lines(self) -> AsyncGenerator[list[bytes], None]:
        """Batches of lines."""
        assembler = Assembler(self.config)
        with closing(Joiner(ordered=not self.follow and not self.limit, joins=len(self.topics) > 1)) as joiner:
            # Lines come as their streams end. But an offset is from a report or a log, and means that very record.
            first = await self._stream_at_start(assembler)
            yield [line for record in first for line in self._read(record, assembler, joiner)]
            if not self.follow:
                yield [line for part in assembler.unfinished() for line in joiner.add(part)]
            taken = {record.offset for record in first}
            async with TopicReader(self.config, self.topics, partition=self.partition, start=self.start) as reader:
                batches = reader.follow() if self.follow else reader.snapshot()
                async for records in batches:
                    unread = (record for record in records if record.offset not in taken)
                    yield [line for record in unread for line in self._read(record, assembler, joiner)]
                    if self.stopping:
                        break
            for part in assembler.unfinished():
                yield joiner.add(part)
            for line in joiner.drain():
                yield [line]
            self.shortfall = joiner.shortfall if self._reads_everything else None

    async def _stream_at_start(self, assembler: Assembler) -> list[TopicRecord]:
        """All the records of the stream that the record at `start` belongs to, if there is one."""
        if not isinstance(self.start, int) or len(self.topics) > 1:
            return []
        async with TopicReader(self.config, self.topics, partition=self.partition, start=self.start) as reader:
            member = await anext((record async for records in reader.snapshot() for record in records), None)
        if member is None or assembler.place_in_stream(member) is None:
            return []
        reach = _FIRST_REACH
        while (stream := await self._stream_within(reach, member, assembler)) is None:
            reach *= 8
        return stream

    async def _stream_within(self, reach: int, member: TopicRecord, assembler: Assembler) -> list[TopicRecord] | None:
        """None if the member's stream may begin more than `reach` offsets before it."""
        stream: list[TopicRecord] = []
        wanted, start = assembler.place_in_stream(member), {(member.topic, member.partition): member.offset - reach}
        async with TopicReader(self.config, self.topics, partition=self.partition, start=start) as reader:
            has_beginning = min(reader.starts.values()) > member.offset - reach
            async for record in (each async for batch in reader.snapshot() for each in batch if each.key == member.key):
                place = assembler.place_in_stream(record)
                if not (place and wanted and place[0] == wanted[0]):
                    continue
                stream.append(record)
                has_beginning = has_beginning or place[1].seq == 0
                if place[1].kind == "end":
                    if record.offset >= member.offset:
                        break
                    stream, has_beginning = [], True  # That was an earlier one under the same key.
        return stream if has_beginning else None

    @property
    def _reads_everything(self) -> bool:
        """Only then does a line that has not come count as missing."""
        picks_records = bool(self.limit or self.key or self.call_id) or self.partition is not None
        return self.start == "beginning" and not self.follow and not picks_records

    def _read(self, record: TopicRecord, assembler: Assembler, joiner: Joiner) -> Iterator[bytes]:
        if (self.key is not None and record.key != self.key) or is_receipt(record):
            return
        if self.call_id and _call_id(record) != self.call_id:
            return
        try:
            if record.topic == self.config.losses_topic:
                yield _loss_line(record)
            elif part := assembler.add(record):
                self.rejected += self._reads_everything and last_header(record.headers, REJECTED) is not None
                yield from joiner.add(part)
        except (NewerLabel, ReportError) as error:
            raise SetupError(f"{record.topic}[{record.partition}]@{record.offset}: {error}") from None


def _loss_line(record: TopicRecord) -> bytes:
    key = record.key.decode(errors="backslashreplace") if record.key else None
    report = msgspec.structs.asdict(LossReport.decode(record.value or b""))
    return json_line({"key": key, "call_id": _call_id(record), **report})


def _call_id(record: TopicRecord) -> str | None:
    return (last_header(record.headers, CALL_ID) or b"").decode(errors="backslashreplace") or None
