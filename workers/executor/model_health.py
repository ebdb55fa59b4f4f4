"""How one model is doing, and whether a failure is its fault or the request's. This reads no clock.

A batch call must use up no attempt in an outage, and yet a request that always fails must end. The two look alike from
one call, so the other calls are the evidence. A call becomes a *suspect* when it fails again although the model has, in
between, answered a call that began after it. A suspect's failures are its own, unless a call that is no suspect has
also failed since the last answer.

No call begins after the last ones of a backlog, and a made-up call would be billed. So where the status is one that a
request can cause, the likelier cause is taken. An outage fails every call, and seldom begins just before the very last.

    the calls that have failed since the last answer                             their failures are
    -------------------------------------------------------------------------    ------------------
    one, which was waiting while the model answered                              its own
    a few such calls, of a backlog that has had a suspect                        their own
    a few that have had 500s for an hour, which hardly any outage lasts          their own
    any others                                                                   an outage
"""

from collections import deque
from dataclasses import dataclass

from milena.ir import ErrorClass
from milena.workers.executor.breaker import Breaker
from milena.workers.executor.pacing import Pace

_TOO_MANY_FOR_CHANCE = 8
_DOUBT_SECONDS = 3600
"""For how long a failure that may be a request's own is taken for an outage, while no call can show which it is."""


@dataclass
class FailureHistory:
    """Of one call, for its last attempt that failed. A refusal for the rate limit is no failure here."""

    taken_up_at: float = 0.0
    count: int = 0
    started_at: float = 0.0
    failed_at: float = 0.0
    first_failed_at: float = 0.0
    recoveries: int = 0  # the model's, by then
    is_suspect: bool = False
    may_be_bad: bool = True  # It has always had a status that a request can cause, and has not been one of many.


class ModelHealth:
    def __init__(self) -> None:
        self.pace = Pace(None, None)
        """It has no limit until the provider's refusals show one."""
        self.breaker = Breaker()
        self.cause = ErrorClass.OVERLOADED
        """Of the last failure."""
        self._answered_at = self._latest_answers_start = self._suspect_failed_at = 0.0
        self._recoveries = 0
        self._others_are_failing = self._awaits_recovery = self._failure_may_be_own = False
        self._first_failures: deque[tuple[float, float]] = deque(maxlen=_TOO_MANY_FOR_CHANCE)  # their starts and ends

    def answered(self, started_at: float, now: float, had_failed: bool = False) -> None:
        """It has begun a good answer, or has refused a request for the request's own fault."""
        self._awaits_recovery |= self.breaker.is_open
        # Bad requests in a row also rest a model. It was an outage only if a call that had failed is answered.
        if self._awaits_recovery and (had_failed or not self._failure_may_be_own):
            self._recoveries, self._awaits_recovery = self._recoveries + 1, False
        self._answered_at, self._latest_answers_start = now, max(started_at, self._latest_answers_start)
        self._others_are_failing = False
        self.pace.accepted()
        self.breaker.answered()

    def failed(
        self,
        call: FailureHistory,
        cause: ErrorClass,
        started_at: float,
        now: float,
        was_trial: bool,
        may_be_own: bool = False,
    ) -> int:
        """Gives the number of the call's attempts that this shows to have been its own fault."""
        was_suspect = call.is_suspect
        answered_another = self._has_answered_after(call.started_at, call.failed_at)
        outlived_an_outage = call.count > 0 and call.recoveries != self._recoveries
        if not call.count:
            call.first_failed_at = now
            self._first_failures.append((started_at, now))
        elif answered_another and not outlived_an_outage:
            call.is_suspect, self._suspect_failed_at = True, now
        failing = sum(not self._has_answered_after(*failure) for failure in self._first_failures)
        call.may_be_bad &= may_be_own and failing < _TOO_MANY_FOR_CHANCE and not outlived_an_outage
        is_no_outage = failing <= 1 or call.taken_up_at < self._suspect_failed_at
        is_likely_bad = call.may_be_bad and is_no_outage and call.taken_up_at < self._answered_at
        self._others_are_failing |= not (call.is_suspect or is_likely_bad)
        self.cause, self._failure_may_be_own = cause, may_be_own
        self.breaker.failed(now, first_of_its_call=not call.count, was_trial=was_trial)
        call.count, call.started_at, call.failed_at, call.recoveries = call.count + 1, started_at, now, self._recoveries
        if call.may_be_bad and cause is ErrorClass.SERVER and now - call.first_failed_at > _DOUBT_SECONDS:
            return 1
        if self._others_are_failing or (not answered_another and self.has_untried_calls()):
            return 0
        if not call.is_suspect:
            return int(call.count > 1)
        return 1 if was_suspect else 2  # The failure before this one was its own too.

    def _has_answered_after(self, started_at: float, failed_at: float) -> bool:
        return self._answered_at > failed_at and self._latest_answers_start > started_at

    def has_untried_calls(self) -> bool:
        """One of those will soon give better evidence."""
        return False
