"""Holds one call to its caller's budget and rate, and charges its attempts.

A call is checked before it joins the throttle's queue, so one that waits for its caller takes nobody's turn. It is
checked again when its turn comes, and only then counts for the rate. An attempt then keeps its slot until Kafka has its
cost. So a budget is overshot only by the calls that were under way.

What a provider has not reported is estimated from the length of the text. Otherwise a caller could have its answers for
nothing, by hanging up just before each stream's usage. So is an attempt that a crash cut off, by the executor that
finds its mark. Otherwise executors that keep crashing would spend without limit.
"""

import asyncio
import re
import time
from collections.abc import Callable
from typing import Final

from milena.ir import Usage
from milena.topics.attempts import AttemptRecord, Tokens
from milena.topics.config.providers import Provider
from milena.topics.contract import Envelope
from milena.workers.calls.pricing import cost_in_dollars, has_price
from milena.workers.executor.attempt import Delivery, Failure
from milena.workers.executor.quotas import Quotas
from milena.workers.executor.throttle import Permit, Throttle, Ticket

_BYTES_IN_A_TOKEN: Final = 3  # Most text has more, so an estimate errs on the budget's side.
_TOKENS_OF_A_LOST_ANSWER: Final = 1000  # unless its request allows fewer
_OUTPUT_LIMIT: Final = re.compile(rb'"max_?(?:output_?|completion_)?tokens"\s*:\s*(\d{1,9})', re.IGNORECASE)
_WRITTEN_BY_MODEL: Final = re.compile(
    rb'"(?:text|content|delta|thinking|reasoning|reasoning_content|arguments|partial_json|input)"\s*:\s*'
    rb'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
)


class CallQuota:
    def __init__(self, quotas: Quotas, request: Envelope, ticket: Ticket) -> None:
        self.unconfirmed: asyncio.Task[None] | None = None
        """The write of the last attempt's cost, if the caller has a budget."""
        self.lacks_price = False
        """It was turned away because its budget could not be charged for this model."""
        self._quotas, self._caller, self._ticket = quotas, request.call.caller_name, ticket
        if request.call.step_budgets:
            quotas.note_budgets_of_step(self._caller, request.call.step_budgets)
        self._is_free = request.operation == "count_tokens"
        self._is_counted = bool(request.call.attempts)  # for its caller's rate, here or by an earlier choice
        self._was_withheld = False
        self._answered_bytes = 0

    @property
    def has_budget(self) -> bool:
        return self._quotas.has_budget(self._caller) and not self._is_free

    def body_to_send(self) -> bytes:
        return self._ticket.body

    async def permit(self, throttle: Throttle, has_fallback: bool, provider: Callable[[], Provider]) -> Permit | None:
        """`Throttle.permit`, within the caller's limits. A reload may change `provider`. Raises OverQuota."""
        while True:
            self._was_withheld, self._ticket.is_withheld = False, self._is_withheld
            try:
                if self._quotas.is_counting:
                    permit = await self._permit_within_quota(throttle, has_fallback, provider)
                else:  # A reload may bring a quota while it waits.
                    permit = await throttle.permit(self._ticket, has_fallback)
            finally:
                self._ticket.is_withheld = None  # Else the two would keep each other until the next collection.
            if not self._was_withheld:
                return permit

    async def _permit_within_quota(
        self, throttle: Throttle, has_fallback: bool, provider: Callable[[], Provider]
    ) -> Permit | None:
        quotas, caller, ticket = self._quotas, self._caller, self._ticket
        if self.has_budget:
            came_at = ticket.request_time / 1000
            await quotas.await_budget(caller, ticket.is_batch, came_at, lambda: provider().wait_hours)
        self.lacks_price = self.has_budget and not has_price(provider(), ticket.model)
        if self.lacks_price:
            return None
        if self._is_counted:
            return await throttle.permit(ticket, has_fallback)
        async with quotas.room_in_rate(caller, ticket.model, ticket.is_batch):
            permit = await throttle.permit(ticket, has_fallback)
        if permit is None:
            return None
        try:
            self._is_counted = await quotas.claim(caller)
        finally:
            if not self._is_counted:
                throttle.release(permit)
        self._was_withheld = not self._is_counted
        return permit if self._is_counted else None

    def _is_withheld(self) -> bool:
        """The throttle asks this when the call's turn has come."""
        quotas, caller = self._quotas, self._caller
        if quotas.is_counting:
            is_over_budget = self.has_budget and quotas.spent_period(caller) is not None
            self._was_withheld = is_over_budget or not (self._is_counted or quotas.seconds_until_room(caller) == 0)
        return self._was_withheld

    def note_earlier_start(self) -> None:
        """Another executor has counted it for the rate."""
        self._is_counted = True

    def charge_lost_attempt(self, provider: Provider) -> None:
        if self.has_budget:
            tokens = min(self._output_limit() or _TOKENS_OF_A_LOST_ANSWER, _TOKENS_OF_A_LOST_ANSWER)
            self.unconfirmed = self._quotas.charge(self._caller, self._estimate(provider, Tokens(0, tokens), True))

    def _output_limit(self) -> int | None:
        """The highest, since a tool's arguments in the history may have a member of that name too."""
        return max(map(int, _OUTPUT_LIMIT.findall(self._ticket.body)), default=None)

    def note_output(self, data: bytes) -> None:
        """Takes each chunk, or a whole answer."""
        self._answered_bytes += sum(map(len, _WRITTEN_BY_MODEL.findall(data)))

    def charge(self, provider: Provider, attempt: AttemptRecord, outcome: Delivery | Failure | None) -> None:
        if self._quotas.is_counting and not self._is_free:
            self.unconfirmed = self._quotas.charge(self._caller, self._dollars_of(provider, attempt, outcome))

    def _dollars_of(self, provider: Provider, attempt: AttemptRecord, outcome: Delivery | Failure | None) -> float:
        """With no `outcome`, the attempt was interrupted. One that failed is charged only what it reported."""
        dollars, is_whole = attempt.cost_dollars or 0.0, outcome is not None and outcome.error_class is None
        is_exact = isinstance(outcome, Failure) or (is_whole and attempt.cost_dollars is not None)
        if self.has_budget and not is_exact and (attempt.status or 200) < 300:
            for record in outcome.records if isinstance(outcome, Delivery) else ():
                self.note_output(record.value)
            dollars = max(dollars, self._estimate(provider, attempt.usage, is_whole))
        self._answered_bytes = 0
        return dollars

    def once_charged(self, act: Callable[[], None]) -> None:
        """Acts when other executors can know the last attempt's cost."""
        if self.unconfirmed:
            self.unconfirmed.add_done_callback(lambda task: act())
        else:
            act()

    def _estimate(self, provider: Provider, told: Tokens | None, is_whole: bool) -> float:
        """A stream that is not whole may have reported its input alone.

        A tier or a hosted tool with no price leaves the cost unknown. Then the tokens count, at their usual price.
        """
        usage = Usage(self._ticket.text_bytes // _BYTES_IN_A_TOKEN, self._answered_bytes // _BYTES_IN_A_TOKEN)
        if told:
            usage.input_tokens = told.input_tokens or usage.input_tokens
            usage.output_tokens = told.output_tokens if is_whole else max(told.output_tokens, usage.output_tokens)
            usage.cache_read_tokens, usage.cache_write_tokens = told.cache_read_tokens, told.cache_write_tokens
        return cost_in_dollars(provider, self._ticket.model, usage, time.time()) or 0.0
