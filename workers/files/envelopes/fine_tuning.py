"""Fine-tuning files: OpenAI's supervised and preference lines, and Vertex's and Bedrock's conversations."""

from typing import Any

from milena.workers.files.envelopes.base import Envelope
from milena.workers.files.exchange import Exchange, Json, as_object
from milena.workers.files.problems import Rejected

BEDROCK_SCHEMA = "bedrock-conversation-2024"

# A body with one of these was sent to a model. If it ends on the assistant's turn, that is a prefill.
_REQUEST_ONLY = ("model", "max_tokens", "anthropic_version", "inferenceConfig", "generationConfig", "generation_config")


def _ending(record: Json, which: str) -> Any:
    return record.get(f"{which}_output", record.get(f"{which}_completion"))


def _matches(record: Json) -> bool:
    if _ending(record, "preferred") is not None or record.get("schemaVersion") == BEDROCK_SCHEMA:
        return True
    turns = record.get("messages", record.get("contents"))
    if not isinstance(turns, list) or not turns or any(name in record for name in _REQUEST_ONLY):
        return False
    return as_object(turns[-1]).get("role") in ("assistant", "model") or any("weight" in as_object(t) for t in turns)


def _read(record: Json, file: str) -> Exchange:
    if _ending(record, "preferred") is not None:
        return _read_preference(record)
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


ENVELOPE = Envelope("fine-tuning", _matches, _read)
