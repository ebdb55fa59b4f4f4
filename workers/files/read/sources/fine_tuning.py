"""Fine-tuning files: OpenAI's and Vertex's supervised and preference lines, and Bedrock's conversations."""

from typing import Any

from milena.ir.model import Json
from milena.workers.files.exceptions import Rejected
from milena.workers.files.exchange import Exchange, as_list, as_object
from milena.workers.files.read.sources.base import Source

BEDROCK_SCHEMA = "bedrock-conversation-2024"

# A body with one of these was sent to a model. If it ends on the assistant's turn, that is a prefill.
_REQUEST_ONLY = ("model", "max_tokens", "anthropic_version", "inferenceConfig", "generationConfig", "generation_config")


def _ending(record: Json, which: str) -> Any:
    return record.get(f"{which}_output", record.get(f"{which}_completion"))


def _matches(record: Json) -> bool:
    if _ending(record, "preferred") is not None or record.get("schemaVersion") == BEDROCK_SCHEMA:
        return True
    if "contents" in record and "completions" in record:
        return True
    turns = record.get("messages", record.get("contents"))
    if not isinstance(turns, list) or not turns or any(name in record for name in _REQUEST_ONLY):
        return False
    return as_object(turns[-1]).get("role") in ("assistant", "model") or any("weight" in as_object(t) for t in turns)


def _read(record: Json, file: str) -> Exchange:
    if _ending(record, "preferred") is not None:
        return _read_preference(record)
    if "contents" in record and "completions" in record:
        return _read_scored(record)
    if record.get("schemaVersion") == BEDROCK_SCHEMA:
        request = {name: value for name, value in record.items() if name != "schemaVersion"}
        return Exchange(format="bedrock", request=request, training=True)
    return Exchange(request=record, training=True)


def _read_preference(record: Json) -> Exchange:
    prompt = as_object(record.get("input"))
    better, worse = _ending(record, "preferred"), _ending(record, "non_preferred")
    if not all(isinstance(turns, list) for turns in (prompt.get("messages"), better, worse)):
        raise Rejected("invalid-shape", "expected lists at input.messages, preferred_output and non_preferred_output")
    return Exchange(
        format="openai-chat",
        training=True,
        request=prompt | {"messages": prompt["messages"] + better},
        non_preferred=prompt | {"messages": prompt["messages"] + worse},
        members={name: value for name, value in record.items() if name != "input" and "preferred_" not in name},
    )


def _read_scored(record: Json) -> Exchange:
    """Vertex's preference line."""
    completions = [as_object(completion) for completion in as_list(record["completions"])]
    better, worse = ([c.get("completion") for c in completions if c.get("score") == score] for score in (1, 0))
    if (len(completions), len(better), len(worse)) != (2, 1, 1):
        raise Rejected("invalid-shape", "completions: expected one with the score 1 and one with the score 0")
    prompt = {name: value for name, value in record.items() if name != "completions"}
    return Exchange(
        format="gemini",
        training=True,
        request=prompt | {"contents": as_list(prompt["contents"]) + better},
        non_preferred=prompt | {"contents": as_list(prompt["contents"]) + worse},
    )


SOURCE = Source("fine-tuning", _matches, _read)
