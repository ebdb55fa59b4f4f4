"""Decides when each of a provider's calls may start.

The provider's slots and its configured limits are shared by all its models. Each model also has a pace and a breaker of
its own, so one that refuses or fails holds up no other.

Calls wait in a queue for their model and their priority, the oldest request first, so that a retry does not go to the
back. When there is a free slot and the pace allows it, the oldest interactive call starts. One start in ten goes to a
batch call that waits, so that a backlog always moves. Nothing polls: `_review` runs whenever something changes, and
sets one timer for the moment at which time alone will change the answer.

A backlog may allow more calls than the CPU can make. Each pass of the event loop would then serve all the slots, and an
interactive call needs many passes. So only a few batch calls start in each pass, which keeps the passes short.
While there are interactive calls, a backlog also rests between those passes (../cpu_share.py).

While a model is resting, or has asked for a long pause, a call may be *turned away*. That happens at once to a call
that has a fallback, and to the others when the outage has outlasted their patience.
"""

import asyncio
import heapq
import logging
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from milena.ir import ErrorClass, Usage
from milena.topics.config.providers import Provider
from milena.workers.cpu_share import CpuShare
from milena.workers.executor.model_health import FailureHistory, ModelHealth
from milena.workers.executor.pacing import Charge, Pace
from milena.workers.executor.state_machine import OF_THE_ACCOUNT, WORTH_A_FALLBACK_SECONDS
from milena.workers.monitoring.logs import LimitedLog
from milena.workers.monitoring.metrics import MODEL_NAME

_INTERACTIVE_STARTS_IN_A_ROW = 9
_BATCH_STARTS_IN_A_PASS = 4
_LOG_SECONDS = 60
_INTERACTIVE_OUTAGE_SECONDS = 20  # Someone is waiting, and would rather hear that the model is down.
_REMEMBERED_MODELS = 256  # that have no calls. A request may name any model.
_OF_THE_MODEL = (ErrorClass.OVERLOADED, ErrorClass.TIMEOUT, ErrorClass.SERVER)
_FORMATS_WITH_FREE_CACHE_READS = ("anthropic", "bedrock")
_MEDIA_BYTES = 6000  # An image or a page has about the tokens of so much text, however large it is.
_MEDIA = re.compile(rb'(?:base64,|"(?:data|bytes)": ?")[A-Za-z0-9+/]{%d,}' % _MEDIA_BYTES)

log = logging.getLogger(__name__)


@dataclass
class Ticket:
    """What the throttle knows of one call, through all its attempts."""

    model: str
    is_batch: bool
    request_time: int  # its record's timestamp
    body: bytes
    call_id: str | None = None
    history: FailureHistory = field(default_factory=FailureHistory)
    is_withheld: Callable[[], bool] | None = None  # If so when its turn comes, it is turned away and uses no pace.
    _text_bytes: int | None = None

    @property
    def loggable_model(self) -> str | None:
        """A model's name may be a caller's own text."""
        return self.model if MODEL_NAME.fullmatch(self.model) else None

    @property
    def text_bytes(self) -> int:
        if self._text_bytes is None:
            media = (each.end() - each.start() - _MEDIA_BYTES for each in _MEDIA.finditer(self.body))
            self._text_bytes = len(self.body) - sum(media)
        return self._text_bytes

    def take_body(self, body: bytes) -> None:
        """In place of its reference."""
        self.body, self._text_bytes = body, None


@dataclass(order=True)
class _Waiter:
    request_time: int
    ticket: Ticket = field(compare=False)
    has_fallback: bool = field(compare=False)
    decision: "asyncio.Future[Permit | None]" = field(compare=False)


class _Model(ModelHealth):
    def __init__(self) -> None:
        super().__init__()
        self.queues: tuple[list[_Waiter], list[_Waiter]] = ([], [])  # interactive and batch
        self.logged_at: dict[ErrorClass, float] = {}

    def is_rested_for(self, is_batch: bool) -> bool:
        """Trouble with the account is told at once and costs nothing, so an interactive call may go and see."""
        return self.breaker.is_open and (is_batch or self.cause not in OF_THE_ACCOUNT)

    def has_untried_calls(self) -> bool:
        return any(not (each.ticket.history.count or each.decision.done()) for queue in self.queues for each in queue)


@dataclass
class Permit:
    """Leave to make one attempt."""

    ticket: Ticket
    model: _Model
    charge: Charge
    is_trial: bool
    assignment: int


class Throttle:
    def __init__(self, name: str, provider: Provider, cpu: CpuShare | None = None) -> None:
        """All of an executor's throttles have the same `cpu`. Where no call is interactive, none is needed."""
        self.slots = 0
        self.running = 0
        """The attempts under way on the partitions that are owned now."""
        self._name, self._provider = name, provider
        self._pace = Pace(provider.requests_per_minute, provider.tokens_per_minute)
        self._models: dict[str, _Model] = {}
        self._with_waiters: dict[_Model, None] = {}
        self._assignment = 0
        self._is_removed = False
        self._interactive_starts = 0  # in a row, while a batch call was waiting
        self._batch_starts = 0  # in this pass of the event loop
        self._cpu, self._batch_rests_until = cpu, 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._log = LimitedLog(log)

    @property
    def is_resting(self) -> bool:
        return any(model.breaker.is_open for model in self._models.values())

    @property
    def has_waiting_calls(self) -> bool:
        return bool(self._with_waiters)

    @property
    def rate(self) -> float:
        """The calls a second that may start, for the model that is held back most."""
        return min([self._pace.rate, *(model.pace.rate for model in self._models.values())])

    def longest_wait(self, is_batch: bool) -> float:
        """The age in seconds of the oldest request that waits for its turn."""
        waiters = (each for model in self._with_waiters for each in model.queues[is_batch])
        oldest = min((each.request_time for each in waiters if not each.decision.done()), default=math.inf)
        return max(time.time() - oldest / 1000, 0)

    def configure(self, provider: Provider | None) -> None:
        """Other settings may be the repair that its calls have waited for. With none, every call is turned away."""
        self._is_removed = provider is None
        if provider and provider != self._provider:
            self._provider = provider
            self._pace.set_limits(provider.requests_per_minute, provider.tokens_per_minute)
        for model in self._models.values():
            model.breaker.rests_until = 0.0
            self._turn_away(model)
        self._review()

    def set_share(self, share: float, slots: int) -> None:
        """This executor's part of the rate limits, and of the calls at once."""
        self._pace.share, self.slots = share or self._pace.share, slots
        self._review()

    def hand_over(self) -> None:
        """The calls under way now use up the slots of their partitions' next owners."""
        self._assignment += 1
        self.running = self.slots = 0

    async def permit(self, ticket: Ticket, has_fallback: bool) -> Permit | None:
        """Waits for the call's turn, which it must end with `release`. None if the call is turned away."""
        model = self._model(ticket.model)
        ticket.history.taken_up_at = ticket.history.taken_up_at or self._loop.time()
        waiter = _Waiter(ticket.request_time, ticket, has_fallback, self._loop.create_future())
        if self._is_turned_away(model, waiter):
            return None
        if self._cpu and not ticket.is_batch:
            self._cpu.note_interactive(self._loop.time())
        heapq.heappush(model.queues[ticket.is_batch], waiter)
        self._with_waiters[model] = None
        self._review()
        try:
            return await waiter.decision
        except asyncio.CancelledError:
            if not waiter.decision.cancelled() and (granted := waiter.decision.result()):
                self.release(granted)
            # Behind a call that waits for hours, those that have gone would pile up with their bodies.
            queue = model.queues[ticket.is_batch]
            queue[:] = [each for each in queue if not each.decision.done()]
            heapq.heapify(queue)
            raise

    def release(self, permit: Permit) -> None:
        if permit.assignment == self._assignment:
            self.running -= 1
        if permit.is_trial:
            permit.model.breaker.trial_until = 0.0
        self._review()

    def note_content(self, permit: Permit) -> None:
        """The model has begun a good answer, or has refused a request for the request's own fault."""
        was_resting = permit.model.breaker.is_open
        permit.model.answered(permit.charge.at, self._loop.time(), permit.ticket.history.count > 0)
        if was_resting:
            self._log.info("a model answers again", None, self._log_facts(permit))
            self._review()

    def note_usage(self, permit: Permit, usage: Usage) -> None:
        counts_cache_reads = self._provider.counts_cache_reads
        if counts_cache_reads is None:
            counts_cache_reads = self._provider.format not in _FORMATS_WITH_FREE_CACHE_READS
        free = 0 if counts_cache_reads else min(usage.cache_read_tokens or 0, usage.input_tokens)
        self._pace.settle(self._loop.time(), permit.charge, usage.input_tokens - free, usage.output_tokens)

    def note_failure(self, permit: Permit, cause: ErrorClass, retry_after: float | None, may_be_own: bool) -> int:
        """Gives the number of attempts that the call has used up by this."""
        now, model, ticket = self._loop.time(), permit.model, permit.ticket
        self.note_usage(permit, Usage())
        used_up = 0  # Waiting for one's turn uses up no attempt.
        if cause is ErrorClass.RATE_LIMIT:
            model.pace.refused(now, retry_after)
        elif cause in _OF_THE_MODEL or cause in OF_THE_ACCOUNT:
            was_resting = model.breaker.is_open
            own_faults = model.failed(ticket.history, cause, permit.charge.at, now, permit.is_trial, may_be_own)
            used_up = own_faults if ticket.is_batch else 1
            if model.breaker.is_open and not was_resting:
                facts = self._log_facts(permit) | {"reason": cause}
                self._log.warning("a model is rested, and its batch calls wait", None, facts)
            # Too few calls to rest their model wait just as long, and the cause may change during a rest.
            if not used_up and now - model.logged_at.get(cause, -math.inf) > _LOG_SECONDS:
                model.logged_at[cause] = now
                self._log.warning("a batch call failed, and waits", cause, self._log_facts(permit) | {"reason": cause})
        else:
            self.note_content(permit)
            used_up = 1
        self._turn_away(model)
        return used_up

    def _model(self, name: str) -> _Model:
        """The one that was used last is kept longest."""
        model = self._models[name] = self._models.pop(name) if name in self._models else _Model()
        if len(self._models) > _REMEMBERED_MODELS + len(self._with_waiters):
            del self._models[next(each for each, idle in self._models.items() if idle not in self._with_waiters)]
        return model

    def _review(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        now = self._loop.time()
        while self.running < self.slots and self._with_waiters:
            model, waiter, start = self._next_in_turn(now)
            if model is None or waiter is None or start > now:
                self._timer = self._loop.call_at(start, self._review) if start < math.inf else None
                return
            if waiter.ticket.is_withheld and waiter.ticket.is_withheld():
                waiter.decision.set_result(None)
                continue
            if waiter.ticket.is_batch and not self._fits_in_this_pass():
                return
            self._grant(model, waiter, now)

    def _fits_in_this_pass(self) -> bool:
        if self._batch_starts == 0:
            self._loop.call_soon(self._begin_pass)
        self._batch_starts += 1
        return self._batch_starts <= _BATCH_STARTS_IN_A_PASS

    def _begin_pass(self) -> None:
        self._batch_starts, now = 0, self._loop.time()
        if self._cpu and (rest := self._cpu.rest_seconds(now)):
            self._batch_rests_until = now + rest
        self._review()

    def _next_in_turn(self, now: float) -> tuple[_Model | None, _Waiter | None, float]:
        """The call whose turn it is, and when it may start. If no model is ready, only when the first will be."""
        is_batchs_turn = self._interactive_starts >= _INTERACTIVE_STARTS_IN_A_ROW
        ready, soonest = [], math.inf
        for model in list(self._with_waiters):
            for is_batch, queue in zip((False, True), model.queues, strict=True):
                while queue and queue[0].decision.done():
                    heapq.heappop(queue)
                if not queue:
                    continue
                start = max(model.pace.next_start, self._batch_rests_until) if is_batch else model.pace.next_start
                if model.is_rested_for(is_batch):
                    start = max(start, model.breaker.rests_until, model.breaker.trial_until)
                if start <= now:
                    ready.append((model, queue[0]))
                else:
                    soonest = min(soonest, start)
            if not any(model.queues):
                del self._with_waiters[model]
        if not ready:
            return None, None, soonest
        model, waiter = min(ready, key=lambda each: (each[1].ticket.is_batch != is_batchs_turn, each[1].request_time))
        return model, waiter, min(self._pace.start_for(self._charged_bytes(waiter)), soonest)

    def _grant(self, model: _Model, waiter: _Waiter, now: float) -> None:
        is_batch = waiter.ticket.is_batch
        is_trial = model.is_rested_for(is_batch)
        if is_trial:  # The oldest call may be the very one that always fails.
            waiting = (each for each in model.queues[is_batch] if not each.decision.done())
            waiter = min(waiting, key=lambda each: each.ticket.history.count)
            model.breaker.begin_trial(now)
        self.running += 1
        has_passed_batch = not is_batch and any(each.queues[1] for each in self._with_waiters)
        self._interactive_starts = self._interactive_starts + 1 if has_passed_batch else 0
        model.pace.start(now, 0)
        charge = self._pace.start(now, self._charged_bytes(waiter))
        waiter.decision.set_result(Permit(waiter.ticket, model, charge, is_trial, self._assignment))
        if is_trial:
            self._turn_away(model)

    def _charged_bytes(self, waiter: _Waiter) -> int:
        return waiter.ticket.text_bytes if self._provider.tokens_per_minute else 0

    def _turn_away(self, model: _Model) -> None:
        if self._is_removed or model.breaker.is_open or model.pace.paused_until > self._loop.time():
            for waiter in (*model.queues[0], *model.queues[1]):
                if not waiter.decision.done() and self._is_turned_away(model, waiter):
                    waiter.decision.set_result(None)

    def _is_turned_away(self, model: _Model, waiter: _Waiter) -> bool:
        now, breaker, ticket = self._loop.time(), model.breaker, waiter.ticket
        if self._is_removed:
            return True
        is_resting = breaker.is_open and now < breaker.rests_until
        if waiter.has_fallback:
            is_on_trial = breaker.is_open and now < breaker.trial_until
            return is_resting or is_on_trial or model.pace.paused_until - now > WORTH_A_FALLBACK_SECONDS
        if not (is_resting and model.is_rested_for(ticket.is_batch)):
            return False
        if ticket.is_batch:
            waited = min(breaker.outage_seconds, time.time() - ticket.request_time / 1000)
            return waited > 3600 * self._provider.wait_hours
        return breaker.outage_seconds > min(self._provider.retry_seconds, _INTERACTIVE_OUTAGE_SECONDS)

    def _log_facts(self, permit: Permit) -> dict[str, object]:
        return {"provider": self._name, "model": permit.ticket.loggable_model, "call_id": permit.ticket.call_id}
