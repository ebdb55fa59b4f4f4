"""Dollars without a call: what logged calls cost, and what they might cost on another model.

`milena inspect` and `milena run` both use this. A logged call is priced as the ledger would price it. An estimate takes
the same counts of tokens to the other model's prices, although that model has its own tokenizer and its own answers.
Where the log has no counts, they are guessed from the request's length.
"""

import re
import time
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Final, NamedTuple

import msgspec
from msgspec import Struct, field

from milena.ir import Operation, Usage
from milena.ir.wire.gemini_spelling import to_camel_case
from milena.workers.exchanges.convert import model_named
from milena.workers.exchanges.exchange import Exchange, as_text
from milena.workers.exchanges.readers import BATCHES
from milena.workers.files.wording import counted

if TYPE_CHECKING:  # The configuration and the prices bring Kafka's client with them, which `translate` does without.
    from milena.topics.config.providers import Provider

GUESSED_OUTPUT_TOKENS: Final = 300
_BYTES_IN_A_TOKEN: Final = 4
_MEDIA_LENGTH: Final = 6000  # An image or a page has about the tokens of so much text.
# Google's SDK writes the alphabet for URLs, and some encoders escape the slashes or break the lines.
_BASE64: Final = re.compile(rb"(?:[A-Za-z0-9+/_-]++|\\[/rn])++")
_MOST_TOKENS: Final = 10**9

ESTIMATE_NOTE: Final = "Estimates use the logged counts. Another model has its own tokenizer, and its own answers."


class Dollars(Struct):
    """A sum over the calls whose price is known."""

    dollars: float | None = None
    priced: int = 0

    @classmethod
    def of(cls, dollars: float | None) -> "Dollars":
        return cls(dollars, int(dollars is not None))

    def add(self, other: "Dollars") -> None:
        if other.dollars is not None:
            self.dollars, self.priced = round((self.dollars or 0) + other.dollars, 12), self.priced + other.priced

    def text(self, calls: int) -> str:
        if self.dollars is None:
            return "no price"
        return dollar_text(self.dollars) + (f" for {self.priced:,} of {calls:,}" if self.priced < calls else "")


class Estimate(Struct):
    """Of some calls on one model."""

    calls: int = 0
    guessed: int = 0
    """The calls whose tokens are not in the log."""
    input_tokens: int = 0
    output_tokens: int = 0
    plain: Dollars = field(default_factory=Dollars)
    cached: Dollars = field(default_factory=Dollars)
    """If the cache is read and written as it was in the log."""
    batch: Dollars = field(default_factory=Dollars)
    """At batch prices, with no cache."""

    def add(self, other: "Estimate") -> None:
        self.calls += other.calls
        self.guessed += other.guessed
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.plain.add(other.plain)
        self.cached.add(other.cached)
        self.batch.add(other.batch)


class LoggedBill(NamedTuple):
    model: str | None
    usage: Usage | None
    dollars: float | None


class PriceBook:
    """Finds prices by a model's name alone, since a log does not say which provider answered."""

    def __init__(self, providers: Iterable["Provider"] = ()) -> None:
        self._providers = list(providers)

    def seller(self, model: str) -> "tuple[Provider, str] | None":
        """Who has its price, and under which name. A provider's price for `*` says nothing of another's models."""
        from milena.workers.calls.pricing import maker_of

        by_name = (each for each in self._providers if model in each.prices)
        by_glob = (each for each in self._providers for glob in each.prices if glob != "*" and fnmatchcase(model, glob))
        own = next(by_name, None) or next(by_glob, None)
        return (own, model) if own else maker_of(model)

    def logged_bill(self, exchange: Exchange, usage: Usage | None) -> LoggedBill:
        """At today's prices. `usage` is that of the exchange's answer."""
        from milena.workers.calls.metering import Meter
        from milena.workers.calls.pricing import cost_in_dollars

        answer, meter = exchange.answer, Meter()
        for body in [answer.body] if answer.body is not None else answer.chunks or ():
            meter.read(_as_sent(body))
        charges, usage = meter.charges(), _believed(usage)
        names = [exchange.model or model_named(exchange.request), charges.model]
        if named := as_text(exchange.log.members.get("provider_model")):  # A run's answer bears the request's model.
            names, charges.model = [named], None
        model = next(filter(None, names), None)
        if exchange.operation == "count_tokens" or (exchange.failed and not usage):
            return LoggedBill(model, None, 0.0)
        charges.tier = "batch" if exchange.log.kind in BATCHES else charges.tier
        seller = next(filter(None, map(self.seller, filter(None, names))), None)
        dollars = cost_in_dollars(*seller, usage, time.time(), charges) if seller else charges.dollars
        return LoggedBill(model, usage, dollars)


def _as_sent(answer: object) -> bytes:
    """Google's SDK logs an answer in snake case, and a meter knows the provider's own spelling."""
    data = msgspec.json.encode(answer)
    if b'"usage_metadata"' in data and isinstance(body := msgspec.json.decode(data), dict):
        to_camel_case(body, "")
        return msgspec.json.encode(body)
    return data


def estimate(
    seller: "tuple[Provider, str] | None", logged: Usage | None, request: bytes, operation: Operation
) -> Estimate:
    """Of one call to a provider's model. `request` counts only if there is no `logged` usage."""
    from milena.workers.calls.metering import Charges
    from milena.workers.calls.pricing import cost_in_dollars

    if operation == "count_tokens":
        return Estimate(1, plain=Dollars.of(0.0), cached=Dollars.of(0.0), batch=Dollars.of(0.0))
    usage = logged or Usage(
        max(_length_as_text(request) // _BYTES_IN_A_TOKEN, 1),
        GUESSED_OUTPUT_TOKENS if operation == "chat" else 0,
    )
    plain = Usage(usage.input_tokens, usage.output_tokens)
    as_logged = msgspec.structs.replace(usage, service_tier=None)

    def priced(tokens: Usage, tier: str | None = None) -> Dollars:
        return Dollars.of(cost_in_dollars(*seller, tokens, time.time(), Charges(tier=tier)) if seller else None)

    cached = priced(as_logged)
    if not cached.priced:  # Most providers sell no choice of lifetimes.
        cached = priced(msgspec.structs.replace(as_logged, cache_write_lifetimes=None))
    guessed = int(logged is None)
    return Estimate(1, guessed, plain.input_tokens, plain.output_tokens, priced(plain), cached, priced(plain, "batch"))


def _length_as_text(request: bytes) -> int:
    runs = (found.end() - found.start() for found in _BASE64.finditer(request))
    return len(request) - sum(length - _MEDIA_LENGTH for length in runs if length > _MEDIA_LENGTH)


def is_listed_for_chat(seller: "tuple[Provider, str] | None") -> bool:
    """A model for embeddings has no price for output."""
    return bool(seller and not seller[0].prices and estimate(seller, Usage(0, 1000), b"", "chat").plain.dollars)


def guess_note(guessed: int) -> str:
    return (
        f"The log has no counts for {counted(guessed, 'call')}, so the estimate guesses them: "
        f"the input from its length, and {GUESSED_OUTPUT_TOKENS} tokens for an answer."
    )


def dollar_text(dollars: float) -> str:
    """Small sums keep their digits."""
    if dollars >= 1 or not dollars:
        return f"${dollars:,.2f}"
    whole, _, fraction = f"{dollars:.{4 if dollars >= 0.01 else 6 if dollars >= 1e-5 else 9}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def _believed(usage: Usage | None) -> Usage | None:
    """Some logs hold zeros for "not counted"."""
    counts = (usage.input_tokens, usage.output_tokens) if usage else (0,)
    return usage if min(counts) >= 0 and 0 < max(counts) <= _MOST_TOKENS else None
