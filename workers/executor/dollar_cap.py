"""Holds the calls of one process to a sum of dollars, although an attempt's cost is known only when it is over.

So each attempt first has dollars set aside, in the order of asking:

    other attempts are under way    it starts once the most that all of them can cost fits into what is left
    none is                         it starts if its likely cost fits, and is told how much it may spend on output.
                                    Otherwise the cap is reached, for good

Both costs begin with the most that the prompt can cost: a token for each byte of its text, what its media may come to,
and the most by which the model's prompts have passed their estimates. The likely cost adds the model's dearest output
so far and a quarter more, and the most adds all the output that the request allows. A model gets one attempt at a time
until it has been paid for once.

An attempt whose media or hosted tools alone may cost more than is left is *passed over*, and the others go on.
"""

import asyncio
import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

_OUTPUT_MARGIN = 1.25


class Forecast(NamedTuple):
    """Of one attempt, in dollars."""

    prompt: float
    """What it is likely to cost."""
    most_text: float
    hidden_prompt: float
    """What the provider may add to it, unless a bill has shown more."""
    least_output: float
    most_output: float
    unseen_prompt: float
    """The most for what its text does not show (unseen_input.py). Infinite if the cost has no known bound."""


class _Dearest(NamedTuple):
    hidden_prompt: float = 0.0
    output: float = 0.0


@dataclass(eq=False)
class Reservation:
    """For one attempt."""

    target: str
    forecast: Forecast
    is_granted: "asyncio.Future[bool]"
    output_dollars: float = math.inf
    """Once it is granted, what its output must be held to."""


class DollarCap:
    def __init__(self, limit: float | None) -> None:
        """With no `limit` it only counts."""
        self.limit = limit
        self.spent = 0.0
        self.is_spent_exact = True  # Or else it is the most that attempts with no bill can have cost.
        self.is_reached = False
        self.has_cut_an_answer = False
        self.passed_over = 0
        self._dearest: dict[str, _Dearest] = {}  # by target
        self._waiting: deque[Reservation] = deque()
        self._set_aside: dict[Reservation, float] = {}
        self._all_set_aside = 0.0

    def reserve(self, target: str, forecast: Forecast) -> Reservation:
        """Await its `is_granted`, and `release` it in any case."""
        reservation = Reservation(target, forecast, asyncio.get_running_loop().create_future())
        self._waiting.append(reservation)
        self._review()
        return reservation

    def spend(self, dollars: float) -> None:
        self.spent = round(self.spent + dollars, 12)

    def learn(self, reservation: Reservation, dollars: float, for_output: float) -> None:
        """From an attempt's bill."""
        earlier = self._dearest.get(reservation.target, _Dearest())
        hidden = dollars - for_output - reservation.forecast.prompt - reservation.forecast.unseen_prompt
        self._dearest[reservation.target] = _Dearest(max(earlier[0], hidden), max(earlier[1], for_output))

    def release(self, reservation: Reservation) -> None:
        self._all_set_aside -= self._set_aside.pop(reservation, 0.0)
        self._review()

    def _review(self) -> None:
        left = math.inf if self.limit is None else self.limit - self.spent
        while self._waiting:
            first = self._waiting[0]
            if not first.is_granted.done() and not self._decide(first, left):  # It may have been cancelled.
                return
            self._waiting.popleft()

    def _decide(self, attempt: Reservation, left: float) -> bool:
        """False if it has to wait for the attempts that are under way."""
        text, likely_output = self._likely_costs(attempt)
        prompt = text + attempt.forecast.unseen_prompt
        if text + likely_output <= left < prompt + likely_output:
            self.passed_over += 1
            attempt.is_granted.set_result(False)
            return True
        most = prompt + max(likely_output, attempt.forecast.most_output)
        if not self._set_aside:
            self.is_reached |= prompt + likely_output > left
            attempt.output_dollars = left - prompt
        elif most + self._all_set_aside > left or self._awaits_first_bill(attempt.target):
            return False
        if not self.is_reached:
            self._set_aside[attempt] = most
            self._all_set_aside += most
        attempt.is_granted.set_result(not self.is_reached)
        return True

    def _likely_costs(self, attempt: Reservation) -> tuple[float, float]:
        """Of its text and of its output."""
        forecast = attempt.forecast
        dearest = self._dearest.get(attempt.target, _Dearest())
        prompt = forecast.most_text + max(dearest.hidden_prompt, forecast.hidden_prompt)
        return prompt, max(_OUTPUT_MARGIN * dearest.output, forecast.least_output)

    def _awaits_first_bill(self, target: str) -> bool:
        return target not in self._dearest and any(each.target == target for each in self._set_aside)
