"""The callers' budgets and rates: whether there is room for a call now, and the wait until there is.

Executors keep them because every call passes one, also a backlog that was written before the budget ran out.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Final
from weakref import WeakValueDictionary

from milena.ir import ErrorClass
from milena.topics.config import Config
from milena.topics.kafka.waiting import once_reachable
from milena.workers.executor.quota_log import QuotaLog
from milena.workers.monitoring.caller_metrics import CallerStatus

_DAY_SECONDS: Final = 24 * 3600
_LOOK_SECONDS: Final = 1.0  # A reload may have raised a rate.


class OverQuota(Exception):
    """The call must end with this error. No other provider would help."""

    def __init__(self, message: str, error_class: ErrorClass, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.error_class, self.retry_after = error_class, retry_after


@dataclass
class _Line:
    """One caller's batch calls to one model, as they wait for its rate."""

    head: asyncio.Lock = field(default_factory=asyncio.Lock)  # Only the call that holds it watches for room.
    let_in: int = 0


class Quotas:
    """Call `prepare` before any configuration takes effect and `review` after, and run `run` in a task."""

    def __init__(self, config: Config) -> None:
        self.is_counting = False
        """Once any caller has a quota, all callers' spend is counted, since any may be given a budget later."""
        self._config, self._log = config, QuotaLog(config)
        self._opened, self._changed = asyncio.Event(), asyncio.Event()
        self._spent_since: dict[str, float] = {}  # for the callers whose batch calls wait
        self._lines: WeakValueDictionary[tuple[str, str], _Line] = WeakValueDictionary()
        self._steps = config.steps.keys()
        self._budgets_of_steps: dict[str, dict[str, float]] = {}  # as their calls have told them
        self._held: Counter[tuple[str, str]] = Counter()

    async def prepare(self, config: Config, resources: AsyncExitStack) -> None:
        """Raises SetupError."""
        self._steps = config.steps.keys()
        if config.has_quotas and not self.is_counting:
            await once_reachable(lambda: self._log.open(resources))
            self.is_counting = True
            self._opened.set()

    async def run(self) -> None:
        await self._opened.wait()
        await self._log.follow()

    def review(self) -> None:
        """A budget may have been raised."""
        self._changed.set()
        self._changed = asyncio.Event()

    def has_budget(self, caller: str) -> bool:
        return self.is_counting and bool(self._budgets_of(caller))

    def note_budgets_of_step(self, step: str, budgets: dict[str, float]) -> None:
        """So that the calls which wait are not set free when their step is renamed."""
        self._budgets_of_steps[step] = budgets

    def _budgets_of(self, caller: str) -> dict[str, float]:
        if caller in self._config.callers:
            return self._config.callers[caller].budgets
        return {} if caller in self._steps else self._budgets_of_steps.get(caller, {})

    def spent_period(self, caller: str) -> str | None:
        """The period whose budget is used up, if any is."""
        if not self.is_counting:
            return None
        budgets = self._budgets_of(caller).items()
        spent = next((period for period, dollars in budgets if self._log.spent(caller, period) >= dollars), None)
        if spent is None:
            self._spent_since.pop(caller, None)
        return spent

    async def await_budget(self, caller: str, is_batch: bool, came_at: float, hours: Callable[[], float]) -> None:
        """As in an outage, a batch call's `hours` count from its arrival or from when the wait began, if that is later.

        So a backlog that needs several days' budgets goes on each day. Raises OverQuota.
        """
        while period := self.spent_period(caller):
            now = time.time()
            patience = max(self._spent_since.setdefault(caller, now), came_at) + 3600 * hours() - now
            if not is_batch or patience <= 0:
                dollars = self._budgets_of(caller)[period]
                raise OverQuota(
                    f"The budget has been exceeded: the caller {caller} may spend ${dollars:g} in each UTC {period}.",
                    ErrorClass.QUOTA,
                )
            with self._holding(caller, "budget"), suppress(TimeoutError):
                async with asyncio.timeout(min(patience, _DAY_SECONDS - now % _DAY_SECONDS)):
                    await self._changed.wait()

    def seconds_until_room(self, caller: str, promised: int = 0) -> float:
        """In the caller's rate, for one more call beside those that are `promised` room."""
        limit = self._rate_of(caller)
        return self._log.seconds_until_room(caller, limit - promised) if limit else 0.0

    @asynccontextmanager
    async def room_in_rate(self, caller: str, model: str, is_batch: bool) -> AsyncIterator[None]:
        """A call waits for its turn within this, and then makes its `claim`. Raises OverQuota.

        Only as many batch calls are let in as there is room for. They are counted by model, since one may be down.
        """
        if not (is_batch and self._rate_of(caller)):
            if pause := self.seconds_until_room(caller):
                message = f"The caller {caller} may make {self._rate_of(caller)} requests a minute."
                raise OverQuota(message, ErrorClass.RATE_LIMIT, math.ceil(pause))
            yield
            return
        line = self._lines.setdefault((caller, model), _Line())
        with self._holding(caller, "rate"):
            async with line.head:
                while pause := self.seconds_until_room(caller, line.let_in):
                    await asyncio.sleep(min(pause, _LOOK_SECONDS))
        line.let_in += 1
        try:
            yield
        finally:
            line.let_in -= 1

    async def claim(self, caller: str) -> bool:
        """Counts a call that is about to start. False if another has taken the room."""
        limit = self._rate_of(caller)
        if not limit:
            return True
        return not self.seconds_until_room(caller) and await asyncio.shield(self._log.claim(caller, limit))

    def charge(self, caller: str, dollars: float) -> asyncio.Task[None] | None:
        """If the caller has a budget, its attempt is under way until the task has ended."""
        if dollars <= 0:
            return None
        written = self._log.charge(caller, dollars)
        return written if self.has_budget(caller) else None

    def status(self) -> dict[str, CallerStatus]:
        return {
            name: CallerStatus(
                caller.budgets,
                {period: self._log.spent(name, period) for period in caller.budgets},
                {cause: self._held[name, cause] for cause in ("budget", "rate")},
            )
            for name, caller in self._config.callers.items()
            if self.is_counting and caller.has_quota
        }

    def _rate_of(self, caller: str) -> int | None:
        rules = self._config.callers.get(caller)
        return rules.requests_per_minute if rules else None

    @contextmanager
    def _holding(self, caller: str, cause: str) -> Iterator[None]:
        self._held[caller, cause] += 1
        try:
            yield
        finally:
            self._held[caller, cause] -= 1
