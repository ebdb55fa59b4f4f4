"""One request, from its first attempt to its ending. Start here to follow a call through the executor.

    wait for a permit ─▶ attempt ─▶ delivered ─────────────────────────────▶ write the answer's last records
          ▲     │           │
          │  turned away    ▼
          │     └──────▶ failed ─▶ a fallback takes it ───────────────────▶ write the request to its topic
          └── back off ◀────┴────▶ nothing more can be done ──────────────▶ write the error

A deadline or a cancellation interrupts any step on the left, and closes the connection if one is open. The right is
never interrupted. Before a caller can have a whole answer, the partition's progress says so and is saved. So whatever
crashes, a call whose caller has its answer is not made again.
"""

import asyncio
import logging
import random
import time
from dataclasses import dataclass

from milena.ir import ErrorClass, Translator, Usage
from milena.topics.config import Config
from milena.topics.config.model import DEFAULT_ROUTE
from milena.topics.contract import CONTEXT, ContractError, Envelope, last_header, read_envelope
from milena.topics.kafka.reader import TopicRecord
from milena.topics.kafka.sender import OutgoingRecord, Sender, Unsendable
from milena.workers.executor.answer import AnswerWriter, Gatherer, enqueue
from milena.workers.executor.attempt import Attempt, Delivery, Failure, Remedy
from milena.workers.executor.failover import Failover, Handoff
from milena.workers.executor.notices import Notices
from milena.workers.executor.partition import OwnedPartition
from milena.workers.executor.progress import Started
from milena.workers.executor.throttle import WORTH_A_FALLBACK_SECONDS, Permit, Throttle
from milena.workers.monitoring import traces
from milena.workers.monitoring.call_metrics import CallMetrics, CallReport
from milena.workers.monitoring.logs import at
from milena.workers.providers.dispatch import Origin, is_to_be_executed
from milena.workers.providers.http_client import ProviderClient

_FIRST_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 0.25, 20.0
_ATTEMPTS_BEFORE_FAILOVER = 2
_PROVIDER_TROUBLE = (ErrorClass.RATE_LIMIT, ErrorClass.OVERLOADED, ErrorClass.TIMEOUT, ErrorClass.SERVER)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProviderServices:
    """What all of one provider's calls share."""

    name: str
    config: Config
    client: ProviderClient
    reader: Translator
    throttle: Throttle
    sender: Sender
    gatherer: Gatherer
    notices: Notices
    failover: Failover
    metrics: CallMetrics


class ProviderCall:
    def __init__(self, services: ProviderServices, partition: OwnedPartition, record: TopicRecord) -> None:
        self._services, self._partition, self._record = services, partition, record
        self._provider = services.config.providers[services.name]
        self._request, self._header_fault = _read_headers(record, services.config)
        self._request.format = self._provider.format
        origin = Origin.parse(self._request.origin)
        source = services.config.inputs.get(origin.topic) if origin else None
        self._report = CallReport(source.route if source else DEFAULT_ROUTE, services.name, self._request.model)
        self._report.is_count = self._request.operation == "count_tokens"
        self._writer = self._new_writer(partition.progress.epoch)
        self._interruption: asyncio.Timeout | None = None
        self._is_cancelled = False
        self._answering_version: int | None = None
        self._attempt: Attempt | None = None

    def cancel(self) -> None:
        self._is_cancelled = True
        if self._interruption and not self._interruption.expired():
            self._interruption.reschedule(0)

    async def run(self) -> None:
        partition, offset = self._partition, self._record.offset
        verdict = await partition.verdict_on_claim(offset) if partition.progress.unfinished[offset] else "waiting"
        if verdict == "finished" or not is_to_be_executed(self._request):
            partition.finish(offset)
            return
        try:
            if isinstance(verdict, Started) and verdict.answering:
                # It keeps the lost owner's mark, so that if this owner is lost too, the next ends the same attempt.
                await self._write(self._new_writer(verdict.epoch).ending_for_lost_owner())
            elif not await self._execute():
                return
        except Unsendable:
            log.error("a request's headers leave no room for its answer", extra=self._place())
        partition.finish(offset)

    async def _execute(self) -> bool:
        """False if the partition was given up between two attempts, which leaves the call to its next owner."""
        self._partition.note(self._record.offset, started=False)
        try:
            ending = await self._until_interrupted()
        except Exception:
            # A fault of Milena's own would strike again at every restart, so it must cost only this call.
            log.exception("a call failed unexpectedly", extra=self._place())
            ending = self._stopped("Milena's executor failed on this call.", ErrorClass.SERVER, "error")
        if ending is None:
            return False

        if isinstance(ending, Handoff):
            self._partition.note(self._record.offset, started=True)
            await self._write(ending.records)
            self._services.metrics.failed_over(self._report, ending.provider)
            return True
        if isinstance(ending, Failure):
            ending = self._as_delivery(ending)
        await self._partition.saved(self._note_answering())
        await self._write(ending.records)
        self._services.metrics.ended(self._report, ending.usage, ending.error_class, self._is_cancelled)
        return True

    async def _until_interrupted(self) -> Delivery | Failure | Handoff | None:
        if self._header_fault:
            return self._failure(f"Milena rejected the request: {self._header_fault}", ErrorClass.INVALID_REQUEST)
        deadline = self._request.deadline
        seconds = None if deadline is None else deadline / 1000 - time.time()
        self._is_cancelled = self._is_cancelled or self._services.notices.is_cancelled(self._record.key or b"")
        if not self._is_cancelled and (seconds is None or seconds > 0):
            try:
                async with asyncio.timeout(seconds) as self._interruption:
                    return await self._attempts()
            except TimeoutError:
                pass
            finally:
                self._interruption = None
        if self._is_cancelled:
            return self._stopped("The caller cancelled the call.", ErrorClass.INVALID_REQUEST, "cut")
        return self._stopped("The call's deadline passed before the provider answered.", ErrorClass.TIMEOUT, "timeout")

    async def _attempts(self) -> Delivery | Failure | Handoff | None:
        services, request, provider = self._services, self._request, self._provider
        failure = self._failure(f"The provider {services.name} is unavailable.", ErrorClass.OVERLOADED)
        failures, faults, give_up_at = 0, 0, None
        while True:
            body = self._record.value or b""
            permit = await services.throttle.permit(
                self._record.timestamp, len(body), bool(request.fallbacks), failures
            )
            if permit is None:
                if not request.fallbacks:
                    return failure
                if handoff := await self._hand_off():
                    return handoff
                continue

            outcome = await self._attempt_with(permit, failures)
            if isinstance(outcome, Delivery):
                return outcome
            failure, failures = outcome, failures + 1
            faults += failure.error_class is not ErrorClass.RATE_LIMIT  # Waiting for one's turn uses up no attempt.
            delay = _back_off(failures, failure.retry_after)
            give_up_at = give_up_at or time.monotonic() + provider.retry_seconds
            can_retry = (
                failure.remedy is Remedy.RETRY and faults < provider.attempts and self._has_time(delay, give_up_at)
            )
            worth_retrying = can_retry and failures < _ATTEMPTS_BEFORE_FAILOVER and delay <= WORTH_A_FALLBACK_SECONDS
            if failure.remedy is not Remedy.NONE and not worth_retrying and (handoff := await self._hand_off()):
                return handoff
            if not can_retry:
                return failure

            self._partition.note(self._record.offset, started=False)
            if not self._partition.is_owned:
                return None
            services.metrics.retried(self._report, failure.error_class)
            await asyncio.sleep(delay)

    async def _attempt_with(self, permit: Permit, earlier_failures: int) -> Delivery | Failure:
        services, partition = self._services, self._partition
        throttle, clock = services.throttle, asyncio.get_running_loop().time
        try:
            await self._confirm_ownership()
            partition.note(self._record.offset, started=True)
            self._report.start_attempt(self._record.timestamp)
            self._attempt = Attempt(services.name, services.client, services.reader, self._writer, self._on_content)
            outcome = await self._traced(self._attempt)

            usage = outcome.usage if isinstance(outcome, Delivery) and not self._report.is_count else Usage()
            if usage:
                throttle.pace.settle(clock(), permit.tokens, usage.input_tokens, usage.output_tokens)
            if isinstance(outcome, Delivery) or outcome.error_class not in _PROVIDER_TROUBLE:
                throttle.answered()
            elif outcome.error_class is ErrorClass.RATE_LIMIT:
                throttle.pace.refused(clock(), outcome.retry_after)
            else:
                throttle.breaker.failed(clock(), first_of_its_call=not earlier_failures, was_trial=permit.is_trial)
            services.metrics.attempted(self._report, outcome.error_class)
            return outcome
        finally:
            throttle.release(permit)

    async def _traced(self, attempt: Attempt) -> Delivery | Failure:
        span = traces.start_span(f"{self._request.operation} {self._request.model}", self._request.others, "CLIENT")
        outcome = None
        try:
            outcome = await attempt.run(self._record.value or b"", self._request)
            return outcome
        finally:
            if span:
                usage = outcome.usage if isinstance(outcome, Delivery) else None
                facts = {
                    "gen_ai.operation.name": self._request.operation,
                    "gen_ai.provider.name": self._services.name,
                    "gen_ai.request.model": self._request.model,
                    "gen_ai.usage.input_tokens": usage.input_tokens if usage else None,
                    "gen_ai.usage.output_tokens": usage.output_tokens if usage else None,
                }
                span.end(outcome.error_class if outcome else "interrupted", facts)

    async def _confirm_ownership(self) -> None:
        """A process that was frozen, or cut off from Kafka, may have lost the partition without hearing of it."""
        partition = self._partition
        lease = self._services.config.kafka.session_timeout_ms / 2000
        while time.monotonic() - partition.saved_at > lease:
            partition.note(self._record.offset, started=False)
            await partition.saved(partition.version)

    def _on_content(self) -> None:
        self._note_answering()
        self._report.note_first_content()
        self._services.throttle.answered()
        if self._interruption and not (self._is_cancelled or self._interruption.expired()):
            self._interruption.reschedule(None)  # The deadline is for the answer's beginning.

    def _note_answering(self) -> int:
        if self._answering_version is None:
            self._partition.note(self._record.offset, started=True, answering=True)
            self._answering_version = self._partition.version
        return self._answering_version

    async def _hand_off(self) -> Handoff | None:
        """The fallbacks are looked at once. If none can take the request, it stays with this provider."""
        if not self._request.fallbacks:
            return None
        self._request.others = self._writer.others()
        handoff = await self._services.failover.prepare(self._record.key, self._request)
        self._request.fallbacks = ()
        return handoff

    def _has_time(self, delay: float, give_up_at: float) -> bool:
        deadline = self._request.deadline
        return time.monotonic() + delay < give_up_at and (deadline is None or time.time() + delay < deadline / 1000)

    def _stopped(self, message: str, error_class: ErrorClass, outcome: str) -> Delivery | Failure:
        if self._attempt and self._writer.chunks:
            return Delivery(self._writer.ending([], outcome), self._attempt.usage, error_class)
        return self._failure(message, error_class)

    def _failure(self, message: str, error_class: ErrorClass) -> Failure:
        return Failure.own(self._provider.format, message, error_class)

    def _as_delivery(self, failure: Failure) -> Delivery:
        try:
            records = self._writer.whole("error", failure.body, failure.status, failure.retry_after)
        except Unsendable:
            short = self._failure("The provider's error is too large for Kafka.", failure.error_class)
            records = self._writer.whole("error", short.body, failure.status, failure.retry_after)
        return Delivery(records, None, failure.error_class)

    async def _write(self, records: list[OutgoingRecord]) -> None:
        await self._writer.flush()
        await asyncio.gather(*[await enqueue(self._services.sender, record) for record in records])

    def _new_writer(self, epoch: int) -> AnswerWriter:
        """The attempt's number rises from request to request, and from owner to owner, and any owner can tell it."""
        record, services = self._record, self._services
        key = record.key or str(Origin(record.topic, record.partition, record.offset)).encode()  # A stream needs one.
        topic = services.config.answers_topic(self._report.route) or ""
        attempt = max(record.timestamp, 0) * 1000 + epoch % 1000
        return AnswerWriter(services.sender, services.gatherer, topic, key, self._request, attempt)

    def _place(self) -> dict[str, object]:
        return at(self._record.topic, self._record.partition, self._record.offset)


def _read_headers(record: TopicRecord, config: Config) -> tuple[Envelope, str | None]:
    """The request's envelope, or else enough of one to tell its caller what is wrong."""
    try:
        return read_envelope(record.headers, "requests", None, config.providers), None
    except ContractError as error:
        context = last_header(record.headers, CONTEXT)
        return Envelope("request", context=context.decode(errors="replace") if context else None), str(error)


def _back_off(failures: int, retry_after: float | None) -> float:
    """The jitter keeps calls that failed together from coming back together."""
    longest = min(_FIRST_BACK_OFF_SECONDS * 2.0 ** min(failures - 1, 16), _LONGEST_BACK_OFF_SECONDS)
    return max(random.uniform(0.5, 1) * longest, random.uniform(1, 1.1) * (retry_after or 0))
