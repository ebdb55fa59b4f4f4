"""Token counts. The IR's totals include their parts, and tracers leave out cached tokens or thoughts without saying."""

from typing import Any

from milena.ir.model import Json, Usage
from milena.workers.exchanges.exchange import as_number, as_object


def count(value: Any) -> int:
    return int(as_number(value) or 0)


def token_usage(
    tokens_in: Any,
    tokens_out: Any,
    cached: Any = None,
    reasoning: Any = None,
    *,
    written: Any = None,
    total: Any = None,
) -> Usage | None:
    """However an export spelled the numbers. `cached` tokens were read from a cache, and `written` ones put there.

    A part was left out of its sum if it is larger than the sum, or if the `total` is larger by just that much.
    """
    if as_number(tokens_in) is None and as_number(tokens_out) is None:
        return None
    usage = Usage(count(tokens_in), count(tokens_out), count(cached) or None, count(written) or None)
    usage.reasoning_tokens = count(reasoning) or None
    in_cache, thoughts = count(cached) + count(written), count(reasoning)
    uncounted = count(total) - usage.input_tokens - usage.output_tokens
    if in_cache > usage.input_tokens or uncounted in (in_cache, in_cache + thoughts):
        usage.input_tokens += in_cache
        uncounted -= in_cache
    if thoughts > usage.output_tokens or uncounted == thoughts:
        usage.output_tokens += thoughts
    return usage


def usage_at(
    counts: Any, tokens_in: str, tokens_out: str, cached: str, reasoning: str = "", **others: str
) -> Usage | None:
    """The same from an object, by the names that its numbers have there."""
    found = as_object(counts).get
    named = {argument: found(name) for argument, name in others.items()}
    return token_usage(*map(found, (tokens_in, tokens_out, cached, reasoning)), **named)


def totals_in(usage: Json) -> tuple[Any, Any]:
    """The input and the output, under Chat's names or the other formats'."""
    tokens_in = usage.get("prompt_tokens", usage.get("input_tokens"))
    return tokens_in, usage.get("completion_tokens", usage.get("output_tokens"))
