"""Keeps the account of one call's attempts, which the call's last records bring to a worker for the ledger."""

import time

import msgspec

from milena.ir import ErrorClass
from milena.topics.attempts import Account, AttemptRecord, Outcome
from milena.topics.config.providers import Provider
from milena.topics.contract import Envelope
from milena.workers.calls.ledger import add_attempt, add_bill
from milena.workers.executor.attempt import Attempt

_REFUSALS = (ErrorClass.INVALID_REQUEST, ErrorClass.PERMISSION, ErrorClass.QUOTA, ErrorClass.RATE_LIMIT)


class _HandedOver(msgspec.Struct):
    """Its version is in its key on the handovers topic."""

    attempts: list[AttemptRecord]
    faults: int


class CallAccount:
    def __init__(self, provider: str, request: Envelope) -> None:
        self._provider, self._request = provider, request
        self._attempts: list[AttemptRecord] = []

    @property
    def is_empty(self) -> bool:
        return not self._attempts

    @property
    def is_billed(self) -> bool:
        return any(attempt.usage or attempt.cost_dollars for attempt in self._attempts)

    def for_next_owner(self, faults: int) -> bytes:
        return msgspec.json.encode(_HandedOver(self._attempts, faults))

    def take_over(self, encoded: bytes) -> int:
        """From `for_next_owner`. Gives the number of attempts that the call has used up."""
        earlier = msgspec.json.decode(encoded, type=_HandedOver)
        self._attempts = earlier.attempts
        return earlier.faults

    def note_crash(self) -> None:
        """An earlier owner of the partition had begun the call. What came of that is not known."""
        lost = AttemptRecord(provider=self._provider, model=self._request.model, status=None, cause="crash")
        add_attempt(self._attempts, lost)

    def note(self, attempt: Attempt, settings: Provider, cause: str | None) -> AttemptRecord:
        """For an attempt that is over, however it ended."""
        record = AttemptRecord(
            provider=self._provider,
            model=self._request.model,
            status=attempt.status,
            cause=attempt.transport_fault or (str(cause) if cause else None),
            request_id=attempt.request_id,
            ms=attempt.elapsed_ms,
        )
        add_bill(record, settings, self._request.operation, attempt.usage, attempt.meter.charges(), time.time())
        add_attempt(self._attempts, record)
        return record

    def so_far(self) -> bytes:
        return Account(self._attempts).encode()

    def for_failover(self) -> bytes:
        return Account(self._attempts, "failed").encode()

    def for_ending(self, error_class: ErrorClass | None, is_cancelled: bool) -> bytes:
        return Account(self._attempts, self._outcome(error_class, is_cancelled)).encode()

    def _outcome(self, error_class: ErrorClass | None, is_cancelled: bool) -> Outcome:
        if error_class is None:
            return "answered"
        if is_cancelled:
            return "cancelled"
        last = self._attempts[-1] if self._attempts else None
        is_providers_word = last is not None and last.cause == error_class and (last.status or 0) >= 400
        if error_class is ErrorClass.TIMEOUT and not is_providers_word:
            return "timeout"
        was_attempted = last or self._request.call.attempts
        return "rejected" if error_class in _REFUSALS and not was_attempted else "failed"
