"""Translates the records that stand alone: requests, failovers, and answers that came whole.

Such a record is translated once for each of its targets, and needs no state. A target that fails does not hold up the
others. Where a failure would leave a caller waiting, the caller is sent an error in its own format.

A translated request carries llm-context, which the executor copies onto the answer. It lets the answer's translation
restore the caller's tool names, and give a stream to a caller that asked for one.

A *failover* is a call that an executor has handed back: the caller's own request, with the choices that are left. It
takes the same way as a new request.
"""

import contextlib
from collections.abc import Callable, Sequence

from milena.ir import Call, ErrorClass, Loss, Result, StreamResult, Usage, error_result
from milena.ir.losses.report import loss_codes
from milena.ir.native import replace
from milena.topics.contract import CallFacts, Envelope, RecordLocation, branch_id, write_context
from milena.topics.kafka.records import pack_headers
from milena.topics.references import of_branch
from milena.workers.calls.accounting import Translated
from milena.workers.calls.choosing import after_failover
from milena.workers.calls.ledger import CallEnding
from milena.workers.calls.preparing import PreparedRequest
from milena.workers.calls.record_errors import RecordError
from milena.workers.translator.call_endings import (
    attempts_before_failover,
    ending_in_problem,
    ending_in_result,
    record_answer,
    record_rejections,
    was_cancelled,
    was_ended_by_executor,
)
from milena.workers.translator.chunk_writer import ChunkWriter
from milena.workers.translator.large_bodies import reference_for
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.routing import InputRecord, Routing, lacks_context, missing_context


def translate_request(publisher: Publisher, received: InputRecord, routing: Routing) -> None:
    call, source, is_shared = received.envelope.call, routing.source or "", len(routing.targets) > 1
    problems = _for_each_target(publisher, received, routing, lambda to: _forward(publisher, received, routing, to))
    if not (problems or routing.problem):
        return
    record_rejections(publisher, received, routing, problems)
    if not routing.source:
        return
    names_providers = any(publisher.config.format_of(target) != target for target in routing.targets)
    if is_shared and (names_providers or call.reply_partition is not None):
        # Such a caller waits for an answer from each target, and can tell them apart.
        for target, problem in problems.items():
            _send_error(publisher, received, source, problem, _branch_of(call, target))
    elif len(problems) == len(routing.targets):
        # If any target took the request an answer is coming, and an error would arrive ahead of it.
        unsent = replace(call, provider=None, losses=())  # A choice that was noted in it may not have fitted.
        _send_error(publisher, received, source, routing.problem or next(iter(problems.values())), unsent)


def translate_failover(publisher: Publisher, received: InputRecord, routing: Routing) -> None:
    """If no fallback can take the call, it gets the error that came with it, or else goes back to where it was."""
    envelope, context = received.envelope, routing.context
    call, provider = envelope.call, envelope.call.provider
    if routing.problem or context is None or provider is None:
        code = "bad-header" if context else "invalid-context"  # The second tells a replay that no call has ended.
        routing.problem = routing.problem or RecordError(code, "a failover needs the llm-context of a provider's call")
        translate_answer(publisher, received, routing)
        return
    caller, failed_choice = context.format, f"{provider}/{context.provider_model or ''}"
    if call.translated_body:
        publisher.bodies.remove_translation(call)
        call.translated_body = None
    moved = replace(
        call, route=publisher.route, failovers=call.failovers + 1, attempts=attempts_before_failover(received)
    )
    onward, choices = after_failover(moved, failed_choice)

    def to_fallback(first: str) -> Translated:
        prepared = _prepare(publisher, received, caller, onward, choices)
        translated = _send_request(publisher, received, prepared)
        if prepared.envelope.call.signatures is None:
            publisher.outbox.stats.failovers[publisher.route, provider, prepared.name] += 1
        return translated

    def back_again(choice: str) -> Translated:
        return _send_request(publisher, received, _prepare(publisher, received, caller, moved, (choice,)))

    if choices and not publisher.translate_each(received, "request", caller, choices[:1], to_fallback):
        return
    if envelope.failure:
        record = replace(received.record, value=envelope.failure, reference=None)
        error = replace(received, record=record, envelope=replace(envelope, kind="error", model=None))
        translate_answer(publisher, error, routing)
    elif problems := publisher.translate_each(received, "request", caller, (failed_choice,), back_again):
        publisher.dead_letters(received.record, problems, 1)
        _send_error(publisher, received, caller, problems[failed_choice], call)
        ending = ending_in_problem(caller, problems[failed_choice], received.record.timestamp)
        record_answer(publisher, received, ending, None)


def translate_answer(publisher: Publisher, received: InputRecord, routing: Routing) -> bool:
    """Whether it was a good answer, and reached all its targets."""
    envelope, body, source = received.envelope, received.record.value or b"", routing.source or ""
    key = received.own_key or b""
    failed = envelope.kind == "error" or (envelope.status or 200) >= 400
    status = (envelope.status or 500) if failed else 200
    # A translated answer names the model as its caller did, and tokens belong to the one that answered.
    answered_by = envelope.model or (routing.context.provider_model if routing.context else None)
    if routing.context and envelope.operation == "chat":  # An executor need only copy the context.
        envelope.operation = routing.context.operation
    if failed and publisher.route in publisher.config.step_routes and was_cancelled(envelope):
        envelope.rejected = "cancelled"  # By its status alone, a step would take it for a refusal and ask again.
    usages: list[tuple[str | None, Usage | None]] = []
    errors: list[ErrorClass] = []
    delivered: list[Result | StreamResult] = []

    def deliver(target: str) -> Translated:
        back, context = publisher.translator(source, target), routing.context_for(target)
        call = Call(back, context, model=envelope.model, key=key.decode(errors="replace"), operation=envelope.operation)
        if not key:
            call.wants_stream = False  # Chunks with no key would have no order.
        result = call.answer(body, status=status, retry_after=envelope.retry_after, failed=failed)
        if isinstance(result, StreamResult):
            partition = envelope.call.reply_partition
            writer = ChunkWriter(
                publisher, key, target, envelope.attempt, envelope.model, envelope.passed_on(), partition
            )
            writer.close(result.data, result.outcome or "complete", result.losses)
            publisher.told[envelope.call.branch] = result.outcome not in (None, "complete")
            usages.append((answered_by, result.usage))
            delivered.append(result)
            return Translated(target, result.losses)
        losses = result.losses if failed else [*missing_context(envelope, "response"), *result.losses]
        _send_answer(publisher, received.own_key, envelope, target, result, losses)
        usages.append((answered_by or result.model, result.usage))
        delivered.append(result)
        if result.error_class:
            errors.append(result.error_class)
        return Translated(target, losses)

    if lacks_context(envelope):
        publisher.outbox.stats.context_missing(publisher.route)
    count_request_losses(publisher, received, routing)
    problems = _for_each_target(publisher, received, routing, deliver)
    for target, problem in problems.items():
        _send_error(publisher, received, target, problem, envelope.call)
    # The provider answered once, however many targets there are.
    if usages:
        publisher.outbox.stats.tokens(publisher.route, *usages[0])
    if errors and not was_ended_by_executor(envelope):
        publisher.outbox.stats.provider_errors[publisher.route, errors[0]] += 1
    if routing.context and (envelope.call.id or envelope.call.provider):
        at = received.record.timestamp
        if delivered:
            record_answer(publisher, received, ending_in_result(delivered[0], failed, at), delivered[0].usage)
        elif cause := next(iter(problems.values()), None):
            record_answer(publisher, received, ending_in_problem(next(iter(problems)), cause, at), None)
    return bool(usages) and not (failed or errors or problems)


def give_up(publisher: Publisher, received: InputRecord, routing: Routing, problem: RecordError) -> None:
    """After a fault in Milena, at any point: each call that has not gone on to a provider gets what it still lacks."""
    call, is_request = received.envelope.call, received.envelope.kind == "request"
    is_shared = is_request and len(routing.targets) > 1
    calls = {target: _branch_of(call, target) for target in routing.targets} if is_shared else {}
    calls = calls or {routing.targets[0] if routing.targets else "": call}
    ended = {target: each for target, each in calls.items() if each.branch not in publisher.forwarded}
    is_answered = publisher.told.get(call.branch) is False
    if not (publisher.has_dead_letter or is_answered):
        publisher.count(received.record, received.envelope.kind, routing.source, None).rejected += len(ended)
        publisher.dead_letters(received.record, dict.fromkeys(ended, problem), len(calls))

    # The same fault may strike again, and the letter is then all that can be done.
    with contextlib.suppress(Exception):
        for target, each in ended.items():
            caller = routing.source if is_request else target
            if caller and each.branch not in publisher.told:
                _send_error(publisher, received, caller, problem, each)
    with contextlib.suppress(Exception):
        unrecorded = {target: problem for target, each in ended.items() if each.branch not in publisher.recorded}
        if unrecorded and is_request:
            record_rejections(publisher, received, routing, unrecorded)
        elif unrecorded and received.context:
            at = received.record.timestamp
            failed = ending_in_problem(received.context.format, problem, at)
            record_answer(publisher, received, CallEnding("answered", at, 200) if is_answered else failed, None)


def count_request_losses(publisher: Publisher, answer: InputRecord, routing: Routing) -> None:
    """A choice that fails over costs its caller nothing, so its losses were left for its answer to count."""
    call = answer.envelope.call
    if call.uncounted_losses and routing.context and routing.source and (place := RecordLocation.parse(call.origin)):
        for code, severity, count in call.uncounted_losses:
            publisher.outbox.stats.loss(
                publisher.route, (routing.context.format, routing.source, code, severity), count, place
            )


def _forward(publisher: Publisher, received: InputRecord, routing: Routing, target: str) -> Translated:
    if routing.refusals and target in routing.refusals:
        raise routing.refusals[target]
    call = _branch_of(received.envelope.call, target) if len(routing.targets) > 1 else received.envelope.call
    reference = received.record.reference
    if reference:
        call.request_body = (of_branch(reference, call.branch) if call.branch else reference).decode()
    prepared = _prepare(publisher, received, routing.source or "", call, routing.choices[target])
    context = prepared.result.context
    if routing.refusals is not None and context and context.model != routing.model:
        raise RecordError("not-allowed", "the request names its model twice, and differently")
    translated = _send_request(publisher, received, prepared)
    if reference and call.id:
        publisher.bodies.take_over(received.record, call.branch)
    return translated


def _branch_of(call: CallFacts, target: str) -> CallFacts:
    return replace(call, id=call.id and branch_id(call.id, target), branch=target)


def _prepare(
    publisher: Publisher, received: InputRecord, source: str, call: CallFacts, choices: Sequence[str]
) -> PreparedRequest:
    body = received.record.value or b""
    return publisher.translators.preparer.prepare(publisher.route, source, body, received.envelope, call, choices)


def _send_request(publisher: Publisher, received: InputRecord, prepared: PreparedRequest) -> Translated:
    result, call = prepared.result, prepared.envelope.call
    topic, key = publisher.output_topic(prepared.name, "requests"), received.own_key
    try:
        publisher.send(topic, key, result.data, prepared.envelope.headers())
    except RecordError as problem:
        # Only `milena execute` reads references, and only a call has an end at which its body can be removed.
        if not (call.provider and call.id and result.context and publisher.can_set_aside(problem, result.data)):
            raise
        reference = reference_for(key, result.data, pack_headers(prepared.envelope.headers()))
        context = write_context(result.context, replace(call, translated_body=reference.decode()))
        publisher.send(topic, key, reference, replace(prepared.envelope, context=context).headers())
        publisher.bodies.keep(reference, result.data)
    publisher.forwarded.add(call.branch)
    publisher.outbox.stats.signatures(publisher.route, result.signatures)
    if call.provider and call.id:
        publisher.outbox.stats.providers_asked.add(call.provider)
    return Translated(prepared.format, result.losses, may_fail_over=bool(call.uncounted_losses))


def _for_each_target(
    publisher: Publisher, received: InputRecord, routing: Routing, translate: Callable[[str], Translated]
) -> dict[str, RecordError]:
    """Gives the targets that failed. The record is then a dead letter."""
    record, kind = received.record, received.envelope.kind
    if routing.problem:
        for target in routing.targets or (None,):
            publisher.count(record, kind, routing.source, target and publisher.config.format_of(target)).rejected += 1
        publisher.dead_letters(record, {"": routing.problem}, 1)
        return dict.fromkeys(routing.targets, routing.problem)
    problems = publisher.translate_each(received, kind, routing.source or "", routing.targets, translate)
    # For a refusal that its caller's SDK mends by itself, a letter would be a false alarm in each conversation.
    if received.envelope.call.is_batch or not all(problem.is_asked_again for problem in problems.values()):
        publisher.dead_letters(record, problems, len(routing.targets))
    return problems


def _send_answer(
    publisher: Publisher, key: bytes | None, source: Envelope, target: str, result: Result, losses: Sequence[Loss]
) -> None:
    has_failed = source.kind == "error" or max(source.status or 0, result.status) >= 400
    envelope = Envelope(
        "error" if has_failed else "response",
        format=target,
        attempt=source.attempt,
        model=result.model or source.model,
        status=result.status,
        retry_after=result.retry_after,
        losses=loss_codes(losses),
        operation=source.operation,
    )
    headers = envelope.headers() + source.passed_on()
    topic = publisher.output_topic(target, "responses")
    publisher.send_answer(topic, key, result.data, headers, source.call.reply_partition)
    publisher.told[source.call.branch] = has_failed


def _send_error(
    publisher: Publisher, received: InputRecord, caller: str, problem: RecordError, call: CallFacts
) -> None:
    """Nobody waits for ever. If the caller's own topic is the trouble, the dead letter is all that can be done."""
    if received.envelope.is_request:
        error = error_result(caller, f"Milena rejected the request: {problem}", problem.class_for_request)
    else:
        error = error_result(caller, f"Milena could not translate the answer: {problem}", problem.class_for_answer)
    source = replace(received.envelope, kind="error", call=call, rejected=problem.code)
    with contextlib.suppress(RecordError):
        _send_answer(publisher, received.own_key, source, caller, error, ())
