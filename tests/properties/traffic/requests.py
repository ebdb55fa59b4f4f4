"""A conversation as each format's request, in any of the spellings that its callers use."""

import json
import re

from tests.properties.traffic.plots import text
from tests.support.provider import anthropic, bedrock, chat, gemini, interactions, responses
from tests.support.provider.talk import Image, Result, Text


def _some(rng, **members):
    return {name: value for name, value in members.items() if rng.random() < 0.35}


def _string_or_list(rng, blocks):
    lone = len(blocks) == 1 and blocks[0].keys() == {"type", "text"}
    return blocks[0]["text"] if lone and rng.random() < 0.6 else blocks


def _data_url(image):
    return f"data:{image.media_type};base64,{image.data}"


def _chat(prompt, rng):
    def content(parts):
        blocks = [
            {"type": "text", "text": part.text}
            if type(part) is not Image
            else {"type": "image_url", "image_url": {"url": _data_url(part), **_some(rng, detail="low")}}
            for part in parts
        ]
        return _string_or_list(rng, blocks)

    messages = [{"role": rng.choice(["system", "developer"]), "content": prompt.system}] if prompt.system else []
    for turn in prompt.turns:
        if turn.role == "assistant":
            messages.append(chat.write_message(turn.parts) | _some(rng, refusal=None, annotations=[]))
            continue
        messages += [{"role": "tool", "tool_call_id": x.id, "content": content([x])} for x in turn.all(Result)]
        if others := [part for part in turn.parts if type(part) is not Result]:
            messages.append({"role": turn.role, "content": content(others), **_some(rng, name="josef")})
    body = {"model": prompt.model, "messages": messages, "stream": prompt.stream}
    if prompt.tools:
        functions = [_declaration(rng, name, parameters=schema) for name, schema in prompt.tools.items()]
        choice = rng.choice(["auto", "none", "required", {"type": "function", "function": {"name": min(prompt.tools)}}])
        body["tools"] = [{"type": "function", "function": function} for function in functions]
        body |= _some(rng, tool_choice=choice, parallel_tool_calls=False)
    body |= {"reasoning_effort": rng.choice(["low", "high"])} if prompt.thinking else {}
    body |= _some(rng, stream_options={"include_usage": True}) if prompt.stream else {}
    limit = {rng.choice(["max_tokens", "max_completion_tokens"]): rng.choice([1, 500, 9000])}
    return body | _some(rng, **limit, temperature=1.5, top_p=None, stop=rng.choice(["END", ["END"]]), seed=7, user="k")


def _declaration(rng, name, **schema):
    return {"name": name, **_some(rng, description=text(rng)), **schema}


def _responses(prompt, rng):
    def content(parts):
        blocks = [
            {"type": "input_text", "text": part.text}
            if type(part) is not Image
            else {"type": "input_image", "image_url": _data_url(part), "detail": "auto"}
            for part in parts
        ]
        return _string_or_list(rng, blocks)

    items = []
    for turn in prompt.turns:
        if turn.role == "assistant":
            items += [responses.write_item(part, f"{rng.getrandbits(32):x}") for part in turn.parts]
            continue
        items += [{"type": "function_call_output", "call_id": x.id, "output": content([x])} for x in turn.all(Result)]
        if others := [part for part in turn.parts if type(part) is not Result]:
            items.append({**_some(rng, type="message"), "role": turn.role, "content": content(others)})
    body = {"model": prompt.model, "input": items, "instructions": prompt.system or None, "stream": prompt.stream}
    if prompt.tools:
        functions = [_declaration(rng, name, parameters=schema) for name, schema in prompt.tools.items()]
        choice = rng.choice(["auto", "none", "required", {"type": "function", "name": min(prompt.tools)}])
        body["tools"] = [{"type": "function", **function, **_some(rng, strict=False)} for function in functions]
        body |= _some(rng, tool_choice=choice, parallel_tool_calls=False)
    body |= {"reasoning": {"effort": "high", **_some(rng, summary="auto")}} if prompt.thinking else {}
    return body | _some(
        rng, max_output_tokens=rng.choice([16, 9000]), temperature=0.5, store=False, metadata={"a": "b"}
    )


def _anthropic(prompt, rng):
    def block(part):
        if type(part) is Image:
            return {"type": "image", "source": {"type": "base64", "media_type": part.media_type, "data": part.data}}
        if type(part) is not Result:
            return anthropic.write_block(part)
        content = _string_or_list(rng, [{"type": "text", "text": part.text}])
        return {"type": "tool_result", "tool_use_id": part.id, "content": content, **_some(rng, is_error=True)}

    messages = [{"role": x.role, "content": _string_or_list(rng, [*map(block, x.parts)])} for x in prompt.turns]
    body = {"model": prompt.model, "max_tokens": 4096, "messages": messages, "stream": prompt.stream}
    if prompt.system:
        marker = _some(rng, cache_control={"type": "ephemeral", **_some(rng, ttl="1h")})
        body["system"] = _string_or_list(rng, [{"type": "text", "text": prompt.system, **marker}])
    if prompt.tools:
        choice = rng.choice([{"type": "auto"}, {"type": "any"}, {"type": "tool", "name": min(prompt.tools)}])
        body["tools"] = [_declaration(rng, name, input_schema=schema) for name, schema in prompt.tools.items()]
        body |= _some(rng, tool_choice=choice | _some(rng, disable_parallel_tool_use=True))
    body |= {"thinking": {"type": "enabled", "budget_tokens": 2048}} if prompt.thinking else {}
    return body | _some(rng, temperature=1, top_k=40, stop_sequences=["END"], metadata={"user_id": "k"})


def _gemini(prompt, rng):
    contents = []
    for turn in prompt.turns:
        parts = [
            {"functionResponse": {"name": x.name, "response": {rng.choice(["output", "error", "news"]): x.text}}}
            for x in turn.all(Result)
        ]
        for part, result in zip(parts, turn.all(Result), strict=True):
            part["functionResponse"] |= {"id": result.id} if result.id else {}
        parts += gemini.write_parts([part for part in turn.parts if type(part) is not Result])
        contents.append({"role": "model" if turn.role == "assistant" else "user", "parts": parts})
    body = {"contents": contents}
    if prompt.system:
        body["systemInstruction"] = {"parts": [{"text": prompt.system}], **_some(rng, role="user")}
    if prompt.tools:
        declarations = [_declaration(rng, name, parametersJsonSchema=schema) for name, schema in prompt.tools.items()]
        choice = rng.choice([{"mode": "AUTO"}, {"mode": "ANY", "allowedFunctionNames": [min(prompt.tools)]}])
        body["tools"] = [{"functionDeclarations": declarations}]
        body |= _some(rng, toolConfig={"functionCallingConfig": choice})
    config = _some(rng, maxOutputTokens=9000, temperature=0.5, topK=40, stopSequences=["END"])
    config |= {"thinkingConfig": {"thinkingBudget": 2048, "includeThoughts": True}} if prompt.thinking else {}
    body["generationConfig"] = config
    return _in_snake_case(body) if rng.random() < 0.3 else body


def _in_snake_case(body):
    def respell(found):
        return found[0] if found[0] == '"additionalProperties":' else re.sub("([A-Z])", r"_\1", found[0]).lower()

    return json.loads(re.sub(r'"[a-z][A-Za-z]+":', respell, json.dumps(body)))


def _bedrock(prompt, rng):
    def block(part):
        if type(part) is Image:
            return {"image": {"format": part.media_type.removeprefix("image/"), "source": {"bytes": part.data}}}
        if type(part) is not Result:
            return bedrock.write_block(part)
        content = [rng.choice([{"text": part.text}, {"json": {"news": part.text}}])]
        return {"toolResult": {"toolUseId": part.id, "content": content, **_some(rng, status="error")}}

    body = {"messages": [{"role": turn.role, "content": [*map(block, turn.parts)]} for turn in prompt.turns]}
    if prompt.system:
        body["system"] = [block(Text(prompt.system)), *[{"cachePoint": {"type": "default"}}] * rng.randrange(2)]
    if prompt.tools:
        specs = [_declaration(rng, name, inputSchema={"json": schema}) for name, schema in prompt.tools.items()]
        choice = rng.choice([{"auto": {}}, {"any": {}}, {"tool": {"name": min(prompt.tools)}}])
        body["toolConfig"] = {"tools": [{"toolSpec": spec} for spec in specs], **_some(rng, toolChoice=choice)}
    if prompt.thinking:
        body["additionalModelRequestFields"] = {"thinking": {"type": "enabled", "budget_tokens": 2048}}
    return body | {"inferenceConfig": _some(rng, maxTokens=4096, temperature=1, stopSequences=["END"])}


def _interactions(prompt, rng):
    steps = []
    for turn in prompt.turns:
        if turn.role == "assistant":
            steps += map(interactions.write_step, turn.parts)
            continue
        for part in turn.all(Result):
            result = rng.choice([part.text, [interactions.write_content(part)], {"news": part.text}])
            named = {"call_id": part.id, "name": part.name, **_some(rng, is_error=True)}
            steps.append({"type": "function_result", "result": result, **named})
        if others := [interactions.write_content(part) for part in turn.parts if type(part) is not Result]:
            steps.append({"type": "user_input", "content": others})

    body = {"model": prompt.model, "input": steps, "stream": prompt.stream}
    config = _some(rng, max_output_tokens=9000, temperature=0.5, seed=7, stop_sequences=["END"])
    if prompt.tools:
        functions = [_declaration(rng, name, parameters=schema) for name, schema in prompt.tools.items()]
        choice = rng.choice(
            ["auto", "validated", "any", {"allowed_tools": {"mode": "any", "tools": [min(prompt.tools)]}}]
        )
        body["tools"] = [{"type": "function", **function} for function in functions]
        config |= _some(rng, tool_choice=choice)
    config |= {"thinking_level": "high", **_some(rng, thinking_summaries="auto")} if prompt.thinking else {}
    body |= {"system_instruction": prompt.system} if prompt.system else {}
    return body | {"generation_config": config} | _some(rng, store=False)


REQUEST_WRITERS = {
    interactions.NAME: _interactions,
    chat.NAME: _chat,
    responses.NAME: _responses,
    anthropic.NAME: _anthropic,
    gemini.NAME: _gemini,
    bedrock.NAME: _bedrock,
}
