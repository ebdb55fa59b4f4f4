"""Records that stand alone: requests, and answers that came whole."""

import contextlib
from collections.abc import Callable, Sequence
from time import perf_counter

from milena.ir import ErrorClass, Loss, Result, Usage, error_result
from milena.topics.contract import Envelope
from milena.workers.translator.chunk_writer import Outlet
from milena.workers.translator.publisher import Desk, loss_codes
from milena.workers.translator.record_errors import Problem
from milena.workers.translator.routing import Address, Arrival, lacks_context, missing_context


def translate_request(desk: Desk, arrival: Arrival, address: Address) -> None:
    envelope = arrival.envelope

    def forward(source: str, target: str) -> Sequence[Loss]:
        translator = desk.translator(source, target)
        result = translator.request(arrival.record.value or b"", model=envelope.model, stream=envelope.stream)
        headers = Envelope(
            "request",
            format=target,
            attempt=envelope.attempt,
            model=result.model,
            stream=result.stream,
            context=result.context.encode() if result.context else None,
            losses=loss_codes(result.losses),
            others=envelope.others,
        )
        desk.send(desk.output_topic(target, "requests"), arrival.key, result.data, headers.headers())
        desk.outbox.tally.signatures(desk.route, result.signatures)
        return result.losses

    problems = _for_each_target(desk, arrival, address, forward)
    # If any target took the request an answer is coming, and an error would arrive ahead of it.
    if address.source and len(problems) == len(address.targets):
        problem = address.problem or next(iter(problems.values()))
        _tell(desk, arrival, address.source, f"Milena rejected the request: {problem}", problem.class_for_request)


def translate_answer(desk: Desk, arrival: Arrival, address: Address) -> None:
    envelope, body = arrival.envelope, arrival.record.value or b""
    seed = (arrival.key or b"").decode(errors="replace")
    failed = envelope.kind == "error" or (envelope.status or 200) >= 400
    # A translated answer names the model as its caller did, and tokens belong to the one that answered.
    answered_by = envelope.model or (address.context.provider_model if address.context else None)
    usages: list[tuple[str | None, Usage | None]] = []

    def deliver(source: str, target: str) -> Sequence[Loss]:
        translator, context = desk.translator(source, target), address.context_for(target)
        if failed:
            status = envelope.status or 500
            result = translator.error(body, status=status, retry_after=envelope.retry_after, context=context)
        elif address.wants_stream(target) and arrival.key:
            chunks = translator.response_as_stream(body, context=context, model=envelope.model, key=seed)
            outlet = Outlet(desk, arrival.key, target, envelope.attempt, envelope.model, envelope.others)
            outlet.close(chunks.data, chunks.outcome or "complete", chunks.losses)
            usages.append((answered_by, chunks.usage))
            return chunks.losses
        else:
            result = translator.response(body, context=context, model=envelope.model, key=seed)
        losses = result.losses if failed else [*missing_context(envelope, "response"), *result.losses]
        _send_answer(desk, arrival, target, result, losses, failed)
        usages.append((answered_by or result.model, result.usage))
        return losses

    if lacks_context(envelope):
        desk.outbox.tally.context_missing(desk.route)
    for target, problem in _for_each_target(desk, arrival, address, deliver).items():
        _tell(desk, arrival, target, f"Milena could not translate the answer: {problem}", problem.class_for_answer)
    if usages:
        desk.outbox.tally.tokens(desk.route, *usages[0])


def _for_each_target(
    desk: Desk, arrival: Arrival, address: Address, translate: Callable[[str, str], Sequence[Loss]]
) -> dict[str, Problem]:
    """Counts and reports what `translate` does for each target, and gives the targets that failed."""
    record, kind, source = arrival.record, arrival.envelope.kind, address.source or ""
    if address.problem:
        for target in address.targets or (None,):
            desk.count(record, kind, address.source, target).rejected += 1
        desk.dead_letter(record, address.problem)
        return dict.fromkeys(address.targets, address.problem)

    problems = {}
    for target in address.targets:
        counts, started = desk.count(record, kind, source, target), perf_counter()
        try:
            losses = translate(source, target)
        except Exception as error:
            problems[target] = Problem.of(error)
            losses = problems[target].losses
            counts.rejected += 1
        else:
            counts.durations.append(perf_counter() - started)
            if losses:
                counts.lossy += 1
            else:
                counts.clean += 1
        if losses:
            desk.count_losses(record.offset, source, target, losses)
            desk.report_losses(arrival.key, record.offset, kind, (source, target), losses, target in problems)
    desk.dead_letters(record, problems, len(address.targets))
    return problems


def _send_answer(
    desk: Desk, arrival: Arrival, target: str, result: Result, losses: Sequence[Loss], failed: bool
) -> None:
    headers = Envelope(
        "error" if failed or result.status >= 400 else "response",
        format=target,
        attempt=arrival.envelope.attempt,
        model=result.model or arrival.envelope.model,
        status=result.status,
        retry_after=result.retry_after,
        losses=loss_codes(losses),
        others=arrival.envelope.others,
    )
    desk.send(desk.output_topic(target, "responses"), arrival.key, result.data, headers.headers())


def _tell(desk: Desk, arrival: Arrival, caller: str, message: str, error_class: ErrorClass) -> None:
    """Nobody waits for ever. If the caller's own topic is the trouble, the dead letter is all that can be done."""
    with contextlib.suppress(Problem):
        _send_answer(desk, arrival, caller, error_result(caller, message, error_class), (), failed=True)
