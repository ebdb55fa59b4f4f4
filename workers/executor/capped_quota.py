"""Holds one call to a cap on dollars, in place of its caller's quota.

Where the dollars that are left could not pay for the longest answer that a request allows, the request is sent with a
lower limit on its output. An answer that ends before that limit is the answer that it would have had anyway.
"""

import math
import re
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Final

from milena.ir import ErrorClass, Usage, parse_json
from milena.ir.formats import get_format
from milena.ir.jsonio import dump
from milena.ir.losses.report import Report
from milena.ir.model.request import Request
from milena.ir.model.settings import Settings
from milena.ir.profiles.rules import Rules
from milena.topics.attempts import AttemptRecord, Tokens
from milena.topics.config.providers import Provider
from milena.topics.contract import Envelope
from milena.topics.kafka.sender import OutgoingRecord
from milena.workers.calls.metering import Charges, tier_among
from milena.workers.calls.pricing import context_window, cost_in_dollars
from milena.workers.executor.attempt import Delivery, Failure
from milena.workers.executor.call import ProviderServices
from milena.workers.executor.call_quota import CallQuota
from milena.workers.executor.dollar_cap import DollarCap, Forecast, Reservation
from milena.workers.executor.quotas import OverQuota
from milena.workers.executor.state_machine import Remedy
from milena.workers.executor.throttle import Permit, Throttle, Ticket
from milena.workers.executor.unseen_input import bytes_of_media, most_tokens_of_media, most_unseen_tokens

LOWEST_LIMIT_OF_A_MODEL: Final = 1024

_REFUSALS: Final = (400, 413, 422)
_TOKENS_OF_AN_UNLIMITED_ANSWER: Final = 131_072  # from a model whose own limit is not known
_TOKENS_OF_AN_UNKNOWN_CONTEXT: Final = 1_048_576
_TOKENS_OF_A_SHORT_ANSWER: Final = 100
_HIDDEN_TOKENS: Final = 1000  # such as a provider's own words on tools
_NO_DEARER: Final = ("flex", "batch", "standard_only")  # than the standard tier
_ALWAYS_SEARCHES: Final = re.compile(r"\b(search|deep-research|sonar|compound|online)\b")
_NAMES_THE_LIMIT: Final = re.compile(rb"(max|maximum|output|completion|new)[_ ]?tokens", re.I)
_THINKING_BUDGET: Final = re.compile(rb'"budget_tokens"\s*:\s*(\d{1,9})')  # Claude refuses a limit below it.
_ENDS_AT_LIMIT: Final = re.compile(
    rb'"(?:finish|stop)_?reason"\s*:\s*"(?:length|max_tokens)"|"status"\s*:\s*"incomplete"', re.IGNORECASE
)


class CappedQuota(CallQuota):
    def __init__(
        self, cap: DollarCap, services: ProviderServices, request: Envelope, ticket: Ticket, rules: Rules
    ) -> None:
        super().__init__(services.quotas, request, ticket)
        self.is_under_way = False
        self.highest_limit = math.inf
        """Of those that may be added, if the provider has refused a higher one."""
        self._cap, self._target, self._rules = cap, f"{services.name}/{ticket.model}", rules
        self._format, self._has_output = get_format(services.provider.format), request.operation == "chat"
        self._reservation: Reservation | None = None
        self._dollars_a_token = 0.0  # of output
        self._lowered_limit: int | None = None  # of the last attempt, as are its tokens
        self._output_tokens = 0

    @property
    def has_budget(self) -> bool:
        return self._cap.limit is not None and not self._is_free

    async def permit(self, throttle: Throttle, has_fallback: bool, provider: Callable[[], Provider]) -> Permit | None:
        try:
            if self.has_budget:
                self._reservation = self._cap.reserve(self._target, self._forecast(provider()))
                if not await self._reservation.is_granted:
                    raise OverQuota("The cap on dollars has been reached.", ErrorClass.QUOTA)
            permit = await throttle.permit(self._ticket, has_fallback)
            self.is_under_way = permit is not None
            return permit
        finally:
            if not self.is_under_way:
                self._release()

    def body_to_send(self) -> bytes:
        self._lowered_limit = self._affordable_limit()
        if self._lowered_limit is None:
            return self._ticket.body
        request = self._read_request()
        request.settings["max_tokens"] = self._lowered_limit
        if request.rest and "max_tokens" in request.rest:  # Chat's older name, which some servers prefer
            request.rest["max_tokens"] = self._lowered_limit
        body: bytes = dump(self._format.write_request(request, True, self._rules, Report()))
        return body

    def has_cut(self, records: Iterable[OutgoingRecord]) -> bool:
        """Whether the answer ends at the cap's limit, and not at one of the request's or the model's."""
        if self._lowered_limit is None or 0 < self._output_tokens < self._lowered_limit // 2:
            return False
        return any(_ENDS_AT_LIMIT.search(record.value) for record in records)

    def suspect_limit(self, ending: Delivery | Failure | None) -> int | None:
        """The limit that was added, if the provider has refused the request and that may be why.

        Each server words this differently. So only at the lowest limit does it count whether the refusal names it.
        """
        if self._lowered_limit is None or self._output_limit() or not isinstance(ending, Failure):
            return None
        names_it = ending.error_class is not ErrorClass.CONTEXT_OVERFLOW and _NAMES_THE_LIMIT.search(ending.body)
        is_possible = self._lowered_limit > LOWEST_LIMIT_OF_A_MODEL or names_it
        return self._lowered_limit if ending.status in _REFUSALS and is_possible else None

    def charge(self, provider: Provider, attempt: AttemptRecord, outcome: Delivery | Failure | None) -> None:
        dollars = self._dollars_of(provider, attempt, outcome)
        self._output_tokens = attempt.usage.output_tokens if attempt.usage else 0
        if self._reservation and (dollars or isinstance(outcome, Delivery)):
            self._cap.learn(self._reservation, dollars, min(dollars, self._output_tokens * self._dollars_a_token))
        if self._reservation and outcome and _may_be_billed_more(attempt, outcome):
            forecast, self._cap.is_spent_exact = self._reservation.forecast, False
            prompt = forecast.most_text + forecast.hidden_prompt + forecast.unseen_prompt
            dollars = max(dollars, prompt + min(forecast.most_output, self._reservation.output_dollars))
        self._cap.spend(dollars)

    def once_charged(self, act: Callable[[], None]) -> None:
        self.is_under_way = False
        self._release()
        act()

    def _forecast(self, provider: Provider) -> Forecast:
        prompt = self._estimate(provider, Tokens(0, 0), True)
        window = context_window(provider, self._ticket.model) or _TOKENS_OF_AN_UNKNOWN_CONTEXT
        unseen, media_bytes = self._unseen(window)
        text = max(len(self._ticket.body) - media_bytes, 1)  # Digits can take a token for each byte.
        tokens = text + (window if unseen == math.inf else int(unseen))
        most_text, most_prompt = self._most_dollars(provider, text, 0), self._most_dollars(provider, tokens, 0)
        if most_prompt == math.inf or (most_prompt and unseen == math.inf):
            return Forecast(prompt, 0.0, 0.0, 0.0, 0.0, math.inf)
        if not self._has_output:
            return Forecast(prompt, most_text, 0.0, 0.0, 0.0, most_prompt - most_text)
        hidden = self._most_dollars(provider, _HIDDEN_TOKENS, 0)
        most, thinking = self._longest_answer(), max(map(int, _THINKING_BUDGET.findall(self._ticket.body)), default=0)
        least = min(most, _TOKENS_OF_A_SHORT_ANSWER + thinking)
        self._dollars_a_token = (self._most_dollars(provider, tokens, most) - most_prompt) / most
        for_all = self._dollars_a_token * (self._settings.get("choices") or 1)
        return Forecast(prompt, most_text, hidden, least * for_all, most * for_all, most_prompt - most_text)

    def _unseen(self, window: int) -> tuple[float, int]:
        """The most tokens for what is not text, and the bytes that this takes in the body."""
        if not self._has_output:
            assert self._format.embeddings is not None
            inputs = self._format.embeddings.read_request(parse_json(self._ticket.body, exact=True)).inputs
            tokens = sum(most_tokens_of_media(each.parts, window) for each in inputs)
            return tokens, sum(bytes_of_media(each.parts) for each in inputs)
        if _ALWAYS_SEARCHES.search(self._ticket.model):
            return math.inf, 0
        messages = (*self._request.system, *self._request.messages)
        return most_unseen_tokens(self._request, window), sum(bytes_of_media(each.parts) for each in messages)

    def _most_dollars(self, provider: Provider, input_tokens: int, output_tokens: int) -> float:
        """At the tier that the request asks for, if all of the prompt is written to a cache. Infinite if not known."""
        asked = (self._settings.get("speed"), self._settings.get("service_tier")) if self._has_output else ()
        tier, body = tier_among(asked), self._ticket.body
        charges = Charges(tier=None if tier in _NO_DEARER else tier, is_us_only=b'"inference_geo"' in body)
        plain, cached = Usage(input_tokens, output_tokens), Usage(input_tokens, output_tokens)
        cached.cache_write_tokens = input_tokens
        cached.cache_write_lifetimes = {"1h": input_tokens} if b'"1h"' in body else None
        costs = [cost_in_dollars(provider, self._ticket.model, each, time.time(), charges) for each in (plain, cached)]
        return math.inf if costs[0] is None else max(costs[0], costs[1] or 0.0)

    def _affordable_limit(self) -> int | None:
        """None if the request may go as it is."""
        if not (self._reservation and self._dollars_a_token):
            return None
        tokens = self._reservation.output_dollars / self._dollars_a_token / (self._settings.get("choices") or 1)
        return int(min(tokens, self.highest_limit)) if tokens < self._longest_answer() else None

    def _longest_answer(self) -> int:
        return self._output_limit() or self._rules.max_max_tokens or _TOKENS_OF_AN_UNLIMITED_ANSWER

    def _output_limit(self) -> int | None:
        limit = self._settings.get("max_tokens", 0)
        return limit if limit > 0 else None  # To llama.cpp, -1 is no limit.

    @property
    def _settings(self) -> Settings:
        """They are read and not searched for, since a tool's arguments may have the same names."""
        return self._request.settings

    @cached_property
    def _request(self) -> Request:
        return self._read_request()

    def _read_request(self) -> Request:
        return self._format.read_request(parse_json(self._ticket.body, exact=True), self._ticket.model)

    def _release(self) -> None:
        if self._reservation:
            self._cap.release(self._reservation)
            self._reservation = None


def _may_be_billed_more(attempt: AttemptRecord, outcome: Delivery | Failure) -> bool:
    """Than it has reported. The text of an answer with no counts says nothing of its hidden reasoning."""
    if isinstance(outcome, Delivery):
        return attempt.usage is None or outcome.error_class is not None
    was_answered = attempt.status == 200 and outcome.remedy is Remedy.NONE and outcome.status >= 500
    return not attempt.cost_dollars and (outcome.is_in_doubt or was_answered)
