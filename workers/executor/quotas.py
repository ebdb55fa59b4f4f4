"""The callers' budgets and rates: whether there is room for a call now, and the wait until there is.

Executors keep them because every call passes one, also a backlog that was written before the budget ran out.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Final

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


class Quotas:
    """Call `prepare` before any configuration takes effect and `review` after, and run `run` in a task."""

    def __init__(self, config: Config) -> None:
        self.is_counting = False
        """Once any caller has a quota, all callers' spend is counted, since any may be given a budget later."""
        self._config, self._log = config, QuotaLog(config)
        self._opened, self._changed = asyncio.Event(), asyncio.Event()
        self._spent_since: dict[str, float] = {}  # for the callers whose batch calls wait
        self._rate_queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._held: Counter[tuple[str, str]] = Counter()

    async def prepare(self, config: Config, resources: AsyncExitStack) -> None:
        """Raises SetupError."""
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
        return self.is_counting and caller in self._config.callers and bool(self._config.callers[caller].budgets)

    def spent_period(self, caller: str) -> str | None:
        """The period whose budget is used up, if any is."""
        if not (self.is_counting and caller in self._config.callers):
            return None
        budgets = self._config.callers[caller].budgets.items()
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
                dollars = self._config.callers[caller].budgets[period]
                raise OverQuota(
                    f"The budget has been exceeded: the caller {caller} may spend ${dollars:g} in each UTC {period}.",
                    ErrorClass.QUOTA,
                )
            with self._holding(caller, "budget"), suppress(TimeoutError):
                async with asyncio.timeout(min(patience, _DAY_SECONDS - now % _DAY_SECONDS)):
                    await self._changed.wait()

    async def await_rate(self, caller: str, is_batch: bool) -> None:
        """Raises OverQuota."""
        while limit := self._rate_of(caller):
            if is_batch:
                with self._holding(caller, "rate"):
                    async with self._rate_queues[caller]:  # Only the first in line watches for room.
                        while (limit := self._rate_of(caller)) and (
                            pause := self._log.seconds_until_room(caller, limit)
                        ):
                            await asyncio.sleep(min(pause, _LOOK_SECONDS))
            elif pause := self._log.seconds_until_room(caller, limit):
                message = f"The caller {caller} may make {limit} requests a minute."
                raise OverQuota(message, ErrorClass.RATE_LIMIT, math.ceil(pause))
            if not limit or await asyncio.shield(self._log.claim(caller, limit)):
                return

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
        return self._config.callers[caller].requests_per_minute if caller in self._config.callers else None

    @contextmanager
    def _holding(self, caller: str, cause: str) -> Iterator[None]:
        self._held[caller, cause] += 1
        try:
            yield
        finally:
            self._held[caller, cause] -= 1
