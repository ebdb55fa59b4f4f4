"""Decides what happens next to one call. Start here to follow a call through the executor.

`decide` is a pure function: it reads no clock, draws no number and changes nothing. call.py carries out the actions
that it returns, in order, and the last of them gives the next event.

An HTTP call cannot be part of a transaction, so the order of the writes is what keeps a call from being paid for twice.
Before anything is written that a caller or a worker could act on, a *mark* that says so is saved with the partition's
progress. Whoever finds that mark after a crash does not call the provider. Only the worker knows whether anything was
written, so the call is handed back to it. The worker drops that if it has had a record of the call already, and the
`end` that follows then closes a stream that was left open.

    phase         event                       actions                                    next phase
    -----------   -------------------------   ----------------------------------------   -------------
    NEW           TAKEN_UP                    MARK_WAITING, AWAIT_PERMIT                 QUEUED
                  NOT_TO_BE_MADE              FINISH                                     ENDED
                  LOST_WHILE_ANSWERING        FETCH_ORIGINAL                             RECOVERING
                  LOST_WHILE_FAILING_OVER     FETCH_ORIGINAL                             RESUMING

    QUEUED        PERMITTED                   ATTEMPT                                    CALLING
                  TURNED_AWAY, with fallback  FETCH_ORIGINAL                             FAILING_OVER
                  TURNED_AWAY                 as for ANSWERED

    CALLING       CLAIMED_AGAIN               AWAIT_VERDICT, with no attempt made        NEW
                  CONTENT_CAME                SAVE_ANSWERING, and the attempt goes on    RELAYING
                  Failed: worth a fallback    FETCH_ORIGINAL                             FAILING_OVER
                  Failed: for its signatures  FETCH_ORIGINAL                             FAILING_OVER
                  Failed: can be retried      MARK_WAITING, BACK_OFF                     BACKING_OFF
                  Failed                      as for ANSWERED
    or RELAYING   ANSWERED                    SAVE_ANSWERING, WRITE_ENDING, FINISH       ENDED

    BACKING_OFF   RESTED                      AWAIT_PERMIT                               QUEUED
                  RESTED, lost in an outage   AWAIT_PROVIDER                             IN_OUTAGE
                  PARTITION_LOST              none: its next owner makes the call        ENDED

    IN_OUTAGE     PROVIDER_IS_BACK            AWAIT_PERMIT                               QUEUED

    all of those  STOPPED                     as for ANSWERED

    FAILING_OVER  ORIGINAL_FOUND              SAVE_FAILING_OVER                          FAILING_OVER
                  MARK_SAVED                  as for ORIGINAL_FOUND when RESUMING        ENDED
                  PARTITION_LOST              MARK_WAITING: it is the next owner's       ENDED
                  ORIGINAL_MISSING            what would have followed with no fallback

    RESUMING      ORIGINAL_FOUND              WRITE_FAILOVER, FINISH, SAVE_FINISHED,     ENDED
                                              WRITE_CUT, which lets the worker forget
                  ORIGINAL_MISSING            WRITE_CUT, FINISH                          ENDED

    RECOVERING    ORIGINAL_FOUND              WRITE_FAILOVER, WRITE_CUT, FINISH          ENDED
                  ORIGINAL_MISSING            WRITE_CUT, FINISH                          ENDED

A deadline, a cancellation or a fault in Milena is STOPPED. A batch call is retried as an interactive one is, but for
hours, also for trouble with the account, and an outage uses up none of its attempts (model_health.py).
"""

from enum import Enum, auto
from typing import Final, NamedTuple

from milena.ir import ErrorClass

WORTH_A_FALLBACK_SECONDS: Final = 5.0
"""A call that has a fallback does not wait longer than this for a provider that has refused."""

OF_THE_ACCOUNT: Final = (ErrorClass.AUTHENTICATION, ErrorClass.PERMISSION, ErrorClass.QUOTA)
"""Only a person can mend these, so only a batch call waits for that."""

_ATTEMPTS_BEFORE_FAILOVER: Final = 2
_FIRST_BACK_OFF_SECONDS: Final = 0.25
_LONGEST_BACK_OFF_SECONDS: Final = 20.0
_LONGEST_BATCH_DELAY: Final = 25.0  # whatever the provider asks for, so as to go on within 30 s of the repair


class Phase(Enum):
    NEW = auto()
    QUEUED = auto()  # It waits for its turn under the provider's limits.
    CALLING = auto()
    RELAYING = auto()  # Its stream's content is going out, so it can no longer be retried.
    BACKING_OFF = auto()
    IN_OUTAGE = auto()  # Its provider went down with its last attempt, and may still be down.
    FAILING_OVER = auto()  # The caller's own request is being read, to hand it back to a worker.
    RESUMING = auto()  # The same, for an earlier owner that was lost as it did that.
    RECOVERING = auto()  # The same, for one that was lost as it answered, and may not have written anything.
    ENDED = auto()


class Event(Enum):
    TAKEN_UP = auto()
    NOT_TO_BE_MADE = auto()  # It is only translated, or an earlier owner has finished it.
    LOST_WHILE_ANSWERING = auto()
    LOST_WHILE_FAILING_OVER = auto()
    PERMITTED = auto()
    TURNED_AWAY = auto()  # The provider is resting, or has asked for a long pause.
    CLAIMED_AGAIN = auto()  # An earlier owner that was taken for lost has reported on the call after all.
    CONTENT_CAME = auto()
    ANSWERED = auto()  # The attempt has given the caller something, even if that ends badly.
    RESTED = auto()
    PROVIDER_IS_BACK = auto()
    PARTITION_LOST = auto()
    ORIGINAL_FOUND = auto()
    ORIGINAL_MISSING = auto()
    MARK_SAVED = auto()
    STOPPED = auto()


class Remedy(Enum):
    """What may be tried after a failure. Each of the last three also allows those below it."""

    DROP_SIGNATURES = auto()  # A worker translates the request without them, for the same provider.
    RETRY = auto()
    FAIL_OVER = auto()
    NONE = auto()


class Failed(NamedTuple):
    """The event of an attempt that gave the caller nothing."""

    error_class: ErrorClass
    remedy: Remedy
    retry_after: float | None
    faults: int  # the attempts that it uses up
    now: float  # Unix time
    jitter: float  # from 0 to 1. It keeps calls that failed together from coming back together.
    is_lost_in_outage: bool = False  # It may have been billed, but its provider has gone down with it.


class Action(Enum):
    MARK_WAITING = auto()
    AWAIT_VERDICT = auto()
    AWAIT_PERMIT = auto()
    ATTEMPT = auto()
    BACK_OFF = auto()
    AWAIT_PROVIDER = auto()  # or else `give_up_at`, which is STOPPED
    FETCH_ORIGINAL = auto()
    SAVE_ANSWERING = auto()
    SAVE_FAILING_OVER = auto()
    WRITE_ENDING = auto()  # the answer's last records, or else the last error
    WRITE_FAILOVER = auto()
    WRITE_CUT = auto()  # an `end`, which the worker makes an error only if the call has had no other ending
    FINISH = auto()
    SAVE_FINISHED = auto()


class CallState(NamedTuple):
    attempts: int  # the most that may end in a fault
    retry_seconds: float
    give_up_at: float  # Unix time. It is the deadline, until the first failure brings it forward.
    has_fallback: bool
    is_batch: bool = False
    faults: int = 0
    phase: Phase = Phase.NEW
    failures: int = 0  # the faults, and the refusals for the rate limit
    delay: float = 0.0  # before the next attempt
    is_lost_in_outage: bool = False  # of the last attempt
    without_fallback: Phase = Phase.QUEUED  # where a call that is failing over would have gone otherwise


Step = tuple[CallState, tuple[Action, ...]]

_ON_ENTERING: Final = {
    Phase.QUEUED: (Action.AWAIT_PERMIT,),
    Phase.BACKING_OFF: (Action.MARK_WAITING, Action.BACK_OFF),
    Phase.IN_OUTAGE: (Action.AWAIT_PROVIDER,),
    Phase.ENDED: (Action.SAVE_ANSWERING, Action.WRITE_ENDING, Action.FINISH),
}
_END: Final = (Phase.ENDED, _ON_ENTERING[Phase.ENDED])
_CUT: Final = (Phase.ENDED, (Action.WRITE_CUT, Action.FINISH))
_HAND_BACK: Final = (Action.WRITE_FAILOVER, Action.FINISH, Action.SAVE_FINISHED, Action.WRITE_CUT)

_PLAIN_ROWS: Final[dict[tuple[Phase, Event], tuple[Phase, tuple[Action, ...]]]] = {
    (Phase.NEW, Event.TAKEN_UP): (Phase.QUEUED, (Action.MARK_WAITING, Action.AWAIT_PERMIT)),
    (Phase.NEW, Event.NOT_TO_BE_MADE): (Phase.ENDED, (Action.FINISH,)),
    (Phase.NEW, Event.LOST_WHILE_ANSWERING): (Phase.RECOVERING, (Action.FETCH_ORIGINAL,)),
    (Phase.NEW, Event.LOST_WHILE_FAILING_OVER): (Phase.RESUMING, (Action.FETCH_ORIGINAL,)),
    (Phase.QUEUED, Event.PERMITTED): (Phase.CALLING, (Action.ATTEMPT,)),
    (Phase.CALLING, Event.CLAIMED_AGAIN): (Phase.NEW, (Action.AWAIT_VERDICT,)),
    (Phase.CALLING, Event.CONTENT_CAME): (Phase.RELAYING, (Action.SAVE_ANSWERING,)),
    (Phase.CALLING, Event.ANSWERED): _END,
    (Phase.RELAYING, Event.ANSWERED): _END,
    (Phase.BACKING_OFF, Event.RESTED): (Phase.QUEUED, (Action.AWAIT_PERMIT,)),
    (Phase.BACKING_OFF, Event.PARTITION_LOST): (Phase.ENDED, ()),
    (Phase.IN_OUTAGE, Event.PROVIDER_IS_BACK): (Phase.QUEUED, (Action.AWAIT_PERMIT,)),
    (Phase.FAILING_OVER, Event.ORIGINAL_FOUND): (Phase.FAILING_OVER, (Action.SAVE_FAILING_OVER,)),
    (Phase.FAILING_OVER, Event.MARK_SAVED): (Phase.ENDED, _HAND_BACK),
    (Phase.FAILING_OVER, Event.PARTITION_LOST): (Phase.ENDED, (Action.MARK_WAITING,)),
    (Phase.RESUMING, Event.ORIGINAL_FOUND): (Phase.ENDED, _HAND_BACK),
    (Phase.RESUMING, Event.ORIGINAL_MISSING): _CUT,
    (Phase.RECOVERING, Event.ORIGINAL_FOUND): (Phase.ENDED, (Action.WRITE_FAILOVER, Action.WRITE_CUT, Action.FINISH)),
    (Phase.RECOVERING, Event.ORIGINAL_MISSING): _CUT,
}


def decide(state: CallState, event: Event | Failed) -> Step:
    """The table above. An event that it lacks for the phase is a fault in Milena, and raises KeyError."""
    if isinstance(event, Failed):
        return _after_failure(state, event)
    if event is Event.TURNED_AWAY and state.has_fallback:
        return _fail_over(state, otherwise=Phase.QUEUED)
    if event in (Event.TURNED_AWAY, Event.STOPPED):
        return _enter(state, Phase.ENDED)
    if event is Event.RESTED and state.is_lost_in_outage:
        return _enter(state, Phase.IN_OUTAGE)
    if event is Event.ORIGINAL_MISSING and state.phase is Phase.FAILING_OVER:
        return _enter(state._replace(has_fallback=False), state.without_fallback)
    phase, actions = _PLAIN_ROWS[state.phase, event]
    return state._replace(phase=phase), actions


def _after_failure(state: CallState, failed: Failed) -> Step:
    awaits_repair = state.is_batch and (failed.error_class in OF_THE_ACCOUNT or failed.is_lost_in_outage)
    asked_delay = 0 if awaits_repair else failed.retry_after or 0
    if state.is_batch:
        asked_delay = min(asked_delay, _LONGEST_BATCH_DELAY)
    state = state._replace(
        failures=state.failures + 1,
        faults=state.faults + failed.faults,
        delay=_back_off(state.failures, failed.jitter, asked_delay),
        give_up_at=min(state.give_up_at, failed.now + state.retry_seconds),
        is_lost_in_outage=failed.is_lost_in_outage,
    )
    if failed.remedy is Remedy.DROP_SIGNATURES:
        return _fail_over(state, otherwise=Phase.ENDED)
    has_time = failed.now + state.delay < state.give_up_at
    can_retry = (failed.remedy is Remedy.RETRY or awaits_repair) and state.faults < state.attempts and has_time
    is_retry_quick = (
        can_retry and state.failures < _ATTEMPTS_BEFORE_FAILOVER and state.delay <= WORTH_A_FALLBACK_SECONDS
    )
    alone = Phase.BACKING_OFF if can_retry else Phase.ENDED
    if state.has_fallback and failed.remedy is not Remedy.NONE and (awaits_repair or not is_retry_quick):
        return _fail_over(state, otherwise=alone)
    return _enter(state, alone)


def _back_off(earlier_failures: int, jitter: float, asked_delay: float) -> float:
    longest = min(_FIRST_BACK_OFF_SECONDS * 2.0 ** min(earlier_failures, 16), _LONGEST_BACK_OFF_SECONDS)
    return max((1 + jitter) / 2 * longest, (1 + jitter / 10) * asked_delay)


def _fail_over(state: CallState, otherwise: Phase) -> Step:
    return state._replace(phase=Phase.FAILING_OVER, without_fallback=otherwise), (Action.FETCH_ORIGINAL,)


def _enter(state: CallState, phase: Phase) -> Step:
    return state._replace(phase=phase), _ON_ENTERING[phase]
