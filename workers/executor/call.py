"""Carries out what state_machine.py decides for one call. This does the I/O and keeps the time, and decides nothing.

A deadline or a cancellation interrupts a call only while it waits or is with its provider, and closes the connection if
one is open. The writes that end a call are never interrupted.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import assert_never

from milena.ir import ErrorClass, Translator, Usage
from milena.ir.native import replace
from milena.topics.bodies import BodyMissing, StoredBodies
from milena.topics.cancellations import CANCELLED_MESSAGE, DEADLINE_MESSAGE
from milena.topics.config import Config
from milena.topics.config.model import DEFAULT_ROUTE
from milena.topics.config.providers import Provider
from milena.topics.contract import MODEL, STREAM, RecordLocation, call_id, read_envelope, write_context
from milena.topics.exceptions import ContractError
from milena.topics.kafka.reader import TopicRecord
from milena.topics.kafka.sender import OutgoingRecord, Sender, Unsendable
from milena.topics.references import is_reference
from milena.topics.store import StoreError
from milena.workers.executor.account import CallAccount
from milena.workers.executor.answer import AnswerWriter, Gatherer
from milena.workers.executor.attempt import Attempt, Delivery, Failure
from milena.workers.executor.call_log import CallLog
from milena.workers.executor.call_quota import CallQuota
from milena.workers.executor.large_bodies import CallBodies
from milena.workers.executor.notices import Notices, attempts_key
from milena.workers.executor.originals import Originals
from milena.workers.executor.partition import OwnedPartition, Verdict
from milena.workers.executor.progress import Stage, Started
from milena.workers.executor.quotas import OverQuota, Quotas
from milena.workers.executor.request import read_request
from milena.workers.executor.state_machine import Action, CallState, Event, Failed, Phase, Remedy, decide
from milena.workers.executor.throttle import Permit, Throttle, Ticket
from milena.workers.executor.usage_option import adds_usage_option
from milena.workers.monitoring.call_metrics import CallMetrics, CallReport
from milena.workers.monitoring.logs import describe
from milena.workers.providers.http_client import ProviderClient
from milena.workers.providers.liveness import LOOK_SECONDS

_LONGEST_FAILURE_BYTES = 16 << 10  # of an error that travels with a failover, in a header
_EVENT_OF_LOST_STAGE = {Stage.ANSWERING: Event.LOST_WHILE_ANSWERING, Stage.FAILING_OVER: Event.LOST_WHILE_FAILING_OVER}

_reader_of = cache(lambda name: Translator(name, name))

log = logging.getLogger(__name__)


@dataclass
class ProviderServices:
    """What all of one provider's calls share."""

    name: str
    config: Config
    provider: Provider
    client: ProviderClient | None  # None once the provider has left the configuration
    throttle: Throttle
    sender: Sender
    gatherer: Gatherer
    notices: Notices
    originals: Originals
    quotas: Quotas
    metrics: CallMetrics
    bodies: StoredBodies | None = None  # None if no record goes to Kafka


class ProviderCall:
    # What an action has got, for the actions after it.
    _permit: Permit
    _client: ProviderClient
    _failover: list[OutgoingRecord]

    def __init__(self, services: ProviderServices, partition: OwnedPartition, record: TopicRecord) -> None:
        self._services, self._partition, self._record = services, partition, record
        self._place = RecordLocation(record.topic, record.partition, record.offset)
        self._request, self._context, self._header_fault = read_request(record, services.config)
        provider, self.facts = services.provider, self._request.call
        self._format = self._request.format = self._request.format or provider.format
        route = self.facts.route if self.facts.route in services.config.all_routes else None
        self._report = CallReport(route or DEFAULT_ROUTE, services.name, self._request.model)
        self._report.is_count = self._request.operation == "count_tokens"
        deadline = math.inf if self.facts.deadline is None else self.facts.deadline / 1000
        has_fallback = bool(self.facts.fallbacks and self._context)
        is_batch = self.facts.is_batch
        patience = 3600 * provider.wait_hours if is_batch else provider.retry_seconds
        self._state = CallState(provider.attempts, patience, deadline, has_fallback, is_batch, self.facts.faults)
        self._ticket = Ticket(self._request.model or "", is_batch, record.timestamp, record.value or b"", self.facts.id)
        self._quota = CallQuota(services.quotas, self._request, self._ticket)
        self._deadline, self._epoch = deadline, partition.progress.epoch
        self._bodies = CallBodies(services.bodies, self.facts, patience) if services.bodies else None
        self._writer = self._new_writer()
        self._account = CallAccount(services.name, self._request)
        self._log = CallLog(services.name, self._place, self._request)
        self._ending: Delivery | Failure | None = None  # from the last attempt
        self._usage: Usage | None = None  # that it reported
        self._interruption: asyncio.Timeout | None = None
        self._is_answering = False

    @property
    def _is_cancelled(self) -> bool:
        return self._services.notices.is_cancelled(self.facts, self._record)

    def heed_cancellation(self) -> None:
        if self._interruption and not self._interruption.expired() and self._is_cancelled:
            self._interruption.reschedule(0)

    async def run(self) -> None:
        event: Event | Failed | None = await self._first_event()
        try:
            while event is not None:
                event = await self._handle(event)
        except Unsendable:
            log.error("a request's headers leave no room for its answer", extra=self._log.facts())
            self._finish()

    async def _first_event(self) -> Event:
        partition, offset = self._partition, self._record.offset
        verdict = await partition.verdict_on_claim(offset) if partition.progress.unfinished[offset] else "waiting"
        if earlier := self._services.notices.earlier_attempts(self._record):
            self._state = self._state._replace(faults=self._account.take_over(earlier))
            self._quota.note_earlier_start()
            partition.saved_attempts.add(attempts_key(self._record))
        if not self._request.is_to_be_executed:
            return Event.NOT_TO_BE_MADE
        if isinstance(verdict, Started):
            self._account.note_crash()
            # A whole answer is charged before it is written, and a stream only at its end.
            if verdict.stage is Stage.CALLING or (verdict.stage is Stage.ANSWERING and self._request.stream):
                if self._quota.has_budget and self._bodies and is_reference(self._ticket.body):
                    with suppress(BodyMissing, StoreError):
                        self._ticket.take_body(await self._bodies.request(self._ticket.body, is_patient=False))
                self._quota.charge_lost_attempt(self._services.provider)
        return self._event_of(verdict)

    def _event_of(self, verdict: Verdict) -> Event:
        if verdict == "finished":
            return Event.NOT_TO_BE_MADE
        if isinstance(verdict, Started) and verdict.stage in _EVENT_OF_LOST_STAGE:
            # It keeps the lost owner's mark and attempt, so that if this owner is lost too, the next does the same.
            self._partition.progress.unfinished[self._record.offset], self._epoch = verdict, verdict.epoch
            self._writer = self._new_writer()
            return _EVENT_OF_LOST_STAGE[verdict.stage]
        return Event.TAKEN_UP

    async def _handle(self, event: Event | Failed) -> Event | Failed | None:
        """Gives the next event, if there is one."""
        self._state, actions = decide(self._state, event)
        following = None
        for action in actions:
            following = await self._perform(action)
        return following

    async def _perform(self, action: Action) -> Event | Failed | None:
        partition, offset = self._partition, self._record.offset
        match action:
            case Action.AWAIT_VERDICT:
                return self._event_of(await partition.verdict_on_claim(offset))
            case Action.AWAIT_PERMIT:
                return await self._unless_stopped(self._await_permit)
            case Action.ATTEMPT:
                try:
                    return await self._unless_stopped(self._make_attempt)
                finally:
                    self._quota.once_charged(partial(self._services.throttle.release, self._permit))
            case Action.BACK_OFF:
                return await self._unless_stopped(self._back_off) if partition.is_owned else Event.PARTITION_LOST
            case Action.AWAIT_PROVIDER:
                return await self._unless_stopped(self._await_provider)
            case Action.FETCH_ORIGINAL:
                return await self._prepare_failover()
            case Action.MARK_WAITING:
                if not self._account.is_empty:
                    attempts = self._account.for_next_owner(self._state.faults)
                    partition.note_attempts(attempts_key(self._record), attempts, self._account.is_billed)
                partition.mark_waiting(offset)
            case Action.SAVE_ANSWERING:
                if not self._is_answering:
                    partition.mark(offset, Stage.ANSWERING)
                    is_of_backlog = self._ticket.is_batch and self._services.throttle.has_waiting_calls
                    await partition.saved(partition.version, at_once=not is_of_backlog)
                    self._is_answering = True
            case Action.SAVE_FAILING_OVER:
                partition.mark(offset, Stage.FAILING_OVER)
                await partition.saved(partition.version)
                return Event.PARTITION_LOST if partition.was_lost_in_silence else Event.MARK_SAVED
            case Action.SAVE_FINISHED:
                await partition.saved(partition.version)
            case Action.WRITE_ENDING:
                if self._quota.unconfirmed:  # Its caller's next call may go to another executor.
                    await asyncio.shield(self._quota.unconfirmed)
                ending = self._ending if isinstance(self._ending, Delivery) else self._as_delivery(self._last_failure())
                if not await self._write_ending(ending):
                    ending = await self._end_refused(ending)
                self._services.metrics.ended(self._report, ending.usage, ending.error_class, self._is_cancelled)
            case Action.WRITE_FAILOVER:
                self._log.failover(self._last_failure())
                await self._writer.write_last(self._failover)  # If it is refused, the cut that follows ends the call.
            case Action.WRITE_CUT:
                await self._writer.write_last(self._writer.cut())
            case Action.FINISH:
                self._finish()
            case _:
                assert_never(action)
        return None

    def _finish(self) -> None:
        self._partition.forget_attempts(attempts_key(self._record))
        self._partition.finish(self._record.offset)

    async def _unless_stopped(self, wait: Callable[[], Awaitable[Event | Failed]]) -> Event | Failed:
        if self._header_fault:
            return self._stop(f"Milena rejected the request: {self._header_fault}", ErrorClass.INVALID_REQUEST, "error")
        seconds = self._deadline - time.time()
        if seconds > 0 and not self._is_cancelled:
            try:
                async with asyncio.timeout(seconds if seconds < math.inf else None) as self._interruption:
                    return await wait()
            except TimeoutError:
                pass
            except Exception:
                # A fault of Milena's own would strike again at every restart, so it must cost only this call.
                log.exception("a call failed unexpectedly", extra=self._log.facts())
                return self._stop("Milena's executor failed on this call.", ErrorClass.SERVER, "error")
            finally:
                self._interruption = None
        if self._is_cancelled:
            return self._stop(CANCELLED_MESSAGE, ErrorClass.INVALID_REQUEST, "cut")
        return self._stop(DEADLINE_MESSAGE, ErrorClass.TIMEOUT, "timeout")

    def _stop(self, message: str, error_class: ErrorClass, outcome: str) -> Event:
        if self._writer.chunks:
            self._ending = Delivery(self._writer.ending([], outcome), self._usage, error_class)
        else:
            self._ending = self._own_failure(message, error_class)
        return Event.STOPPED

    async def _await_permit(self) -> Event:
        services = self._services
        if self._bodies and is_reference(self._ticket.body):
            try:
                self._ticket.take_body(await self._bodies.request(self._ticket.body))
            except BodyMissing as error:
                return self._stop(f"Milena cannot send the request: {error}.", ErrorClass.INVALID_REQUEST, "error")
            except StoreError as error:
                return self._stop(f"Milena cannot fetch the large request. {error}", ErrorClass.OVERLOADED, "error")
        try:
            permit = await self._quota.permit(services.throttle, self._state.has_fallback, lambda: services.provider)
        except OverQuota as refusal:
            self._ending = self._own_failure(str(refusal), refusal.error_class)
            self._ending.retry_after = refusal.retry_after
            self._writer.note_rejection("over-quota")
            return Event.STOPPED
        if permit and services.client and services.provider.format == self._format:
            self._permit, self._client = permit, services.client
            return Event.PERMITTED
        if permit:
            services.throttle.release(permit)
        if permit or services.client is None:
            message = f"The provider {services.name} has been removed, or has changed its format."
            self._ending = self._own_failure(message, ErrorClass.NOT_FOUND)
        elif self._quota.lacks_price:
            message = f"A caller with a budget needs a model with a price. Add one to providers.{services.name}.prices."
            self._ending = self._own_failure(message, ErrorClass.PERMISSION)
            self._writer.note_rejection("not-allowed")
        return Event.TURNED_AWAY

    async def _back_off(self) -> Event:
        self._services.metrics.retried(self._report, self._last_failure().error_class)
        await asyncio.sleep(self._state.delay)
        return Event.RESTED

    async def _await_provider(self) -> Event:
        while (client := self._services.client) and await client.liveness.is_down():
            if time.time() > self._state.give_up_at:
                return Event.STOPPED
            await asyncio.sleep(LOOK_SECONDS)
        return Event.PROVIDER_IS_BACK

    async def _make_attempt(self) -> Event | Failed:
        services, partition, offset = self._services, self._partition, self._record.offset
        # A process that was frozen, or cut off from Kafka, may have lost the partition without hearing of it.
        while partition.may_be_lost(services.config.kafka.session_timeout_ms):
            partition.mark_waiting(offset)
            await partition.saved(partition.version)
        if partition.claim_again(self._record, services.notices):
            return Event.CLAIMED_AGAIN
        partition.mark(offset, Stage.CALLING)
        self._report.start_attempt(self._record.timestamp)
        self._writer.account = self._account.so_far()
        attempt = Attempt(services.name, self._client, _reader_of(self._format), self._writer, self._on_content)
        self._writer.on_chunk = self._quota.note_output if self._quota.has_budget else None
        outcome = self._ending = await self._traced(attempt)
        services.metrics.attempted(self._report, outcome.error_class)
        if outcome.error_class:
            self._log.failed_attempt(attempt, outcome.error_class, self._ticket.loggable_model)
        if isinstance(outcome, Delivery):
            if usage := Usage() if self._report.is_count else outcome.usage:
                services.throttle.note_usage(self._permit, usage)
            if not self._writer.chunks:  # A stream's beginning has been noted, and its end says nothing new.
                services.throttle.note_content(self._permit)
            return Event.ANSWERED
        faults = services.throttle.note_failure(
            self._permit, outcome.error_class, outcome.retry_after, outcome.may_be_own
        )
        may_be_lost = outcome.is_in_doubt and self._ticket.is_batch
        is_lost = may_be_lost and await self._client.liveness.was_down_since(attempt.began)
        # A server that does one thing at a time looks down while it works, so such a call is repeated only once.
        faults = (self._state.attempts + 1) // 2 if is_lost else max(faults, outcome.least_faults)
        now, jitter = time.time(), random.random()
        return Failed(outcome.error_class, outcome.remedy, outcome.retry_after, faults, now, jitter, is_lost)

    async def _traced(self, attempt: Attempt) -> Delivery | Failure:
        request, outcome = self._request, None
        span, liveness = self._log.start_span(), self._client.liveness
        liveness.waiting_calls += self._ticket.is_batch
        try:
            adds_usage = adds_usage_option(self._format, self._context)
            outcome = await attempt.run(self._quota.body_to_send(), request, adds_usage)
            return outcome
        finally:
            liveness.waiting_calls -= self._ticket.is_batch
            self._usage = attempt.usage
            interrupted_by = "cancelled" if self._is_cancelled else "interrupted"
            noted = self._account.note(
                attempt, self._services.provider, outcome.error_class if outcome else interrupted_by
            )
            self._quota.charge(self._services.provider, noted, outcome)
            if span:
                self._log.end_span(span, attempt, outcome, self._report, noted.cost_dollars)

    async def _on_content(self) -> None:
        self._report.note_first_content()
        self._services.throttle.note_content(self._permit)
        if self._interruption and not (self._is_cancelled or self._interruption.expired()):
            self._interruption.reschedule(None)  # The deadline is for the answer's beginning.
        await self._handle(Event.CONTENT_CAME)

    async def _prepare_failover(self) -> Event:
        config, call, context = self._services.config, self.facts, self._context
        origin = RecordLocation.parse(call.origin)
        # A step that was added while this executor ran is not among its inputs.
        inputs = (*config.inputs, config.step_topic(call.route or "", "requests"))
        if origin is None or context is None or origin.topic not in inputs:
            return Event.ORIGINAL_MISSING
        if call.id is None and self._state.phase is Phase.RECOVERING:
            return Event.ORIGINAL_MISSING  # Under a new id, the worker would not know that it has had the answer.
        if call.id is None:  # Release 0.2 gave a call none, and the worker knows a repeated failover by it.
            call.id = call_id(f"{origin} {call.branch}", self._record.key or b"")
            self._request.context = write_context(context, call)
            self._writer = self._new_writer()
        original = await self._services.originals.fetch(origin)
        if original is None or original.key not in (None, b"", self._record.key):
            log.warning("no failover, because the caller's request cannot be read", extra=self._log.facts())
            return Event.ORIGINAL_MISSING
        if self._last_failure().remedy is Remedy.DROP_SIGNATURES:
            call = replace(call, signatures="refused")
        fields: dict[str, object] = {
            "call": call,
            "context": write_context(context, replace(call, faults=self._state.faults)),
            "account": self._account.for_failover(),
        }
        if self._state.without_fallback is Phase.ENDED:
            failure = self._last_failure(_LONGEST_FAILURE_BYTES)
            fields |= {"failure": failure.body, "status": failure.status, "retry_after": failure.retry_after}
        try:
            # Only these two are read, since its targets may name a provider that has been removed.
            defaults = config.inputs[origin.topic].defaults if origin.topic in config.inputs else {}
            headers = [*defaults.items(), *original.headers]
            asked = read_envelope([header for header in headers if header[0] in (MODEL, STREAM)], "requests")
            body = call.request_body.encode() if call.request_body else original.value or b""
            self._failover = self._writer.failover(body, model=asked.model, stream=asked.stream, execute=True, **fields)
        except (ContractError, Unsendable) as error:
            log.warning(
                "no failover, because the request cannot be handed back", extra=self._log.facts(reason=describe(error))
            )
            return Event.ORIGINAL_MISSING
        return Event.ORIGINAL_FOUND

    def _last_failure(self, most_bytes: float = math.inf) -> Failure:
        failure = self._ending
        if not isinstance(failure, Failure):
            return self._own_failure(f"The provider {self._services.name} is unavailable.", ErrorClass.OVERLOADED)
        if len(failure.body) <= most_bytes:
            return failure
        short = self._own_failure("The provider's error is too large for Kafka.", failure.error_class)
        return Failure(failure.error_class, failure.remedy, short.body, failure.status, failure.retry_after)

    def _own_failure(self, message: str, error_class: ErrorClass) -> Failure:
        return Failure.own(self._format, message, error_class)

    def _as_delivery(self, failure: Failure) -> Delivery:
        try:
            records = self._writer.whole("error", failure.body, failure.status, failure.retry_after)
        except Unsendable:
            short = self._last_failure(0).body
            try:
                records = self._writer.whole("error", short, failure.status, failure.retry_after)
            except Unsendable:  # The call may have been paid for, and must still reach the ledger.
                self._writer.drop_callers_headers()
                records = self._writer.whole("error", short, failure.status, failure.retry_after)
        return Delivery(records, None, failure.error_class)

    async def _end_refused(self, ending: Delivery) -> Delivery:
        """If the call has had its ending after all, the worker drops this one."""
        log.error("Kafka refused a record of an answer", extra=self._log.facts())
        cause = self._writer.store_failure
        message = f"The answer is too large for Kafka: {cause}." if cause else None
        failure = self._own_failure(
            message or "Kafka refused the answer, which may be too large for it.", ErrorClass.SERVER
        )
        is_stream = self._writer.chunks or len(ending.records) > 1
        records = self._writer.cut() if is_stream else self._as_delivery(failure).records
        ending = Delivery(records, ending.usage, failure.error_class)
        await self._write_ending(ending)
        return ending

    async def _write_ending(self, ending: Delivery) -> bool:
        account = self._account.for_ending(ending.error_class, self._is_cancelled)
        return await self._writer.write_last(ending.records, account)

    def _new_writer(self) -> AnswerWriter:
        """The attempt's number rises from request to request, and from owner to owner, and any owner can tell it."""
        record, services = self._record, self._services
        key = record.key or str(self._place).encode()  # A stream needs one.
        topic = services.config.answers_topic(self._report.route) or ""
        attempt = max(record.timestamp, 0) * 1000 + self._epoch % 1000
        return AnswerWriter(
            services.sender, services.gatherer, topic, key, self._request, self._context, attempt, self._bodies
        )
