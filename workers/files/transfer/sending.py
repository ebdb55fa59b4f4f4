"""Sends the exchanges in files, each whole or not at all."""

import os
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import msgspec

from milena.topics.config import Config
from milena.topics.contract import ContractError, read_envelope
from milena.topics.kafka.sender import OutgoingRecord, Sender, Unsendable
from milena.workers.files.exceptions import Rejected
from milena.workers.files.exchange import Exchange
from milena.workers.files.read.containers import FileRecords
from milena.workers.files.read.inputs import Inputs, list_files
from milena.workers.files.read.parsing import UNUSABLE, problem_of, read_record
from milena.workers.files.records import UnusableRecord
from milena.workers.files.transfer.encoding import RecordMaker, UnkeyedRecord, other_members
from milena.workers.files.transfer.label import VERSION, Label


@dataclass
class SendTotals:
    sent: int = 0
    records: int = 0
    rejected: int = 0
    skipped: int = 0


class Send:
    """One run of `milena send`."""

    def __init__(self, config: Config, route: str, to: tuple[str, ...], headers: Mapping[str, bytes]) -> None:
        self.totals = SendTotals()
        self._config = config
        self._headers = headers
        self._maker = RecordMaker(config, route, to, headers)
        self._run = f"{time.time_ns() // 1_000_000:013d}-{os.urandom(4).hex()}"

    async def send(self, inputs: Inputs, report: Callable[[UnusableRecord], None]) -> dict[tuple[str, int], int]:
        """Sends every usable line, reports every other, and gives the last offset written to each partition."""
        async with Sender(self._config, self._maker.topics.values()) as sender:
            held = None  # One line is held back, so that the last can be marked as such.
            for line in self._sendable(inputs, sender, report):
                if held:
                    await self._send_line(sender, *held, last=False)
                held = line
            if held:
                await self._send_line(sender, *held, last=True)
        return sender.last_offsets

    def _sendable(
        self, inputs: Inputs, sender: Sender, report: Callable[[UnusableRecord], None]
    ) -> Iterator[tuple[Exchange, list[UnkeyedRecord]]]:
        for record in FileRecords(list_files(inputs.paths).files, inputs.encoding):
            try:
                exchange = read_record(record, inputs)
                yield exchange, self._checked_records(exchange, sender)
            except UNUSABLE as error:
                problem = problem_of(record, error)
                self.totals.skipped += problem.skipped
                self.totals.rejected += not problem.skipped
                report(problem)

    def _checked_records(self, exchange: Exchange, sender: Sender) -> list[UnkeyedRecord]:
        try:
            unkeyed = self._maker.unkeyed_records(exchange)
            # Chunks differ only in size, so the largest stands for all. It gets the longest label that it could.
            by_size = sorted(unkeyed, key=lambda record: len(record.value))
            largest = {record.envelope.kind: record for record in by_size}
            for record in self._records(exchange, list(largest.values()), number=2**62, last=True):
                sender.check(record)
                read_envelope(record.headers)
        except Unsendable as error:
            raise Rejected("too-large", str(error)) from None
        except ContractError as error:
            raise Rejected(error.code, str(error)) from None
        except UnicodeEncodeError:
            raise Rejected("invalid-encoding", "the record holds half of a UTF-16 surrogate pair") from None
        return unkeyed

    async def _send_line(self, sender: Sender, exchange: Exchange, unkeyed: list[UnkeyedRecord], *, last: bool) -> None:
        for record in self._records(exchange, unkeyed, self.totals.sent + 1, last):
            await sender.send(record)
            self.totals.records += 1
        self.totals.sent += 1

    def _records(
        self, exchange: Exchange, unkeyed: list[UnkeyedRecord], number: int, last: bool
    ) -> Iterator[OutgoingRecord]:
        paired = exchange.request is not None and exchange.answered
        label = Label(version=VERSION, run=self._run, number=number, side="requests", paired=paired, last=last)
        members = other_members(exchange)
        # An answer that comes out alone, or as a dead letter, must still say whose it is.
        of_answer = {name: members[name] for name in members if name == "id" or not paired}
        labels = {
            "requests": msgspec.structs.replace(label, members=members).header(),
            "responses": msgspec.structs.replace(label, side="responses", members=of_answer).header(),
        }
        key = _key(exchange, unkeyed)
        for side, envelope, value in unkeyed:
            headers = [*self._headers.items(), *envelope.headers(), labels[side]]  # Of two alike the last counts.
            yield OutgoingRecord(self._maker.topics[side], key, value, headers)


def _key(exchange: Exchange, unkeyed: list[UnkeyedRecord]) -> bytes:
    """The line's id. For a line with none its position is not enough: two sends at once would mix their streams."""
    if exchange.id not in (None, ""):
        return exchange.key.encode()
    checksum = zlib.crc32(b"".join(record.value for record in unkeyed))
    return f"{exchange.key}-{checksum:08x}".encode()
