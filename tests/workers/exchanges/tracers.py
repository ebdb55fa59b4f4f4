"""One call in neutral words, and how each of several tracers saves it. Damage is done to the neutral call."""

from dataclasses import dataclass, field
from json import dumps as text

from tests.workers.exchanges import logs
from tests.workers.exchanges.logs import GPT, flattened, otlp, span

SCHEMA = {"type": "object", "properties": {"stop": {"type": "string"}}}
TOOLS = [{"name": name, "parameters": SCHEMA} for name in ("next_tram", "last_tram")]


@dataclass
class Turn:
    role: str
    text: str = ""
    image: str | None = None  # as base64
    calls: list = field(default_factory=list)  # each has an id, a name and arguments
    results: list = field(default_factory=list)  # each has an id, a name and a text


@dataclass
class TracedCall:
    turns: list
    answer: Turn
    finish: str  # in Chat's words
    nested: bool = False

    @property
    def repeats(self):
        return range(1 + self.nested)


def _data_url(image):
    return image if ":" in image else f"data:image/png;base64,{image}"


def chat_turns(turn):
    if turn.role == "tool":
        return [{"role": "tool", "tool_call_id": each["id"], "content": each["text"]} for each in turn.results]
    content = turn.text
    if turn.image is not None:
        content = [
            {"type": "text", "text": content},
            {"type": "image_url", "image_url": {"url": _data_url(turn.image)}},
        ]
    calls = [
        {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": text(call["arguments"])}}
        for call in turn.calls
    ]
    return [{"role": turn.role, "content": content} | ({"tool_calls": calls} if calls else {})]


def _chat_request(call):
    turns = [each for turn in call.turns for each in chat_turns(turn)]
    return {"model": GPT, "messages": turns, "tools": [{"type": "function", "function": tool} for tool in TOOLS]}


def _chat_response(call):
    return logs.CHAT_RESPONSE | {
        "choices": [{"index": 0, "message": chat_turns(call.answer)[0], "finish_reason": call.finish}]
    }


def _spans(attributes, call):
    """A span ends, and is exported, before its parent."""
    return [
        otlp(
            *(span(attributes, spanId=f"{number + 1:016}", parentSpanId=f"{number + 2:016}") for number in call.repeats)
        )
    ]


def _genai_parts(turn):
    parts = [{"type": "text", "content": turn.text}] if turn.text else []
    parts += [] if turn.image is None else [{"type": "blob", "mime_type": "image/png", "content": turn.image}]
    parts += [{"type": "tool_call"} | call for call in turn.calls]
    return parts + [{"type": "tool_call_response", "id": each["id"], "response": each["text"]} for each in turn.results]


def genai(call):
    """With an item of Responses in each message, and `stop` on each, whatever the span says."""
    items = [{"role": "assistant", "parts": [part], "finish_reason": "stop"} for part in _genai_parts(call.answer)]
    attributes = {
        "gen_ai.request.model": GPT,
        "gen_ai.response.id": "resp_1",
        "gen_ai.input.messages": text([{"role": turn.role, "parts": _genai_parts(turn)} for turn in call.turns]),
        "gen_ai.tool.definitions": text(TOOLS),
        "gen_ai.output.messages": text(items),
        "gen_ai.response.finish_reasons": [call.finish],
    }
    return _spans(attributes, call)


def vercel(call):
    def calls(turn):
        return [{"toolCallId": each["id"], "toolName": each["name"], "input": each["arguments"]} for each in turn.calls]

    def parts(turn):
        found = [{"type": "text", "text": turn.text}] if turn.text else []
        found += [] if turn.image is None else [{"type": "file", "mediaType": "image/png", "data": turn.image}]
        for each in turn.results:
            output = {"type": "text", "value": each["text"]}
            found.append({"type": "tool-result", "toolCallId": each["id"], "toolName": each["name"], "output": output})
        return found + [{"type": "tool-call"} | each for each in calls(turn)]

    attributes = {
        "ai.operationId": "ai.generateText.doGenerate",
        "ai.model.id": GPT,
        "ai.prompt.messages": text([{"role": turn.role, "content": parts(turn)} for turn in call.turns]),
        "ai.prompt.tools": [text({"type": "function", "name": tool["name"], "inputSchema": SCHEMA}) for tool in TOOLS],
        "ai.response.text": call.answer.text,
        "ai.response.toolCalls": text(calls(call.answer)),
        "ai.response.finishReason": call.finish.replace("_", "-"),
    }
    parents = [span(attributes | {"ai.operationId": "ai.generateText"}, spanId="ee" * 8)] * call.nested
    return [otlp(span(attributes), *parents)]


def openinference(call):
    return _spans(logs.openinference(_chat_request(call), _chat_response(call)), call)


def langfuse(call):
    """A stream through LangChain, whose tools follow the prompt."""
    request = _chat_request(call)
    observation = {
        "type": "generation",
        "model.name": GPT,
        "input": text(request["messages"] + [{"role": "tool", "content": tool} for tool in request["tools"]]),
        "output": text(chat_turns(call.answer)[0]),
        "metadata.finish_reason": text(call.finish),
    }
    return [otlp(span(flattened("langfuse.observation", observation)))]


def langsmith(call):
    """A stream of Claude's through LangChain."""

    def messages(turn, **members):
        if turn.role == "tool":
            return [logs.langchain("ToolMessage", each["text"], tool_call_id=each["id"]) for each in turn.results]
        if turn.role == "user":
            return [logs.langchain("HumanMessage", chat_turns(turn)[0]["content"])]
        blocks = [{"type": "text", "text": turn.text, "index": 0}] if turn.text else []
        calls = [{"id": each["id"], "name": each["name"], "args": each["arguments"]} for each in turn.calls]
        blocks += [{"type": "tool_use", "input": {}, "partial_json": text(each["args"])} | each for each in calls]
        return [logs.langchain("AIMessageChunk", blocks, tool_calls=calls, **members)]

    inputs = {"messages": [[each for turn in call.turns for each in messages(turn)]]}
    (answer,) = messages(call.answer, response_metadata={"stop_reason": call.finish})
    parameters = {"tools": [{"name": tool["name"], "input_schema": SCHEMA} for tool in TOOLS]}
    return [logs.langsmith(inputs, {"generations": [[{"message": answer}]]}, "anthropic", invocation_params=parameters)]


def mlflow(call):
    """Around Google's SDK, whose objects are padded with null."""

    def content(turn):
        parts = [{"text": turn.text}] if turn.text else []
        parts += [] if turn.image is None else [{"inline_data": {"mime_type": "image/png", "data": turn.image}}]
        for each in turn.calls:
            parts.append({"function_call": {"id": each["id"], "name": each["name"], "args": each["arguments"]}})
        for each in turn.results:
            result = {"id": each["id"], "name": each["name"], "response": {"output": each["text"]}}
            parts.append({"function_response": result})
        return {
            "role": "model" if turn.role == "assistant" else "user",
            "parts": [{"thought": None} | p for p in parts],
        }

    declarations = [{"name": tool["name"], "parameters": SCHEMA | {"default": None}} for tool in TOOLS]
    config = {"tools": [{"function_declarations": declarations}], "seed": None}
    inputs = {"model": "gemini-2.5-flash", "contents": list(map(content, call.turns)), "config": config}
    finish = {"length": "MAX_TOKENS", "content_filter": "SAFETY"}.get(call.finish, "STOP")
    trace = logs.mlflow(
        *[(inputs, {"candidates": [{"content": content(call.answer), "finish_reason": finish}]})] * len(call.repeats)
    )
    for number, each in enumerate(trace["data"]["spans"][1:]):
        each["parent_span_id"] = f"s{number}"
    return [trace]


TRACERS = {tracer.__name__: tracer for tracer in (genai, vercel, openinference, langfuse, langsmith, mlflow)}
