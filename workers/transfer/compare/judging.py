"""Asks a model about each answer that differs from the logged one, once in each order.

The calls are taken in a fixed order that is as good as random. So where the cap ends the work, those that were judged
are a fair sample, and the next comparison goes on from there.
"""

import asyncio
import sqlite3
from collections.abc import Iterator
from hashlib import sha256
from math import fsum

import msgspec

from milena.ir import parse_json
from milena.ir.model import Json
from milena.topics.config import Config
from milena.topics.config.model import DEFAULT_ROUTE
from milena.workers.transfer.compare.calls import Call, Opinion, Pair, Sample
from milena.workers.transfer.compare.judge_prompt import FORMAT, question, read_preference
from milena.workers.transfer.compare.kept_rulings import KeptRulings, Ruling
from milena.workers.transfer.local_calls import LocalCaller
from milena.workers.transfer.run_choices import RunChoices

_AT_ONCE = 16
_LOOK_SECONDS = 0.1
_FAILURES_IN_A_ROW = 16  # Then the judge is taken to be out of order.


class Judging:
    def __init__(self, config: Config, target: str, max_dollars: float, kept: KeptRulings) -> None:
        self._config, self._target, self._max_dollars, self._kept = config, target, max_dollars, kept
        self._model = msgspec.json.encode(RunChoices(config, DEFAULT_ROUTE, {}).of(target, FORMAT, "chat", None)[:1])
        self._rulings: dict[bytes, asyncio.Task[Ruling | None]] = {}
        self._costs: list[float | None] = []
        self._costs_now: list[float | None] = []
        self._failed = self._failed_in_a_row = 0
        self._error: str | None = None
        self._cannot_keep = False
        self.is_stopping = False

    async def judge(self, sample: Sample) -> Json:
        """Gives the pairs their opinions, and returns the judge's own figures. Raises SetupError."""
        calls = sorted(sample.calls, key=lambda call: sha256(str(call.line).encode()).digest())
        waiting = ((call, pair) for call in calls for pair in call.pairs.values() if pair.needs_judge)
        async with LocalCaller(self._config, max_dollars=self._max_dollars, priority="interactive") as caller:
            work = asyncio.gather(*(self._work(caller, waiting) for _ in range(_AT_ONCE)))
            while not work.done():
                await asyncio.wait([work], timeout=_LOOK_SECONDS)
                if self.is_stopping:
                    caller.stop()
            work.result()
        # Attempts that gave no verdict may have been billed too.
        unkept = max(0.0, round(caller.cap.spent - fsum(filter(None, self._costs_now)), 12))
        return {
            "target": self._target,
            "note": "Figures under `judge` are a model's opinion.",
            "calls": len(self._costs),
            "cost_dollars": _total([*self._costs, unkept]),
            "new_calls": len(self._costs_now),
            "new_cost_dollars": _total([*self._costs_now, unkept]),
            "is_cost_exact": caller.cap.is_spent_exact,
            "max_dollars": self._max_dollars,
            "capped": caller.cap.is_reached,
            "failed": self._failed,
            "error": self._error,
        }

    async def _work(self, caller: LocalCaller, waiting: Iterator[tuple[Call, Pair]]) -> None:
        for call, pair in waiting:
            assert pair.logged
            new_first = await self._ruling(caller, question(call.conversation, pair.new.shown, pair.logged.shown))
            if new_first is None:
                continue
            new_second = await self._ruling(caller, question(call.conversation, pair.logged.shown, pair.new.shown))
            if new_second:
                pair.opinion = _opinion(new_first, new_second)

    def _ruling(self, caller: LocalCaller, body: bytes) -> asyncio.Task[Ruling | None]:
        """Two targets may have given one answer, and it is judged once."""
        key = sha256(self._model + body).digest()
        if key not in self._rulings:
            self._rulings[key] = asyncio.create_task(self._kept_or_new(caller, key, body))
        return self._rulings[key]

    async def _kept_or_new(self, caller: LocalCaller, key: bytes, body: bytes) -> Ruling | None:
        ruling = self._kept.get(key)
        if ruling is None and (ruling := await self._ask(caller, body)):
            self._keep(key, ruling)
            self._costs_now.append(ruling.cost_dollars)
        if ruling:
            self._costs.append(ruling.cost_dollars)
        return ruling

    def _keep(self, key: bytes, ruling: Ruling) -> None:
        """On a full disk it still counts for this comparison, as do those that are being paid for."""
        try:
            self._kept.put(key, ruling)
        except sqlite3.OperationalError as error:
            self._failed += 1
            self._cannot_keep, self._error = True, f"A verdict cannot be kept: {error}"

    async def _ask(self, caller: LocalCaller, body: bytes) -> Ruling | None:
        if (
            self.is_stopping
            or self._cannot_keep
            or caller.cap.is_reached
            or self._failed_in_a_row >= _FAILURES_IN_A_ROW
        ):
            return None
        answer = await caller.ask(FORMAT, body, self._target)
        if answer.status is None:
            return None
        if answer.status >= 400 and not answer.usage:  # With usage it has been billed, and is kept as unusable.
            self._failed += 1
            self._failed_in_a_row += 1
            self._error = parse_json(bytes(answer.response))["error"]["message"]
            return None
        self._failed_in_a_row = 0
        return Ruling(*read_preference(bytes(answer.response)), answer.cost_dollars)


def _opinion(new_first: Ruling, new_second: Ruling) -> Opinion:
    match new_first.preference, new_second.preference:
        case ("unusable", _) | (_, "unusable"):
            return Opinion("unusable")
        case "first", "second":
            return Opinion("better", reason=new_second.reason)
        case "second", "first":
            return Opinion("worse", reason=new_second.reason)
        case "tie", "tie":
            return Opinion("tie", reason=new_second.reason)
    return Opinion("tie", disagreed=True)


def _total(costs: list[float | None]) -> float | None:
    return None if None in costs else round(fsum(filter(None, costs)), 12)
