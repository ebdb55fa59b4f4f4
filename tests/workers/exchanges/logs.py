"""One call as each tracer, agent and data set would keep it. Model-written from the layouts, in each dialect.

The call is the second of a conversation: the model has asked for two stops, got both results, and now answers.
"""

import base64
import hashlib
import json

SYSTEM, QUESTION, PLAN = "You guide tram riders.", "Which comes first, Anděl or Újezd?", "I will look at both."
STOPS, RESULTS, ANSWER = ("Anděl", "Újezd"), ("in 4 minutes", "in 9 minutes"), "Anděl comes first."
SCHEMA = {"type": "object", "properties": {"stop": {"type": "string"}}, "required": ["stop"]}
TOOL = {"name": "next_tram", "description": "Gives the next tram.", "parameters": SCHEMA}
GPT, CLAUDE = "gpt-5.5", "claude-opus-5"
CALLS = [(f"call_{n}", {"stop": stop}, result) for n, (stop, result) in enumerate(zip(STOPS, RESULTS, strict=True))]
text = json.dumps


def turn(role, content, **members):
    return {"role": role, "content": content} | members


def block(content):
    return {"type": "text", "text": content}


CHAT_TOOLS = [{"type": "function", "function": TOOL}]
CHAT_CALLS = [
    {"id": id, "type": "function", "function": {"name": "next_tram", "arguments": text(arguments)}}
    for id, arguments, _ in CALLS
]
CHAT = [
    turn("system", SYSTEM),
    turn("user", QUESTION),
    turn("assistant", PLAN, tool_calls=CHAT_CALLS),
    *(turn("tool", result, tool_call_id=id) for id, _, result in CALLS),
]
CHAT_REQUEST = {"model": GPT, "messages": CHAT, "tools": CHAT_TOOLS}
CHAT_ANSWER = turn("assistant", ANSWER)
CHOICES = [{"index": 0, "message": CHAT_ANSWER, "finish_reason": "stop"}]
CHAT_USAGE = {"prompt_tokens": 70, "completion_tokens": 6, "total_tokens": 76}
CHAT_HEAD = {"id": "chatcmpl-7", "object": "chat.completion", "created": 1, "model": GPT, "choices": CHOICES}
CHAT_RESPONSE = CHAT_HEAD | {"usage": CHAT_USAGE}

CLAUDE_TOOLS = [{"name": "next_tram", "description": TOOL["description"], "input_schema": SCHEMA}]
USES = [{"type": "tool_use", "id": id, "name": "next_tram", "input": arguments} for id, arguments, _ in CALLS]
RESULT_BLOCKS = [{"type": "tool_result", "tool_use_id": id, "content": result} for id, _, result in CALLS]
MESSAGES = [turn("user", QUESTION), turn("assistant", [block(PLAN), *USES]), turn("user", RESULT_BLOCKS)]
CLAUDE_SETTINGS = {"model": CLAUDE, "max_tokens": 900, "tools": CLAUDE_TOOLS}
CLAUDE_ANSWER = turn("assistant", [block(ANSWER)], model=CLAUDE, stop_reason="end_turn")
TOKENS = {"input_tokens": 70, "output_tokens": 6}
CLAUDE_RESPONSE = CLAUDE_ANSWER | {"id": "msg_7", "type": "message", "stop_sequence": None, "usage": TOKENS}


def said(content):
    parts = [{"type": "output_text", "text": content, "annotations": []}]
    return {"type": "message", "id": "msg_7", "status": "completed"} | turn("assistant", parts)


FLAT_TOOLS = [{"type": "function"} | TOOL]
CALL_ITEMS = [
    {"type": "function_call", "call_id": id, "name": "next_tram", "arguments": text(arguments)}
    for id, arguments, _ in CALLS
]
OUTPUT_ITEMS = [{"type": "function_call_output", "call_id": id, "output": result} for id, _, result in CALLS]
ITEMS = [turn("user", QUESTION), said(PLAN), *CALL_ITEMS, *OUTPUT_ITEMS]
RESPONSES_REQUEST = {"model": GPT, "instructions": SYSTEM, "input": ITEMS, "tools": FLAT_TOOLS}
RESPONSES_HEAD = {"id": "resp_7", "object": "response", "created_at": 1, "status": "completed", "model": GPT}
RESPONSES_HEAD |= {"output": [said(ANSWER)], "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}


def typed(value):
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(typed, value))}}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}


def span(attributes, **members):
    listed = [{"key": name, "value": typed(value)} for name, value in attributes.items()]
    return {"traceId": "ab" * 16, "spanId": "cd" * 8, "name": "chat", "attributes": listed} | members


def otlp(*spans):
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {"name": "test"}, "spans": list(spans)}]}]}


def flattened(prefix, value):
    if not isinstance(value, dict | list):
        return {prefix: value}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, inner in members for name, leaf in flattened(f"{prefix}.{key}", inner).items()}


def part(content):
    return {"type": "text", "content": content}


def genai(results_role="tool", tools=FLAT_TOOLS):
    calls = [{"type": "tool_call", "id": id, "name": "next_tram", "arguments": args} for id, args, _ in CALLS]
    results = [{"type": "tool_call_response", "id": id, "response": result} for id, _, result in CALLS]
    turns = [("user", [part(QUESTION)]), ("assistant", [*calls, part(PLAN)]), (results_role, results)]
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": GPT,
        "gen_ai.system_instructions": text([part(SYSTEM)]),
        "gen_ai.input.messages": text([{"role": role, "parts": parts} for role, parts in turns]),
        "gen_ai.tool.definitions": text(tools),
        "gen_ai.output.messages": text([{"role": "assistant", "parts": [part(ANSWER)], "finish_reason": "stop"}]),
        "gen_ai.usage.input_tokens": 70,
        "gen_ai.usage.output_tokens": 6,
    }


def openllmetry(results, schema_member):
    calls = [{"id": id, "name": "next_tram", "arguments": text(arguments)} for id, arguments, _ in CALLS]
    tool = {"name": "next_tram", "description": TOOL["description"], schema_member: text(SCHEMA)}
    return (
        {"llm.request.type": "chat", "gen_ai.request.model": GPT}
        | {"gen_ai.usage.prompt_tokens": 70, "gen_ai.usage.completion_tokens": 6}
        | flattened("gen_ai.prompt", [*CHAT[:2], turn("assistant", PLAN, tool_calls=calls), *results])
        | flattened("llm.request.functions", [tool])
        | flattened("gen_ai.completion", [CHAT_ANSWER | {"finish_reason": "stop"}])
    )


def openinference_flat():
    turns = [each | {"tool_calls": [{"tool_call": call} for call in each.get("tool_calls", ())]} for each in CHAT]
    answer = {"role": "assistant", "contents": [{"message_content": block(ANSWER)}]}
    return (
        {"openinference.span.kind": "LLM", "llm.model_name": GPT, "llm.tools.0.tool.json_schema": text(CHAT_TOOLS[0])}
        | {"llm.token_count.prompt": 70, "llm.token_count.completion": 6}
        | flattened("llm.input_messages", [{"message": each} for each in turns])
        | flattened("llm.output_messages", [{"message": answer}])
    )


def openinference(request, response):
    bodies = {"input.value": text(request), "output.value": text(response)}
    return {"openinference.span.kind": "LLM", "llm.token_count.prompt": 70, "llm.token_count.completion": 6} | bodies


LANGFUSE_DEFAULTS = text({"temperature": 1, "max_tokens": "Infinity", "top_p": 1, "presence_penalty": 0})


def langfuse(conversation, output, **members):
    row = {"id": "o1", "trace_id": "t1", "type": "GENERATION", "provided_model_name": GPT}
    row |= {"input": text(conversation), "output": text(output), "model_parameters": LANGFUSE_DEFAULTS}
    return row | {"usage_details": {"input": 50, "input_cached_tokens": 20, "output": 6, "total": 76}} | members


def langsmith(inputs, outputs, provider="openai", **extra):
    extra |= {"metadata": {"ls_provider": provider, "ls_model_name": GPT}}
    return {"id": "r1", "run_type": "llm", "inputs": inputs, "outputs": outputs, "extra": extra}


def langchain(kind, content, **members):
    return {"lc": 1, "id": ["langchain", "schema", "messages", kind], "kwargs": {"content": content} | members}


def braintrust(conversation, output, metadata):
    row = {"id": "b1", "span_id": "s1", "span_attributes": {"type": "llm", "name": "call"}, "metadata": metadata}
    return row | {"input": conversation, "output": output, "metrics": {"prompt_tokens": 70.0, "completion_tokens": 6.0}}


def mlflow(*calls):
    def one(number, kind, request, response):
        values = {"spanType": kind, "traceRequestId": "tr-1", "spanInputs": request, "spanOutputs": response}
        return {"span_id": f"s{number}", "attributes": {f"mlflow.{name}": text(each) for name, each in values.items()}}

    spans = [one(0, "AGENT", {"task": "plan"}, "done"), *(one(n, "CHAT_MODEL", *c) for n, c in enumerate(calls, 1))]
    return {"info": {"trace_id": "tr-1"}, "data": {"spans": spans}}


def kcat(payload, offset=7):
    return {"topic": "llm", "partition": 0, "offset": offset, "key": "user-1", "payload": payload and text(payload)}


LOG_LINE = {"request": CHAT_REQUEST, "response": CHAT_RESPONSE}
EVENT = {"specversion": "1.0", "id": "e1", "source": "/gateway", "type": "call"}
CLAUDE_REQUEST = CLAUDE_SETTINGS | {"system": SYSTEM, "messages": MESSAGES}
LANGCHAIN_CALLS = [{"name": "next_tram", "args": arguments, "id": id} for id, arguments, _ in CALLS]
LANGCHAIN = [
    langchain("SystemMessage", SYSTEM),
    langchain("HumanMessage", QUESTION),
    langchain("AIMessage", PLAN, tool_calls=LANGCHAIN_CALLS),
    *(langchain("ToolMessage", result, tool_call_id=id) for id, _, result in CALLS),
]
LANGFUSE_ATTRIBUTES = {
    "type": "generation",
    "input": text({"tools": CHAT_TOOLS, "messages": CHAT}),
    "output": text(CHAT_ANSWER),
    "model.name": GPT,
    "usage_details": text(CHAT_USAGE),
}
TRACES = {
    "genai": otlp(span({"gen_ai.operation.name": "execute_tool"}), span(genai())),
    "genai-anthropic": otlp(span({"gen_ai.operation.name": "chat"}), span(genai("user", CLAUDE_TOOLS))),
    "genai-console": {"context": {"trace_id": "0xab", "span_id": "0xcd"}, "attributes": genai()},
    "openllmetry": otlp(span(openllmetry(CHAT[3:], "parameters"))),
    "openllmetry-anthropic": otlp(span(openllmetry([turn("user", text(RESULT_BLOCKS))], "input_schema"))),
    "openinference": otlp(span(openinference(CHAT_REQUEST, CHAT_RESPONSE))),
    "openinference-responses": otlp(span(openinference(RESPONSES_REQUEST, RESPONSES_HEAD))),
    "openinference-anthropic": otlp(span(openinference(CLAUDE_REQUEST, CLAUDE_RESPONSE))),
    "openinference-flat": otlp(span(openinference_flat())),
    "langfuse": langfuse({"tools": CHAT_TOOLS, "messages": CHAT}, CHAT_ANSWER),
    "langfuse-responses": langfuse({"tools": FLAT_TOOLS, "input": [CHAT[0], *ITEMS]}, said(ANSWER)),
    "langfuse-otlp": otlp(span(flattened("langfuse.observation", LANGFUSE_ATTRIBUTES))),
    "langsmith": langsmith(CHAT_REQUEST, CHAT_HEAD | {"usage_metadata": TOKENS}),
    "langsmith-responses": langsmith(RESPONSES_REQUEST, RESPONSES_HEAD | {"usage_metadata": TOKENS}),
    "langsmith-anthropic": langsmith(
        CLAUDE_SETTINGS | {"messages": [CHAT[0], *MESSAGES]}, CLAUDE_ANSWER | {"usage_metadata": TOKENS}, "anthropic"
    ),
    "langchain": langsmith(
        {"messages": [LANGCHAIN]},
        {"generations": [[{"text": ANSWER, "message": langchain("AIMessage", ANSWER, usage_metadata=TOKENS)}]]},
        invocation_params={"tools": CHAT_TOOLS, "api_key": "sk-never-copied", "stop": None},
    ),
    "braintrust": braintrust(CHAT, CHOICES, {"provider": "openai", "model": GPT, "tools": CHAT_TOOLS}),
    "braintrust-responses": braintrust(
        [CHAT[0], *ITEMS], [said(ANSWER)], RESPONSES_REQUEST | {"input": None, "id": "resp_7", "status": "completed"}
    ),
    "braintrust-anthropic": braintrust([*MESSAGES, CHAT[0]], CLAUDE_ANSWER, CLAUDE_SETTINGS),
    "mlflow": mlflow((CHAT_REQUEST, CHAT_RESPONSE)),
    "mlflow-anthropic": mlflow((CLAUDE_REQUEST, CLAUDE_RESPONSE)),
    "cloudevents": EVENT | {"data": LOG_LINE},
    "cloudevents-base64": EVENT | {"data_base64": base64.b64encode(text(LOG_LINE).encode()).decode()},
    "kcat": kcat(LOG_LINE),
    "kcat-otlp": kcat(otlp(span({}), span(genai()))),
    "flat-response": CHAT_REQUEST | {"id": "f1", "response": CHAT_RESPONSE, "latency_ms": 412},
    "flat-message": CHAT_REQUEST | {"id": "f1", "output": CHAT_ANSWER, "usage": CHAT_USAGE},
    "flat-text": CHAT_REQUEST | {"id": "f1", "completion": ANSWER, "usage": CHAT_USAGE},
    "flat-anthropic": CLAUDE_REQUEST | {"id": "f1", "response": CLAUDE_RESPONSE},
    "flat-responses": RESPONSES_REQUEST | {"id": "f1", "output": [said(ANSWER)], "usage": TOKENS},
    "stored-completion": CHAT_RESPONSE | CHAT_REQUEST | {"request_id": "req_1"},
}


def claude_code(describes_requests):
    def line(uuid, parent, kind, **members):
        return {"type": kind, "sessionId": "s1", "uuid": uuid, "parentUuid": parent} | members

    def answer(uuid, parent, answer_id, content, output_tokens=6):
        message = CLAUDE_RESPONSE | {"id": answer_id, "content": [content], "stop_reason": None}
        message["usage"] = TOKENS | {"output_tokens": output_tokens}
        return line(uuid, parent, "assistant", message=message, requestRef=answer_id)

    def digest(message):
        return hashlib.sha256(
            text(message, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
        ).hexdigest()

    lines = [
        {"type": "summary", "summary": "A title", "leafUuid": "x"},
        line("u1", None, "user", message=MESSAGES[0]),
        answer("a1", "u1", "m1", block(PLAN), 1),
        answer("a2", "a1", "m1", USES[0], 1),
        answer("a3", "a2", "m1", USES[1]),
        line("r2", "a3", "user", message=turn("user", RESULT_BLOCKS[1:])),
        line("r1", "a2", "user", message=turn("user", RESULT_BLOCKS[:1])),
        line("n1", "r1", "system", subtype="api_error", error={"message": "Connection reset"}),
        answer("e1", "n1", "notice", block("API Error: down")) | {"isApiErrorMessage": True},
        answer("a4", "e1", "m2", block(ANSWER)),
    ]
    if not describes_requests:
        return lines
    request = {
        "type": "api-request",
        "sessionId": "s1",
        "shapeHash": "h",
        "params": {"max_tokens": 900, "betas": ["b"]},
    }
    return [
        {"type": "api-request-shape", "sessionId": "s1", "shapeHash": "h"}
        | {"shape": {"system": [block(SYSTEM)], "tools": CLAUDE_TOOLS}},
        request | {"id": "m1", "keep": 0, "tail": [digest(turn("user", [block(QUESTION)]))]},
        request
        | {
            "id": "m2",
            "base": "m1",
            "keep": 1,
            "tail": [digest(MESSAGES[1]), digest(turn("user", RESULT_BLOCKS[::-1]))],
        },
        *lines,
    ]


def rollout(kind, payload):
    return {"timestamp": "2026-12-01T08:00:00Z", "type": kind, "payload": payload}


def token_count(total):
    info = {"total_token_usage": {"total_tokens": total}, "last_token_usage": TOKENS}
    return rollout("event_msg", {"type": "token_count", "info": info})


def typed_by_user(content):
    return rollout("response_item", {"type": "message"} | turn("user", [{"type": "input_text", "text": content}]))


CODEX = [
    rollout("session_meta", {"id": "s1", "base_instructions": {"text": SYSTEM}}),
    rollout("turn_context", {"model": GPT, "summary": "none"}),
    typed_by_user(QUESTION),
    rollout("event_msg", {"type": "user_message", "message": QUESTION}),
    *(rollout("response_item", item) for item in [{"type": "ghost_snapshot"}, said(PLAN), *CALL_ITEMS, *OUTPUT_ITEMS]),
    token_count(76),
    rollout("response_item", said(ANSWER) | {"internal_chat_message_metadata_passthrough": {"turn_id": "t"}}),
    token_count(76),
    token_count(152),
]


def gemini_message(message_id, kind, content, **members):
    return {"id": message_id, "timestamp": "2026-12-01T08:00:00Z", "type": kind, "content": content} | members


RESPONSE_PARTS = [
    {"functionResponse": {"id": id, "name": "next_tram", "response": {"output": result}}} for id, _, result in CALLS
]
GEMINI_CALLS = [
    {"id": id, "name": "next_tram", "args": arguments, "status": "success", "result": [result]}
    for (id, arguments, _), result in zip(CALLS, RESPONSE_PARTS, strict=True)
]
GEMINI_FACTS = {"model": "gemini-3.8-flash", "tokens": {"input": 70, "output": 4, "thoughts": 2}}
GEMINI_HEADER = {"sessionId": "s1", "projectHash": "p1"}
GEMINI_MESSAGES = [
    gemini_message("u1", "user", QUESTION),
    gemini_message("g1", "gemini", PLAN, toolCalls=GEMINI_CALLS, **GEMINI_FACTS),
    gemini_message("i1", "info", "An update is ready."),
    gemini_message("g2", "gemini", ANSWER, **GEMINI_FACTS),
]
SESSIONS = {
    "claude-code": claude_code(describes_requests=True),
    "claude-code-old": claude_code(describes_requests=False),
    "codex": CODEX,
    "gemini-cli-old": [GEMINI_HEADER | {"messages": GEMINI_MESSAGES}],
    "gemini-cli": [
        GEMINI_HEADER,
        GEMINI_MESSAGES[0],
        gemini_message("g1", "gemini", PLAN),
        GEMINI_MESSAGES[1],
        gemini_message("u2", "user", RESPONSE_PARTS),
        {"$patch": {"updates": [{"id": "g1", "toolCalls": [{"id": "call_0", "result": RESPONSE_PARTS}]}]}},
        gemini_message("undone", "gemini", "A first try.", **GEMINI_FACTS),
        {"$rewindTo": "undone"},
        {"$set": {"lastUpdated": "2026-12-01T08:00:09Z"}},
        *GEMINI_MESSAGES[2:],
    ],
}

BARE_CALLS = [{"name": "next_tram", "arguments": arguments} for _, arguments, _ in CALLS]
WITHOUT_IDS = [
    *CHAT[:2],
    turn("assistant", PLAN, tool_calls=[{"type": "function", "function": call} for call in BARE_CALLS]),
    *(turn("tool", result, name="next_tram") for result in RESULTS),
]
SHAREGPT = [("human", QUESTION), ("gpt", PLAN), ("function_call", text(BARE_CALLS)), ("observation", text(RESULTS))]


def valued(role, *parts, **members):
    return turn(role, [{"type": kind, "value": value} for kind, value in parts], **members)


DATA_SETS = {
    "flat-tools": {"messages": [*CHAT, CHAT_ANSWER], "tools": [TOOL]},
    "tools-as-text": {"messages": [*CHAT, CHAT_ANSWER], "tools": text(CHAT_TOOLS)},
    "object-arguments": {"messages": [*WITHOUT_IDS, CHAT_ANSWER], "tools": CHAT_TOOLS},
    "model-column": CHAT_REQUEST | {"messages": [*CHAT, CHAT_ANSWER]},
    "system-column": {"system": SYSTEM, "messages": [*CHAT[1:], CHAT_ANSWER], "tools": [TOOL], "split": "train"},
    "trajectory": {"traj": [*CHAT, CHAT_ANSWER, turn("user", "Bye.")], "tools": CHAT_TOOLS, "reward": 1.0},
    "ends-on-the-user": {"messages": [*WITHOUT_IDS, CHAT_ANSWER, turn("user", "Bye.")], "tools": CHAT_TOOLS},
    "trl": {"prompt": WITHOUT_IDS, "completion": [CHAT_ANSWER], "tools": CHAT_TOOLS, "label": True},
    "sharegpt": {
        "conversations": [{"from": speaker, "value": value} for speaker, value in [*SHAREGPT, ("gpt", ANSWER)]],
        "system": SYSTEM,
        "tools": text([TOOL]),
    },
    "llama-factory": {
        "messages": [
            valued("system", ("text", SYSTEM), loss_weight=0.0),
            valued("user", ("text", QUESTION), loss_weight=0.0),
            valued("assistant", ("text", PLAN), *(("tool_call", text(call)) for call in BARE_CALLS), loss_weight=1.0),
            valued("tool", *(("text", result) for result in RESULTS), loss_weight=0.0),
            valued("assistant", ("text", ANSWER), loss_weight=1.0),
        ],
        "tools": text([TOOL]),
    },
}

CONVERSATION = [
    ("system", SYSTEM),
    ("user", QUESTION),
    ("assistant", PLAN),
    *(("call", {"stop": stop}) for stop in STOPS),
    *(("result", {"stop": stop}, result) for stop, result in zip(STOPS, RESULTS, strict=True)),
]


def steps(messages):
    """Chat messages in the terms of CONVERSATION. A result is named by the arguments of the call that it answers."""
    found, calls = [], {}
    for message in messages:
        content = message.get("content") or ""
        content = content if isinstance(content, str) else "".join(each["text"] for each in content)
        if message["role"] == "tool":
            found.append(("result", calls[message["tool_call_id"]], content))
        elif content:
            found.append((message["role"], content))
        for call in message.get("tool_calls", ()):
            calls[call["id"]] = json.loads(call["function"]["arguments"])
            found.append(("call", calls[call["id"]]))
    return found


def only_line(run):
    """That of a run to Chat, which must hold the conversation and its answer."""
    assert run.status == 0, run.err
    (line,) = run.lines
    assert steps(line["request"]["messages"]) == CONVERSATION
    assert line["response"]["choices"][0]["message"]["content"] == ANSWER
    return line
