"""What follows when a batch call has heard nothing from its provider for a long time. This reads no clock.

Either its request takes too long, and a repeat would be billed again. Or an outage has swallowed it, and it must not
end in an error. An outage swallows every call that begins while it lasts, even if the model answers again long before
their time is up. So the evidence is the *run* of attempts that began just before and after it, and have had no answer.

    the run                                                      the call
    ---------------------------------------------------------    ---------------------
    has eight attempts or more                                   is lost in an outage
    has two or more, and no later attempt has been answered      is lost in an outage
    has an attempt that was lost                                 is lost in an outage
    any other                                                    has taken too long

Requests that all take too long look just like an outage. So lost calls are held back until the model answers again, and
are then made only once more. Meanwhile one of them at a time is repeated, as a *probe*. They end when the probes have
met silence for an hour, and no new call is left to try.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, takewhile

from milena.workers.executor.model_health import DOUBT_SECONDS, TOO_MANY_FOR_CHANCE

_REMEMBERED_ATTEMPTS = 4096


@dataclass
class SilenceHistory:
    """Of one call."""

    lost_start: float | None = None  # of the attempt that was lost
    is_probe: bool = False


class Silence:
    """Of one model. Its attempts are numbered in the order of their starts."""

    def __init__(self) -> None:
        self._attempts = self._last_lost = 0
        self._unanswered: OrderedDict[int, float] = OrderedDict()  # when each began
        self._latest_answers_start = self._silent_at = 0.0
        self._turn = asyncio.Lock()  # The probe holds it.
        self._probe: SilenceHistory | None = None

    def started(self, now: float) -> int:
        self._attempts += 1
        self._unanswered[self._attempts] = now
        if len(self._unanswered) > _REMEMBERED_ATTEMPTS:
            self._unanswered.popitem(last=False)
        return self._attempts

    def refused(self, attempt: int) -> None:
        """For the rate limit, which is no outage, and no sign either that the model can answer."""
        self._unanswered.pop(attempt, None)

    def answered(self, attempt: int, started_at: float) -> None:
        self._unanswered.pop(attempt, None)
        self._latest_answers_start = max(started_at, self._latest_answers_start)
        if self._probe and not self._awaits_answer(self._probe):
            self.end_probe(self._probe)

    def is_lost(self, call: SilenceHistory, attempt: int, started_at: float, now: float) -> bool:
        """Notes that the attempt has met silence."""
        self._silent_at = now
        if call.lost_start is not None:
            return call.is_probe
        starts, waited = self._unanswered, now - started_at
        earlier = list(takewhile(starts.__contains__, count(attempt - 1, -1)))
        # One that has only just begun may yet be answered.
        later = list(takewhile(lambda each: starts.get(each, now) < now - waited / 2, count(attempt + 1)))
        has_company = bool(later) or any(starts[each] > started_at - waited / 2 for each in earlier)
        is_lost = (
            len(earlier) + 1 + len(later) >= TOO_MANY_FOR_CHANCE
            or (has_company and self._latest_answers_start < started_at)
            or self._last_lost in earlier + later
        )
        if is_lost:
            call.lost_start, self._last_lost = started_at, attempt
        return is_lost

    async def await_turn(self, call: SilenceHistory, has_untried_calls: Callable[[], bool]) -> bool:
        """False if the call is to end. Follow it with `end_probe`, once the call's attempt is over or will not be."""
        if call.lost_start is None:
            return True
        await self._turn.acquire()
        call.is_probe = self._awaits_answer(call)
        is_in_vain = call.is_probe and self._silent_at - call.lost_start > DOUBT_SECONDS and not has_untried_calls()
        if call.is_probe and not is_in_vain:
            self._probe = call
        else:
            self._turn.release()
        return not is_in_vain

    def end_probe(self, call: SilenceHistory) -> None:
        if self._probe is call:
            self._probe = None
            self._turn.release()

    def _awaits_answer(self, call: SilenceHistory) -> bool:
        return call.lost_start is not None and self._latest_answers_start < call.lost_start
