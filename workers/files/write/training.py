"""Fine-tuning lines: from a line of another provider's file, or from a request and the answer that it got.

A fine-tuning example is a request whose conversation ends on the turn to be learned, and the core translates it as one.
So a logged call is first made into an example in its own format: its answer joins the conversation, as a client would
add it for the next turn.

Losses must point into the record that the user has, and not into that example. The paths of those that lie in the added
turns are therefore moved back to the answer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from milena.ir import Loss
from milena.ir.model import Json
from milena.workers.files.convert import AnswerForm, Converter, Translation, moved
from milena.workers.files.exceptions import Rejected, Skipped
from milena.workers.files.exchange import Exchange, as_list, as_object
from milena.workers.files.read.json_text import parse
from milena.workers.files.read.sources.fine_tuning import BEDROCK_SCHEMA

TARGETS = ("openai-chat", "anthropic", "gemini", "bedrock")

_STOPPED_SHORT = {"length", "content_filter", "incomplete", "failed", "max_tokens", "model_context_window_exceeded"}
_STOPPED_SHORT |= {"pause_turn", "guardrail_intervened", "content_filtered", "malformed_tool_use"}
_CHAT_TURN = ("role", "content", "name", "weight", "refusal", "tool_calls", "function_call")


@dataclass(frozen=True)
class _Shape:
    """Where a format keeps a conversation, and an answer's turn."""

    turns: str
    others: tuple[str, ...]  # what else a model learns from; the rest of a request only steers sampling
    held_elsewhere: tuple[str, ...]  # members that point at content which only the provider has
    answer: str
    stopped_short: Callable[[Json], bool]


def _at(value: Any, path: str) -> Any:
    for step in path.split("."):
        value = value[0] if isinstance(value, list) and value and step == "0" else as_object(value).get(step)
    return value


def _stop_at(path: str) -> Callable[[Json], bool]:
    return lambda response: str(_at(response, path)) in _STOPPED_SHORT


_SHAPES = {
    "openai-chat": _Shape(
        "messages",
        ("tools", "functions", "parallel_tool_calls"),
        (),
        "choices.0.message",
        _stop_at("choices.0.finish_reason"),
    ),
    "openai-responses": _Shape(
        "input",
        ("instructions", "tools", "parallel_tool_calls"),
        ("previous_response_id", "conversation", "prompt"),
        "output",
        _stop_at("status"),
    ),
    "anthropic": _Shape("messages", ("system", "tools"), (), "content", _stop_at("stop_reason")),
    "gemini": _Shape(
        "contents",
        ("systemInstruction", "system_instruction", "tools"),
        ("cachedContent", "cached_content"),
        "candidates.0.content",
        lambda response: _at(response, "candidates.0.finishReason") not in ("STOP", None),
    ),
    "bedrock": _Shape("messages", ("system", "toolConfig"), (), "output.message", _stop_at("stopReason")),
}


def training_line(converter: Converter, source: Exchange, target: str) -> tuple[Json, Translation]:
    if source.request is None:
        raise Skipped("no request to learn from; pair results with their requests by --requests")
    if source.training:
        translation = converter.translate(source, target)
    else:
        translation = _translate_answered(converter, source, target)
    line = _line(translation.exchange.request, target, is_example=source.training)
    if source.non_preferred is not None:
        line = _preference_line(line, _line(translation.exchange.non_preferred, target, is_example=True), target)
    return line, translation


def _translate_answered(converter: Converter, source: Exchange, target: str) -> Translation:
    """Make an example of a request and its answer, and translate that."""
    shape = _checked_shape(source, target)
    request = source.request

    # 1. Add the answer to the conversation, and keep only what a model learns from.
    response, losses = _whole_answer(converter, source, shape)
    turns = _turns(request.get(shape.turns))
    ending = _ending(response, source.format, shape)
    conversation = turns + ending
    left_out: list[Loss] = []
    if source.format == "openai-chat":
        conversation, left_out = _trimmed(conversation)
    example = {name: request[name] for name in shape.others if name in request} | {shape.turns: conversation}

    # 2. Translate the example.
    alone = Exchange(format=source.format, request=example, training=True, key=source.key)
    translation = converter.translate(alone, target)

    # 3. Report what both steps lost, at its path in the source.
    losses += _settings_left_out(request, example)
    answer_losses = _other_answers(response)
    for loss in (*translation.losses, *left_out):
        for offset in range(len(ending)):
            loss = moved(loss, _turn_path(source.format, len(turns) + offset), _answer_path(source.format, offset))
        if loss.path.startswith("response"):
            answer_losses.append(loss)
        else:
            losses.append(loss)
    if source.response is None or source.response_format:  # the answer was rebuilt, so its paths are not the source's
        root = "chunks" if source.response is None else "response"
        answer_losses = [msgspec.structs.replace(loss, path=root) for loss in answer_losses]
    translation.losses = sorted({*losses, *answer_losses})
    converter.loss_policy.check_answer(translation.losses)
    return translation


def _checked_shape(source: Exchange, target: str) -> _Shape:
    """The shape of the source's format. Raises Rejected unless the request holds its whole conversation."""
    shape = _SHAPES.get(source.format)
    if shape is None:
        raise Rejected("unsupported-layout", f"translate {source.format} to {target} first, then to fine-tuning lines")
    if not isinstance(source.request, dict):
        raise Rejected("invalid-shape", "request: expected an object")
    for name in shape.held_elsewhere:
        if source.request.get(name):
            raise Rejected("not-replayable", f"request.{name}: part of this conversation is held by the provider")
    return shape


def _settings_left_out(request: Json, example: Json) -> list[Loss]:
    losses = []
    for name, value in request.items():
        is_setting = name not in example and name not in ("model", "stream")
        if is_setting and value not in (None, "", [], {}):
            losses.append(_left_out(f"request.{name}"))
    return losses


def _whole_answer(converter: Converter, source: Exchange, shape: _Shape) -> tuple[Json, list[Loss]]:
    if not source.answered or source.failed:
        raise Skipped("no answer to learn from")
    answer = msgspec.structs.replace(source, request=None, context=None)
    whole = converter.unchanging.translate(answer, source.format, AnswerForm.WHOLE)
    response = as_object(parse(bytes(whole.exchange.response)))
    if whole.exchange.failed or shape.stopped_short(response):
        raise Skipped("the answer failed or stopped short")
    return response, whole.losses


def _turns(turns: Any) -> list[Any]:
    if isinstance(turns, str):
        return [{"role": "user", "content": turns}]
    if not isinstance(turns, list | dict):
        raise Rejected("invalid-shape", "request: found no conversation")
    return turns if isinstance(turns, list) else [turns]


def _ending(response: Json, format_name: str, shape: _Shape) -> list[Any]:
    """The answer as the conversation's last turns."""
    answer = _at(response, shape.answer)
    if not answer or not isinstance(answer, dict | list):
        raise Skipped("the answer is empty")
    if isinstance(answer, list):
        return [{"role": "assistant", "content": answer}] if format_name == "anthropic" else answer
    return [{"role": "model"} | answer if format_name == "gemini" else answer]


def _trimmed(messages: list[Any]) -> tuple[list[Any], list[Loss]]:
    """OpenAI's validator refuses members such as `annotations`, which its own answers have and clients echo."""
    trimmed, losses = list(messages), []
    for position, message in enumerate(messages):
        if as_object(message).get("role") == "assistant":
            held = {name: value for name, value in message.items() if value not in (None, [], {})}
            trimmed[position] = {name: value for name, value in held.items() if name in _CHAT_TURN}
            losses += [_left_out(f"request.messages.{position}.{name}") for name in held if name not in _CHAT_TURN]
    return trimmed, losses


def _turn_path(format_name: str, position: int) -> str:
    return f"request.{_SHAPES[format_name].turns}.{position}" + (".content" if format_name == "anthropic" else "")


def _answer_path(format_name: str, offset: int) -> str:
    return f"response.{_SHAPES[format_name].answer}" + (f".{offset}" if format_name == "openai-responses" else "")


def _left_out(path: str) -> Loss:
    return Loss(path, "setting", "dropped", "advisory", "A fine-tuning line holds only the conversation and its tools.")


def _other_answers(response: Json) -> list[Loss]:
    return [
        Loss(f"response.{member}.1", "extra-choices", "dropped", "material", "Only the first answer is learned.")
        for member in ("choices", "candidates")
        if len(as_list(response.get(member))) > 1
    ]


def _line(body: msgspec.Raw, target: str, *, is_example: bool) -> Json:
    line: Json = parse(bytes(body))
    if not is_example:
        line.pop("model", None)  # which --model would have set
    return {"schemaVersion": BEDROCK_SCHEMA} | line if target == "bedrock" else line


def _preference_line(better: Json, worse: Json, target: str) -> Json:
    turns = _SHAPES[target].turns
    prompt = better | {turns: better[turns][:-1]}
    if target not in ("openai-chat", "gemini") or prompt != worse | {turns: worse[turns][:-1]}:
        raise Rejected("unsupported-layout", f"{target} has no fine-tuning line for this pair of preferences")
    if target == "gemini":
        scored = ((1, better), (0, worse))
        return prompt | {"completions": [{"score": score, "completion": line[turns][-1]} for score, line in scored]}
    return {"input": prompt, "preferred_output": better[turns][-1:], "non_preferred_output": worse[turns][-1:]}
