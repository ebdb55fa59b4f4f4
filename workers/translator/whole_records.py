"""Translates the records that stand alone: requests, and answers that came whole.

Such a record is translated once for each of its targets, and needs no state. A target that fails does not hold up the
others. Where a failure would leave a caller waiting, the caller is sent an error in its own format.

A translated request carries llm-context, which the executor copies onto the answer. It lets the answer's translation
restore the caller's tool names, and give a stream to a caller that asked for one.
"""

import contextlib
from collections.abc import Callable, Sequence
from time import perf_counter

from milena.ir import Call, Loss, Result, StreamResult, Usage, error_result
from milena.ir.losses.loss import loss_codes
from milena.topics.contract import REJECTED, TARGET, Envelope, Header, reply_partition
from milena.workers.monitoring import traces
from milena.workers.providers.dispatch import Origin, is_to_be_executed
from milena.workers.translator.branches import record_key
from milena.workers.translator.chunk_writer import ChunkWriter
from milena.workers.translator.publisher import Publisher
from milena.workers.translator.record_errors import RecordError
from milena.workers.translator.routing import InputRecord, Routing, lacks_context, missing_context


def translate_request(publisher: Publisher, received: InputRecord, routing: Routing) -> None:
    envelope, record = received.envelope, received.record
    origin, is_shared = Origin(*publisher.origin, record.offset), len(routing.targets) > 1
    created = record.timestamp // 1000 if record.timestamp > 0 else None

    def forward(source: str, target: str) -> tuple[str, Sequence[Loss]]:
        choices, branch = (target, *routing.fallbacks), target if is_shared else None
        sent = publisher.dispatcher.dispatch(choices, source, record.value or b"", envelope, origin, branch, created)
        publisher.send(
            publisher.output_topic(sent.name, "requests"), received.key, sent.result.data, sent.envelope.headers()
        )
        publisher.outbox.stats.signatures(publisher.route, sent.result.signatures)
        if sent.name in publisher.config.providers and is_to_be_executed(envelope):
            publisher.outbox.stats.providers_asked.add(sent.name)
        return sent.format, sent.result.losses

    problems = _for_each_target(publisher, received, routing, forward)
    if not routing.source:
        return
    names_providers = any(publisher.config.format_of(target) != target for target in routing.targets)
    if is_shared and (names_providers or reply_partition(envelope.others) is not None):
        # Such a caller waits for an answer from each target, and can tell them apart.
        for target, problem in problems.items():
            _send_error(publisher, received, routing.source, problem, [(TARGET, target.encode())])
    elif len(problems) == len(routing.targets):
        # If any target took the request an answer is coming, and an error would arrive ahead of it.
        _send_error(publisher, received, routing.source, routing.problem or next(iter(problems.values())))


def translate_answer(publisher: Publisher, received: InputRecord, routing: Routing) -> None:
    envelope, body = received.envelope, received.record.value or b""
    seed = record_key(received.key or b"").decode(errors="replace")
    failed = envelope.kind == "error" or (envelope.status or 200) >= 400
    status = (envelope.status or 500) if failed else 200
    # A translated answer names the model as its caller did, and tokens belong to the one that answered.
    answered_by = envelope.model or (routing.context.provider_model if routing.context else None)
    if routing.context and envelope.operation == "chat":  # An executor need only copy the context.
        envelope.operation = routing.context.operation
    usages: list[tuple[str | None, Usage | None]] = []

    def deliver(source: str, target: str) -> tuple[str, Sequence[Loss]]:
        back, context = publisher.translator(source, target), routing.context_for(target)
        call = Call(back, context, model=envelope.model, key=seed, operation=envelope.operation)
        if not received.key:
            call.wants_stream = False  # Chunks with no key would have no order.
        result = call.answer(body, status=status, retry_after=envelope.retry_after, failed=failed)
        if isinstance(result, StreamResult):
            key = received.key or b""
            writer = ChunkWriter(publisher, key, target, envelope.attempt, envelope.model, envelope.others)
            writer.close(result.data, result.outcome or "complete", result.losses)
            usages.append((answered_by, result.usage))
            return target, result.losses
        losses = result.losses if failed else [*missing_context(envelope, "response"), *result.losses]
        _send_answer(publisher, received, target, result, losses, failed)
        usages.append((answered_by or result.model, result.usage))
        if result.error_class and len(usages) == 1:
            publisher.outbox.stats.provider_errors[publisher.route, result.error_class] += 1
        return target, losses

    if lacks_context(envelope):
        publisher.outbox.stats.context_missing(publisher.route)
    problems = _for_each_target(publisher, received, routing, deliver)
    for target, problem in problems.items():
        _send_error(publisher, received, target, problem)
    if usages:  # The provider answered once, however many targets there are.
        publisher.outbox.stats.tokens(publisher.route, *usages[0])


def _for_each_target(
    publisher: Publisher,
    received: InputRecord,
    routing: Routing,
    translate: Callable[[str, str], tuple[str, Sequence[Loss]]],
) -> dict[str, RecordError]:
    """Counts and reports what `translate` does for each target, and gives the targets that failed.

    `translate` gives the format that it wrote, which for a request may be that of a fallback, and the losses.
    """
    record, kind, source = received.record, received.envelope.kind, routing.source or ""
    if routing.problem:
        for target in routing.targets or (None,):
            publisher.count(record, kind, routing.source, target and publisher.config.format_of(target)).rejected += 1
        publisher.dead_letter(record, routing.problem)
        return dict.fromkeys(routing.targets, routing.problem)

    problems = {}
    for target in routing.targets:
        span = traces.start_span(f"translate {kind}", received.envelope.others)
        started = perf_counter()
        try:
            written, losses = translate(source, target)
        except Exception as error:
            problems[target] = RecordError.of(error)
            written, losses = publisher.config.format_of(target), problems[target].losses
            publisher.count(record, kind, source, written).rejected += 1
        else:
            counts = publisher.count(record, kind, source, written)
            counts.durations.append(perf_counter() - started)
            counts.translated(losses)
        if span:
            error_type = problems[target].code if target in problems else None
            span.end(
                error_type, {"milena.source": source, "milena.target": written, "milena.losses": loss_codes(losses)}
            )
        if losses:
            publisher.count_losses(record.offset, source, written, losses)
            publisher.report_losses(received.key, record.offset, kind, (source, written), losses, target in problems)
    publisher.dead_letters(record, problems, len(routing.targets))
    return problems


def _send_answer(
    publisher: Publisher,
    received: InputRecord,
    target: str,
    result: Result,
    losses: Sequence[Loss],
    failed: bool,
    labels: Sequence[Header] = (),
) -> None:
    headers = Envelope(
        "error" if failed or result.status >= 400 else "response",
        format=target,
        attempt=received.envelope.attempt,
        model=result.model or received.envelope.model,
        status=result.status,
        retry_after=result.retry_after,
        losses=loss_codes(losses),
        operation=received.envelope.operation,
        others=[*received.envelope.others, *labels],
    )
    topic = publisher.output_topic(target, "responses")
    publisher.send(topic, received.key, result.data, headers.headers(), reply_partition(headers.others))


def _send_error(
    publisher: Publisher, received: InputRecord, caller: str, problem: RecordError, labels: Sequence[Header] = ()
) -> None:
    """Nobody waits for ever. If the caller's own topic is the trouble, the dead letter is all that can be done."""
    if received.envelope.kind == "request":
        error = error_result(caller, f"Milena rejected the request: {problem}", problem.class_for_request)
    else:
        error = error_result(caller, f"Milena could not translate the answer: {problem}", problem.class_for_answer)
    with contextlib.suppress(RecordError):
        _send_answer(publisher, received, caller, error, (), True, [*labels, (REJECTED, problem.code.encode())])
