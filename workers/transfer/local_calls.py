"""Calls providers from this process, with no Kafka.

A call takes the steps of docs/life-of-a-call.md, through the worker's routing and the executor's own code. Its records
are handed from one to the other in memory, and the caller gets what the ledger would have said beside the answer.
"""

import itertools
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple, Self

from msgspec import Raw

from milena.ir import Call, Operation, error_result
from milena.ir.losses.report import loss_codes
from milena.ir.native import replace
from milena.topics.config import Config
from milena.topics.config.model import DEFAULT_ROUTE
from milena.topics.config.providers import split_target
from milena.topics.connection import Connection, new_key
from milena.topics.contract import CallFacts, Priority, RecordLocation
from milena.topics.exceptions import SetupError
from milena.topics.kafka.reader import TopicRecord
from milena.topics.kafka.records import FetchedRecord, pack_headers
from milena.topics.kafka.sender import OutgoingRecord
from milena.workers.calls.choosing import after_failover, model_in
from milena.workers.calls.ledger import CallEnding, CallSubject, call_record
from milena.workers.calls.preparing import PreparedRequest
from milena.workers.calls.pricing import has_price
from milena.workers.calls.record_errors import RecordError
from milena.workers.executor.dollar_cap import DollarCap
from milena.workers.executor.local import LocalExecutor
from milena.workers.files.wording import printable
from milena.workers.processes import allow_many_connections
from milena.workers.transfer.run_accounts import add_account, json_of
from milena.workers.transfer.run_output import Answer
from milena.workers.translator.call_endings import attempts_before_failover, was_cancelled
from milena.workers.translator.routing import InputRecord, name_call, receive, resolve_routing
from milena.workers.translator.translator_cache import Translators


class RoutedCall(NamedTuple):
    format: str
    received: InputRecord
    choices: tuple[str, ...]


class LocalRouter:
    """What a worker does before a call. It needs no key, and calls nobody."""

    def __init__(
        self,
        config: Config,
        route: str = DEFAULT_ROUTE,
        headers: Mapping[str, bytes] | None = None,
        priority: Priority | None = None,
        needs_prices: bool = False,
    ) -> None:
        self.translators, self._connection = Translators(config), Connection(config, (), route=route)
        self.topic = self._connection.input
        self._config, self._headers, self._priority, self._needs_prices = config, headers, priority, needs_prices
        self._offsets = itertools.count()

    def route(self, format_name: str, body: bytes, target: str, model: str | None, operation: Operation) -> RoutedCall:
        """Raises RecordError for a fault of this request, and SetupError for a target that cannot be called."""
        config, topic = self._config, self.topic
        request = self._connection.envelope(
            target, model, self._headers, stream=False, operation=operation, format=format_name, priority=self._priority
        )
        request.execute = True
        record = FetchedRecord(next(self._offsets), _now(), new_key(), body, pack_headers(request.headers()))
        received = receive(record, topic, config.limits.record_bytes)
        name_call(received, RecordLocation(topic.topic, 0, record.offset), topic, config)
        routing = resolve_routing(received, config, topic)
        if problem := routing.problem or next(iter((routing.refusals or {}).values()), None):
            raise problem
        choices, *others = routing.choices.values()
        if others:
            raise SetupError("A call has one target, and this one has several.")
        asked = model_in(body, received.envelope.model)
        if cause := self._why_not_callable(format_name, choices[0], asked):
            raise SetupError(cause)
        fallbacks = [each for each in choices[1:] if not self._why_not_callable(format_name, each, asked)]
        return RoutedCall(format_name, received, (choices[0], *fallbacks))

    def prepare(self, call: RoutedCall, facts: CallFacts, choices: Sequence[str]) -> PreparedRequest:
        """Raises RecordError."""
        body, request = call.received.record.value or b"", call.received.envelope
        try:
            return self.translators.preparer.prepare(self.topic.route, call.format, body, request, facts, choices)
        except Exception as error:
            raise RecordError.of(error) from None

    def _why_not_callable(self, format_name: str, choice: str, asked: str | None) -> str | None:
        name, providers = split_target(choice)[0], self._config.providers
        if name not in providers:
            known = f"the providers are {', '.join(providers)}" if providers else "name one in --config"
            return f"{name} is a format and no provider; {known}."
        if not self._needs_prices:
            return None
        model = self.translators.preparer.provider_model(self.topic.route, format_name, choice, asked)
        if has_price(providers[name], model):
            return None
        return printable(
            f"{name}/{model[:100]} has no price, so --max-dollars cannot hold it. Add one to providers.{name}.prices. "
            'For a proxy or a server on this machine that bills as a known provider does, set price_list = "openai" '
            "or the like in --config."
        )


class LocalCaller:
    """Any number of concurrent calls. Use it as an asynchronous context manager."""

    def __init__(
        self,
        config: Config,
        max_dollars: float | DollarCap | None = None,
        *,
        route: str = DEFAULT_ROUTE,
        headers: Mapping[str, bytes] | None = None,
        priority: Priority | None = None,
    ) -> None:
        """Its calls are batch calls, unless `priority` says otherwise."""
        self.cap = max_dollars if isinstance(max_dollars, DollarCap) else DollarCap(max_dollars)
        self._config, self._resources = config, AsyncExitStack()
        self._router = LocalRouter(config, route, headers, priority, needs_prices=self.cap.limit is not None)
        self._answers = config.inputs[config.answers_topic(route) or self._router.topic.topic]
        self._executor = LocalExecutor(config, self.cap, self._resources)

    async def __aenter__(self) -> Self:
        allow_many_connections()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._resources.aclose()

    def stop(self) -> None:
        """Make no further attempt. Those under way go on."""
        self._executor.stop()

    async def check(
        self, format_name: str, body: bytes, target: str, model: str | None = None, operation: Operation = "chat"
    ) -> None:
        """Raises the SetupError that `ask` would, and calls nobody."""
        with suppress(RecordError):
            await self._open(self._router.route(format_name, body, target, model, operation))

    async def ask(
        self, format_name: str, body: bytes, target: str, model: str | None = None, operation: Operation = "chat"
    ) -> Answer:
        """The answer has no status if the cap or `stop` came first. Raises SetupError, as for a missing key."""
        try:
            call = self._router.route(format_name, body, target, model, operation)
            prepared = self._router.prepare(call, call.received.envelope.call, call.choices)
        except RecordError as problem:
            return _rejection(format_name, problem)
        await self._open(call)
        while True:
            if not (records := await self._execute(call, prepared)):
                return Answer()
            first = self._receive(records[0])
            if first.envelope.kind != "failover":
                return self._answer(call, prepared, records)
            if not (following := self._after_failover(call, prepared, first)):
                failure = records[0]._replace(value=first.envelope.failure or b"")
                return self._answer(call, prepared, [failure])
            prepared = following

    async def _open(self, call: RoutedCall) -> None:
        for choice in call.choices:
            await self._executor.open(split_target(choice)[0])

    async def _execute(self, call: RoutedCall, prepared: PreparedRequest) -> list[OutgoingRecord]:
        own, topic = call.received.record, self._config.provider_topic(prepared.name)
        headers = tuple(prepared.envelope.headers())
        request = TopicRecord(topic, 0, own.offset, _now(), own.key, prepared.result.data, headers)
        original = TopicRecord(self._router.topic.topic, 0, own.offset, own.timestamp, own.key, own.value, ())
        return await self._executor.execute(prepared.name, request, original)

    def _receive(self, record: OutgoingRecord) -> InputRecord:
        fetched = FetchedRecord(0, _now(), record.key, record.value, pack_headers(list(record.headers)))
        return receive(fetched, self._answers, self._config.limits.largest_batch_bytes)

    def _after_failover(self, call: RoutedCall, last: PreparedRequest, failover: InputRecord) -> PreparedRequest | None:
        """None if the call ends in the error that came with the failover."""
        facts, failed_choice = failover.envelope.call, f"{last.name}/{last.result.model or ''}"
        moved = replace(facts, failovers=facts.failovers + 1, attempts=attempts_before_failover(failover))
        onward, choices = after_failover(moved, failed_choice)
        if choices:
            with suppress(RecordError):
                return self._router.prepare(call, onward, choices)
        return None if failover.envelope.failure else self._router.prepare(call, moved, (failed_choice,))

    def _answer(self, call: RoutedCall, prepared: PreparedRequest, records: list[OutgoingRecord]) -> Answer:
        last = self._receive(records[-1])
        envelope, facts = last.envelope, prepared.envelope.call
        if envelope.rejected == "over-quota" or was_cancelled(envelope):
            return Answer()
        back = self._router.translators[self._router.topic.route, prepared.format, call.format]
        key, model = (records[0].key or b"").decode(), prepared.result.model
        way_back = Call(back, prepared.result.context, model=model, key=key)
        try:
            if envelope.kind == "end":  # The provider has streamed, though it was not asked to.
                joined = way_back.stream().feed_all(record.value for record in records if record.value)
                data, status, losses = joined.data[0], joined.status, joined.losses
            else:
                is_good = envelope.kind == "response"
                body = records[0].value
                result = way_back.response(body) if is_good else way_back.error(body, status=envelope.status or 500)
                data, status, losses = result.data, result.status, result.losses
            answer = Answer(status=status, response=json_of(data), loss_codes=list(loss_codes(losses)))
        except Exception as error:
            problem = RecordError.of(error)
            message = f"Milena could not translate the answer: {problem}"
            result = error_result(call.format, message, problem.class_for_answer)
            answer = Answer(status=result.status, response=Raw(result.data), rejected=problem.code)
        answer.provider, answer.provider_model, answer.request_losses = prepared.name, model, list(facts.losses)
        subject = CallSubject(facts.id or "", self._router.topic.route, facts, call.format, model)
        ending = CallEnding("answered" if (answer.status or 0) < 400 else "failed", _now())
        add_account(answer, call_record(subject, attempts_before_failover(last), ending))
        return answer


def _rejection(format_name: str, problem: RecordError) -> Answer:
    error = error_result(format_name, f"Milena rejected the request: {problem}", problem.class_for_request)
    codes = list(loss_codes(problem.losses))
    return Answer(
        status=error.status,
        response=Raw(error.data),
        loss_codes=codes,
        request_losses=codes,
        rejected=problem.code,
        cost_dollars=0.0,
    )


def _now() -> int:
    return int(1000 * time.time())
