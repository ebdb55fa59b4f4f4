"""What each caller has used, in all executors together. Each writes to the quotas topic, and reads all of it.

The ledger cannot serve for this. A call's record comes only once a worker has seen its answer, which may take any time,
and a month of records is too much for every start.

*Spend.* After each attempt an executor writes its own running total for that caller and day. The topic is compacted, so
what is left is one record for each caller, day and process. Calls that were made while no executor counted, as before
the first budget was set, are found in the ledger at a start. They are those that came after the topic's newest record.

*Rates.* An executor that sees room in a caller's last minute writes a *claim*, and waits to read it back. All executors
judge each claim by those before it in the topic's one partition, so they agree, and two cannot take the same room.
"""

import asyncio
import itertools
import logging
import time
import uuid
from collections import Counter, defaultdict, deque
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from typing import Final

import msgspec
from aiokafka import TopicPartition

from milena.topics.config import Config
from milena.topics.exceptions import SetupError
from milena.topics.kafka.clients import new_consumer, running
from milena.topics.kafka.describe import require_existing
from milena.topics.kafka.reader import TopicReader, TopicRecord
from milena.topics.kafka.sender import OutgoingRecord, Sender, Unsendable, confirmed
from milena.topics.ledger import CallRecord
from milena.topics.reports import ReportError

_VERSION: Final = 1
_MINUTE: Final = 60.0
_UNITS: Final = 10**12  # in a dollar. Whole numbers add up exactly, so ten calls of a dime use up a dollar.
_DIGITS_OF_PERIOD: Final = {"day": len("2027-01-02"), "month": len("2027-01")}

log = logging.getLogger(__name__)


class _Entry(msgspec.Struct, kw_only=True, tag_field="kind"):
    version: int = _VERSION
    caller: str
    writer: str


class _Spend(_Entry, tag="spend"):
    day: str
    picodollars: int


class _Claim(_Entry, tag="claim"):
    number: int  # among its writer's
    at: float
    limit: int  # as its writer knew it, so that all judge it alike while a new configuration spreads


class _Version(msgspec.Struct):
    version: int = _VERSION


_decode: Final = msgspec.json.Decoder(_Spend | _Claim).decode
_decode_version: Final = msgspec.json.Decoder(_Version).decode


def period_at(period: str, at: float) -> str:
    """The UTC "day" or "month" of a Unix time, as 2027-01-02 or 2027-01."""
    return time.strftime("%Y-%m-%d", time.gmtime(at))[: _DIGITS_OF_PERIOD[period]]


class QuotaLog:
    """Call `open`, and then run `follow` in a task."""

    def __init__(self, config: Config) -> None:
        self._config, self._writer = config, uuid.uuid4().hex
        self._partition = TopicPartition(config.quotas_topic, 0)
        self._parts: dict[tuple[str, str, str], int] = {}  # by day, caller and writer
        self._spent: Counter[tuple[str, str]] = Counter()  # by day or month, and caller
        self._month = ""
        self._starts: defaultdict[str, deque[float]] = defaultdict(deque)  # the granted claims of a caller's minute
        self._claims: defaultdict[str, dict[int, asyncio.Future[bool]]] = defaultdict(dict)  # own, not yet read back
        self._numbers = itertools.count()
        self._writes: set[asyncio.Task[None]] = set()
        self._newest_ms = 0

    async def open(self, resources: AsyncExitStack) -> None:
        """Returns once all that has been used so far is known. Raises SetupError."""
        config = self._config
        await require_existing(config.kafka, [config.quotas_topic], "Read")
        async with AsyncExitStack() as opened:
            self._sender = await opened.enter_async_context(Sender(config, [config.quotas_topic], insists=True))
            consumer = new_consumer(config.kafka, auto_offset_reset="earliest")
            self._consumer = await opened.enter_async_context(running(consumer))
            consumer.assign([self._partition])
            await self._read_to_end()
            await self._count_from_ledger()
            resources.push_async_exit(opened.pop_all())

    async def follow(self) -> None:
        while True:
            await self._read()

    def spent(self, caller: str, period: str) -> float:
        """Dollars, in the present day or month."""
        return self._spent[period_at(period, time.time()), caller] / _UNITS

    def charge(self, caller: str, dollars: float) -> asyncio.Task[None]:
        """It counts here at once. The task ends when other executors can know of it."""
        day = period_at("day", time.time())
        total = self._parts.get((day, caller, self._writer), 0) + round(dollars * _UNITS)
        return self._write_spend(_Spend(caller=caller, writer=self._writer, day=day, picodollars=total))

    def seconds_until_room(self, caller: str, limit: int) -> float:
        starts, room = self._starts[caller], limit - len(self._claims[caller])
        if room <= 0:
            return _MINUTE
        return 0.0 if len(starts) < room else max(starts[-room] + _MINUTE - time.time(), 0.0)

    def claim(self, caller: str, limit: int) -> asyncio.Future[bool]:
        """Whether one more call may start. The future must not be cancelled."""
        claim = _Claim(caller=caller, writer=self._writer, number=next(self._numbers), at=time.time(), limit=limit)
        verdict = self._claims[caller][claim.number] = asyncio.get_running_loop().create_future()
        # Compaction leaves about a minute's claims, for an executor that starts, and may take one before it is read.
        self._write(f"claim/{caller}/{claim.number % limit}", claim)
        asyncio.get_running_loop().call_later(_MINUTE, self._settle, claim, False)
        return verdict

    def _write_spend(self, spend: _Spend) -> asyncio.Task[None]:
        self._note_spend(spend)
        return self._write(f"spend/{spend.day}/{spend.caller}/{spend.writer}", spend)

    def _write(self, key: str, entry: _Entry) -> asyncio.Task[None]:
        async def deliver() -> None:
            record = OutgoingRecord(self._config.quotas_topic, key.encode(), msgspec.json.encode(entry), [], 0)
            try:
                await confirmed(await self._sender.enqueue(record))
            except (SetupError, Unsendable) as error:
                log.error("other executors cannot be told of a caller's use", extra={"cause": str(error)})
                if isinstance(entry, _Claim):
                    self._note_claim(entry)

        task = asyncio.create_task(deliver())
        self._writes.add(task)
        task.add_done_callback(self._writes.discard)
        return task

    async def _read_to_end(self) -> None:
        end = (await self._consumer.end_offsets([self._partition]))[self._partition]
        while await self._consumer.position(self._partition) < end:
            await self._read()

    async def _read(self) -> None:
        for record in (await self._consumer.getmany(timeout_ms=500)).get(self._partition, ()):
            self._note(record)

    def _note(self, record: TopicRecord) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            if _decode_version(record.value or b"").version > _VERSION:
                raise SetupError("An executor of a later release has written to the quotas. Upgrade this one.")
            entry = _decode(record.value or b"")
            self._newest_ms = max(self._newest_ms, record.timestamp)
            if isinstance(entry, _Spend):
                self._note_spend(entry)
            else:
                self._note_claim(entry)

    def _note_spend(self, spend: _Spend) -> None:
        month = spend.day[: _DIGITS_OF_PERIOD["month"]]
        if month > self._month:
            self._month = month
            self._forget_before(period_at("month", time.time()))
        part = (spend.day, spend.caller, spend.writer)
        if (added := spend.picodollars - self._parts.get(part, 0)) > 0:
            self._parts[part] = spend.picodollars
            self._spent[spend.day, spend.caller] += added
            self._spent[month, spend.caller] += added

    def _forget_before(self, month: str) -> None:
        self._parts = {part: units for part, units in self._parts.items() if part[0] >= month}
        self._spent = Counter({period: units for period, units in self._spent.items() if period[0] >= month})

    def _note_claim(self, claim: _Claim) -> None:
        starts = self._starts[claim.caller]
        while starts and starts[0] <= claim.at - _MINUTE:
            starts.popleft()
        is_granted = len(starts) < claim.limit
        if is_granted:
            starts.append(claim.at)
        if claim.writer == self._writer:
            self._settle(claim, is_granted)

    def _settle(self, claim: _Claim, is_granted: bool) -> None:
        if verdict := self._claims[claim.caller].pop(claim.number, None):
            verdict.set_result(is_granted)

    async def _count_from_ledger(self) -> None:
        """Executors that start together find the same sums, and write them under one name, so they count once."""
        month_began = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0).timestamp()
        sums: Counter[tuple[str, str]] = Counter()
        start = await self._ledger_offsets_at(max(self._newest_ms, int(1000 * month_began)))
        async with TopicReader(self._config, [self._config.ledger_topic], start=start) as ledger:
            # A call's spend is written before its ending, so this covers every counted call that the reader will see.
            await self._read_to_end()
            counted_until = self._newest_ms
            async for records in ledger.snapshot():
                for record in records:
                    with suppress(ReportError, ValueError, OverflowError):
                        call = CallRecord.decode(record.value or b"")
                        began = datetime.fromisoformat(call.received_at).timestamp()
                        if call.cost_dollars and call.cost_dollars > 0 and 1000 * began > counted_until:
                            day = period_at("day", began + (call.total_ms or 0) / 1000)
                            sums[day, call.caller] += round(call.cost_dollars * _UNITS)
        writer = f"ledger-after-{counted_until}"
        spends = [_Spend(caller=caller, writer=writer, day=day, picodollars=n) for (day, caller), n in sums.items()]
        await asyncio.gather(*map(self._write_spend, spends))

    async def _ledger_offsets_at(self, milliseconds: int) -> dict[tuple[str, int], int]:
        name = self._config.ledger_topic
        count = (await require_existing(self._config.kafka, [name], "Read"))[name].partitions
        found = await self._consumer.offsets_for_times({TopicPartition(name, n): milliseconds for n in range(count)})
        return {partition: first.offset for partition, first in found.items() if first}
