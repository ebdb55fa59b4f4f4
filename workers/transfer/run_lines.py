"""What `milena run` keeps of each call that it reads, and the same calls with their new answers."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache

import msgspec
from msgspec import Raw

from milena.ir import TranslationError, Translator, Usage, parse_json
from milena.ir.formats import get_format
from milena.ir.model import Text
from milena.topics.contract import encode_value
from milena.workers.calls.conversation import lasting_text
from milena.workers.calls.ledger import tokens_of
from milena.workers.exchanges.convert import plain_answer
from milena.workers.exchanges.exceptions import Skipped
from milena.workers.exchanges.exchange import Exchange, as_number
from milena.workers.exchanges.recognition import IR_MARK
from milena.workers.files.allowed_gaps import refuse_unfit_to_send
from milena.workers.files.estimates import Dollars, PriceBook
from milena.workers.transfer.encoding import other_members
from milena.workers.transfer.run_accounts import json_of
from milena.workers.transfer.run_journal import RunAnswer, RunJournal, RunLine
from milena.workers.transfer.run_output import RUN_MEMBER, Answer, RunCall
from milena.workers.transfer.run_sample import Candidate, RunSample

# What a line says of the answer that was logged with it, which this run replaces.
_OF_THE_OLD_ANSWER = (
    *("status", "not_run", "response_missing", "response_format", "losses", "loss_codes", "outcome"),
    *("answers", "provider", "provider_model", RUN_MEMBER),
)
_DURATIONS = ("total_ms", "duration_ms", "latency_ms")

_translator = cache(lambda source, target: Translator(source, target, training=True))


class Source(msgspec.Struct):
    """What is kept of a line beside its request."""

    members: dict[str, Raw]
    key: str
    log_kind: str
    group: str
    logged: Answer | None

    @classmethod
    def of(cls, line: RunLine) -> "Source":
        return msgspec.json.decode(line.members, type=cls)


def add_exchange(sample: RunSample, exchange: Exchange, prices: PriceBook) -> None:
    """Raises Skipped, Rejected or TranslationError for an exchange with nothing whole to ask."""
    if exchange.request is None:
        raise Skipped("an answer with no request")
    refuse_unfit_to_send(exchange)
    body, logged = encode_value(exchange.request), _logged_answer(exchange, prices)
    if exchange.training:
        body, logged = _split_example(exchange.format, body)
    others = {name: value for name, value in other_members(exchange).items() if name not in _OF_THE_OLD_ANSWER}
    members = {name: Raw(msgspec.json.encode(value)) for name, value in ({"id": exchange.key} | others).items()}
    # A line of Vertex's need have no id, and so looks like a plain log's. Only its results can be joined without one.
    is_vertexs = exchange.format == "gemini" and exchange.id is None and exchange.log.kind == "log"
    log_kind = "vertex-batch" if is_vertexs else exchange.log.kind
    source = Source(members, exchange.key, log_kind, _group_of(exchange, body), logged)
    call = Candidate(exchange.format, exchange.operation, exchange.model, msgspec.json.encode(source), body)
    sample.add(call, source.group, logged)


def _logged_answer(exchange: Exchange, prices: PriceBook) -> Answer | None:
    """None also for one that cannot be read, which keeps no request from being asked."""
    if not exchange.answered:
        return None
    try:
        whole = plain_answer(exchange, exchange.format)
    except TranslationError:
        return None
    bill, answer = prices.logged_bill(exchange, whole.usage), whole.exchange.answer
    return Answer(
        status=answer.status or 200,
        response=answer.body,
        provider_model=bill.model,
        usage=tokens_of(bill.usage) if bill.usage else None,
        ms=_logged_ms(exchange),
        cost_dollars=bill.dollars,
    )


def _logged_ms(exchange: Exchange) -> int | None:
    if (span := exchange.log.sighting) and span.start and span.end and span.start < span.end:
        return round(1000 * (datetime.fromisoformat(span.end) - datetime.fromisoformat(span.start)).total_seconds())
    stated = next(filter(None, (as_number(exchange.log.members.get(name)) for name in _DURATIONS)), None)
    return round(stated) if stated else None


def _split_example(format_name: str, example: bytes) -> tuple[bytes, Answer | None]:
    """A training example ends in the turn to be learned. That is the turn to ask for, and so the logged answer."""
    document = parse_json(_translator(format_name, "ir").request(example).data, exact=True)
    turns, ending, back = document["request"]["messages"], list[object](), _translator("ir", format_name)
    while turns and turns[-1]["role"] == "assistant":
        ending.insert(0, turns.pop())
    logged = None
    if ending:
        response = {"type": "response", "choices": [{"messages": ending, "finish": {"reason": "stop"}}]}
        with suppress(TranslationError):
            answer = back.response({IR_MARK: document[IR_MARK], "response": response})
            logged = Answer(status=200, response=Raw(answer.data))
    return back.request(document).data, logged


def _group_of(exchange: Exchange, body: bytes) -> str:
    """A digest of the system prompt and the tools' names."""
    shared: list[object] = [exchange.operation]
    with suppress(TranslationError, RecursionError):  # Its translation will say what is wrong with it.
        if exchange.operation == "chat" and isinstance(parsed := parse_json(body, "request"), dict):
            request = get_format(exchange.format).read_request(parsed, exchange.model)
            parts = (part for message in request.system for part in message.parts)
            shared.append("".join(lasting_text(part) for part in parts if isinstance(part, Text)))
            shared.append(sorted(getattr(tool, "name", type(tool).__name__) for tool in request.tools))
    return hashlib.sha256(repr(shared).encode()).hexdigest()[:16]


def logged_usage(source: Source) -> Usage | None:
    tokens = source.logged and source.logged.usage
    if not tokens:
        return None
    return Usage(tokens.input_tokens, tokens.output_tokens, tokens.cache_read_tokens, tokens.cache_write_tokens)


class RunResults:
    """Gives the calls with their answers, and counts those for each target."""

    def __init__(self, journal: RunJournal, sample: RunSample) -> None:
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.dollars: defaultdict[str, Dollars] = defaultdict(Dollars)
        self._journal, self._sample = journal, sample

    def calls(self) -> Iterator[tuple[RunCall, Source]]:
        for line in self._journal.lines():
            source, answers = Source.of(line), self._journal.answers(line)
            call = RunCall(
                id=source.members["id"],
                format=line.format,
                operation=line.operation,
                model=line.model,
                request=json_of(line.body),
                logged=source.logged,
                answers={target: self._counted(line, target, saved) for target, saved in answers.items()},
                group=source.group,
                group_totals=self._sample.totals_of(source.group),
                log_totals=self._sample.totals,
                log_groups=self._sample.groups,
            )
            yield call, source

    def _counted(self, line: RunLine, target: str, saved: RunAnswer | None) -> Answer:
        counts = self.counts[target]
        if saved is None:
            counts["missing"] += 1
            return Answer()
        counts["answered" if saved.status < 400 else "failed"] += 1
        answer = saved.as_answer()
        if answer.usage is None:  # An earlier release asked for it, or the ledger could not be read.
            with suppress(TranslationError):
                usage = _translator(line.format, line.format).response(saved.body, operation=line.operation).usage
                answer.usage = tokens_of(usage) if usage else None
        if answer.usage:
            counts["input"] += answer.usage.input_tokens
            counts["output"] += answer.usage.output_tokens
        counts["denied"] += answer.rejected == "loss-denied"
        self.dollars[target].add(Dollars.of(answer.cost_dollars))
        return answer
