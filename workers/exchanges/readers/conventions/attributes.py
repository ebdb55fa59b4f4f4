"""What the conventions share: lists that are flattened into numbered names, and the `gen_ai` settings and usage."""

from typing import Any

from milena.ir.model import Json, Usage
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.exchanges.exchange import as_list, as_text
from milena.workers.exchanges.json_text import decoded, parse
from milena.workers.exchanges.rebuild.answers import AnswerFacts
from milena.workers.exchanges.rebuild.usage import count, token_usage

NO_MESSAGES = "a model call whose span holds no messages (if they are in log events, give those too)"
CUT = "the span lost attributes, so turns may be missing; raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"

_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")
_MARKS_OF_A_STREAM = ("gen_ai.request.stream", "gen_ai.is_streaming", "llm.is_streaming")
_MARKS_OF_A_FRAMEWORK = ("model_request_parameters", "gen_ai.client.operation.duration")  # Pydantic AI, and Vercel


def listed(attributes: Json, name: str) -> list[Any]:
    """An attribute that is JSON text, or a structured value where the exporter has those."""
    value = attributes.get(name)
    return as_list(parse(value, name) if isinstance(value, str) and value else value)


def numbered(attributes: Json, prefix: str) -> list[Json]:
    """`prefix.0.role` and `prefix.1.role` as two objects, each with `role`."""
    items: dict[int, Json] = {}
    for name, value in attributes.items():
        if name.startswith(prefix + "."):
            number, _, member = name[len(prefix) + 1 :].partition(".")
            if number.isdecimal() and len(number) < 9:
                items.setdefault(int(number), {})[member] = value
    return [items[number] | {"position": number} for number in sorted(items)]


def whole_turns(attributes: Json, prefix: str) -> list[Json]:
    turns = numbered(attributes, prefix)
    if turns and turns[-1]["position"] != len(turns) - 1:
        raise Rejected("not-replayable", CUT)
    return turns


def settings(attributes: Json) -> Json:
    """Under the names that Chat and the IR share."""
    found = {name: attributes.get(f"gen_ai.request.{name}") for name in _SETTINGS}
    stop = decoded(attributes.get("gen_ai.request.stop_sequences"))  # Logfire's is JSON text.
    found["stop"] = [stop] if as_text(stop) else stop or None
    return {name: value for name, value in found.items() if value is not None}


def answer_facts(attributes: Json) -> AnswerFacts:
    model = attributes.get("gen_ai.response.model") or attributes.get("gen_ai.request.model")
    endings = as_list(decoded(attributes.get("gen_ai.response.finish_reasons")))
    endings = [*endings, attributes.get("anthropic.message.stop_reason")]
    is_stream = any(attributes.get(name) is True for name in _MARKS_OF_A_STREAM)
    saves_ending = is_stream or attributes.get("logfire.span_type") == "log" or "model_request_parameters" in attributes
    return AnswerFacts(attributes.get("gen_ai.response.id"), model, _usage(attributes), endings, saves_ending)


def _usage(attributes: Json) -> Usage | None:
    def tokens(*names: str) -> Any:
        return next((attributes[key] for name in names if (key := f"gen_ai.usage.{name}") in attributes), None)

    tokens_in, total = tokens("input_tokens", "prompt_tokens"), tokens("total_tokens")
    cached = tokens("cache_read.input_tokens", "cache_read_input_tokens")
    written = tokens("cache_write.input_tokens", "cache_creation.input_tokens", "cache_creation_input_tokens")
    if tokens_in is not None and _counts_as_converse_does(attributes):
        tokens_in, total = count(tokens_in) + count(cached) + count(written), None
    reasoning = tokens("reasoning.output_tokens", "reasoning_tokens")
    return token_usage(
        tokens_in, tokens("output_tokens", "completion_tokens"), cached, reasoning, written=written, total=total
    )


def _counts_as_converse_does(attributes: Json) -> bool:
    """The instrumentations of boto3 pass on an input that leaves out the cached tokens. Frameworks add them."""
    provider = attributes.get("gen_ai.provider.name") or attributes.get("gen_ai.system")
    return provider == "aws.bedrock" and not any(name in attributes for name in _MARKS_OF_A_FRAMEWORK)
