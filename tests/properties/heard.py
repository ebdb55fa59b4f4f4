"""What a caller of each format would make of an answer, streamed or not. None of it uses Milena."""

import copy
import json
from dataclasses import dataclass, field


@dataclass
class Heard:
    said: list = field(default_factory=list)
    """Each text, thought, refusal and call, in order. Where one text ends and the next begins does not count."""
    signatures: list = field(default_factory=list)
    sources: list = field(default_factory=list)
    finish: object = None
    usage: dict | None = None
    failed: bool = False

    def add(self, kind, text):
        if text and self.said and self.said[-1][0] == kind:
            self.said[-1] = (kind, self.said[-1][1] + text)
        elif text:
            self.said.append((kind, text))

    def call(self, call_id, name, arguments):
        self.said.append(("call", (call_id, name, arguments)))

    def sign(self, signature):
        self.signatures += [signature] if signature else []


def _counts(usage):
    """The counts above zero, by name."""
    found = {}
    for name, value in (usage or {}).items():
        if isinstance(value, dict):
            found |= _counts(value)
        elif type(value) is int and value:
            found[name] = value
    return found


def _arguments(text):
    try:
        return json.loads(text or "{}")
    except ValueError:
        return text


def _append(whole, delta):
    """Joins a delta's strings onto those so far, as the SDKs do."""
    for name, value in delta.items():
        if isinstance(value, dict):
            _append(whole.setdefault(name, {}), value)
        elif isinstance(value, str | list) and whole.get(name) and name not in ("role", "type", "id"):
            whole[name] += value
        elif value is not None:
            whole[name] = value


def _hear_chat(body):
    choice = body["choices"][0]
    message, heard = choice["message"], Heard(finish=choice["finish_reason"], usage=_counts(body.get("usage")))
    heard.add("thought", message.get("reasoning_content") or message.get("reasoning"))
    heard.add("text", message.get("content"))
    heard.add("refusal", message.get("refusal"))
    heard.sources = [annotation["url_citation"]["url"] for annotation in message.get("annotations") or []]
    for detail in message.get("reasoning_details") or []:
        heard.sign(detail.get("signature") or detail.get("data"))
    for call in message.get("tool_calls") or []:
        inner = call.get("function") or call["custom"]
        heard.call(call["id"], inner["name"], inner.get("input") or _arguments(inner.get("arguments")))
        heard.sign(call.get("extra_content", {}).get("google", {}).get("thought_signature"))
    return heard


def _fold_chat(chunks):
    message, calls, finish, usage = {}, {}, None, None
    for chunk in (chunk for chunk in chunks if chunk != "[DONE]"):
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or []:
            finish = choice.get("finish_reason") or finish
            for call in choice["delta"].pop("tool_calls", None) or []:
                _append(calls.setdefault(call.get("index", call.get("id")), {}), call)
            _append(message, choice["delta"])
    return {
        "choices": [{"message": message | {"tool_calls": [*calls.values()]}, "finish_reason": finish}],
        "usage": usage,
    }


def _hear_responses(body):
    finished = body["status"] in ("completed", "incomplete")
    heard = Heard(usage=_counts(body.get("usage")))
    heard.finish = (body["status"], body.get("incomplete_details")) if finished else None
    for item in body["output"]:
        if item["type"] in ("function_call", "custom_tool_call"):
            name = (item.get("namespace"), item["name"])
            heard.call(item["call_id"], name, item.get("input") or _arguments(item.get("arguments")))
        elif item["type"] == "reasoning":
            heard.add("thought", "\n\n".join(part["text"] for part in item["summary"] + (item.get("content") or [])))
            heard.sign(item.get("encrypted_content") and (item["id"], item["encrypted_content"]))
        elif item["type"] == "message":
            for part in item["content"]:
                heard.add("text", part.get("text"))
                heard.add("refusal", part.get("refusal"))
                heard.sources += [annotation.get("url") for annotation in part.get("annotations", [])]
    return heard


def _fold_responses(chunks):
    """The last event holds it all, so the items and deltas before it must add up to the same."""
    body = next((event["response"] for event in reversed(chunks) if "response" in event), {"status": "", "output": []})
    if body["status"] in ("completed", "incomplete"):
        assert [event["item"] for event in chunks if event["type"] == "response.output_item.done"] == body["output"]
        added = [event["item"].get("id") for event in chunks if event["type"] == "response.output_item.added"]
        assert added == [item.get("id") for item in body["output"]]
        deltas = "".join(event["delta"] for event in chunks if event["type"] == "response.output_text.delta")
        assert deltas == "".join(text for kind, text in _hear_responses(body).said if kind == "text")
    return body


def _hear_anthropic(body):
    heard = Heard(finish=body.get("stop_reason"), usage=_counts(body.get("usage")))
    for iteration in body.get("usage", {}).get("iterations", []):
        for name, count in _counts(iteration).items() if iteration["type"] == "compaction" else ():
            heard.usage[name] = heard.usage.get(name, 0) + count
    for block in body["content"]:
        heard.add("thought", block.get("thinking"))
        heard.add("text", block.get("text"))
        heard.sign(block.get("signature") or block.get("data"))
        heard.sources += [citation.get("url") for citation in block.get("citations") or []]
        if "input" in block:
            heard.call(block["id"], block["name"], block["input"])
    return heard


def _fold_anthropic(chunks):
    body, blocks, stopped = {"usage": {}}, {}, False
    for event in chunks:
        if event["type"] == "message_start":
            body = event["message"]
        elif event["type"] == "content_block_start":
            assert event["index"] == len(blocks)
            blocks[event["index"]] = event["content_block"]
        elif event["type"] == "content_block_delta":
            delta = event["delta"] | {"type": None}
            _append(blocks[event["index"]], {"citations": [delta["citation"]]} if "citation" in delta else delta)
        elif event["type"] == "message_delta":
            body |= event["delta"] | {"usage": body["usage"] | event["usage"]}
        stopped |= event["type"] == "message_stop"
    for block in blocks.values():
        block |= {"input": _arguments(block["partial_json"])} if block.get("partial_json") else {}
    return body | {"content": [*blocks.values()], "stop_reason": body.get("stop_reason") or stopped or None}


def _hear_gemini(body):
    candidate = (body.get("candidates") or [{}])[0]
    heard = Heard(finish=candidate.get("finishReason"), usage=_counts(body.get("usageMetadata")))
    heard.finish = heard.finish or body.get("promptFeedback", {}).get("blockReason")
    for part in candidate.get("content", {}).get("parts", []):
        heard.add("thought" if part.get("thought") else "text", part.get("text"))
        heard.add("media", part.get("inlineData", {}).get("data"))
        heard.sign(part.get("thoughtSignature"))
        if call := part.get("functionCall"):
            heard.call(call.get("id"), call["name"], call.get("args", {}))
    sources = candidate.get("groundingMetadata", {}).get("groundingChunks", [])
    heard.sources = [source.get("web", {}).get("uri") for source in sources]
    return heard


def _fold_gemini(chunks):
    body, candidate, parts = {}, {}, []
    for chunk in chunks:
        body |= chunk
        for given in chunk.get("candidates", []):
            candidate |= given
            parts += given.get("content", {}).get("parts", [])
    return body | {"candidates": [candidate | {"content": {"parts": parts}}]}


def _hear_bedrock(body):
    heard = Heard(finish=body.get("stopReason"), usage=_counts(body.get("usage")))
    for block in body["output"]["message"]["content"]:
        reasoning, cited = block.get("reasoningContent", {}), block.get("citationsContent", {})
        thought = reasoning.get("reasoningText", reasoning)
        heard.add("thought", thought.get("text"))
        heard.sign(thought.get("signature") or reasoning.get("redactedContent"))
        heard.add("text", block.get("text") or "".join(part["text"] for part in cited.get("content", [])))
        heard.sources += [
            citation.get("location", {}).get("web", {}).get("url") for citation in cited.get("citations", [])
        ]
        if use := block.get("toolUse"):
            heard.call(use["toolUseId"], use["name"], use["input"])
    return heard


def _fold_bedrock(chunks):
    body, blocks = {}, {}
    for ((kind, event),) in map(dict.items, chunks):
        if kind in ("contentBlockStart", "contentBlockDelta"):
            delta = event.get("start") or event["delta"]
            delta = {"citationsContent": {"citations": [delta["citation"]]}} if "citation" in delta else delta
            _append(blocks.setdefault(event["contentBlockIndex"], {}), delta)
        elif kind in ("messageStop", "metadata"):
            body |= event
    for use in (block["toolUse"] for block in blocks.values() if "toolUse" in block):
        use["input"] = _arguments(use.get("input"))
    return body | {"output": {"message": {"content": [*blocks.values()]}}}


def _hear_interactions(body):
    finished = body["status"] != "in_progress"
    heard = Heard(finish=body["status"] if finished else None, usage=_counts(body.get("usage")))
    for step in body.get("steps", []):
        heard.add("thought", "".join(part.get("text", "") for part in step.get("summary", [])))
        heard.sign(step["type"] in ("thought", "function_call") and step.get("signature"))
        for part in step.get("content", []):
            heard.add("text", part.get("text"))
            heard.add("media", part.get("data"))
            heard.sources += [annotation.get("url") for annotation in part.get("annotations", [])]
        if step["type"] == "function_call":
            heard.call(step["id"], step["name"], step["arguments"])
    return heard


def _fold_interactions(chunks):
    body, steps = {"status": "in_progress"}, {}
    for event in (chunk for chunk in chunks if chunk != "[DONE]"):
        body |= event.get("interaction", {})
        if event["event_type"] == "step.start":
            assert event["index"] == len(steps)
            steps[event["index"]] = event["step"]
        elif event["event_type"] == "step.delta":
            step, delta = steps[event["index"]], event["delta"]
            if delta["type"] == "arguments_delta":
                _append(step, {"json": delta["arguments"]})
            elif delta["type"] == "thought_summary":
                _append(step, {"summary": [delta["content"]]})
            elif step["type"] == "model_output":
                _append(step, {"content": [delta]})
            else:
                step |= delta | {"type": step["type"]}
    for step in steps.values():
        step |= {"arguments": _arguments(step["json"])} if "json" in step else {}
    return body | {"steps": [*steps.values()]}


_READERS = {
    "gemini-interactions": (_hear_interactions, _fold_interactions),
    "openai-chat": (_hear_chat, _fold_chat),
    "openai-responses": (_hear_responses, _fold_responses),
    "anthropic": (_hear_anthropic, _fold_anthropic),
    "gemini": (_hear_gemini, _fold_gemini),
    "bedrock": (_hear_bedrock, _fold_bedrock),
}


def hear_response(format_name, body):
    return _READERS[format_name][0](body)


def hear_stream(format_name, chunks):
    hear, fold = _READERS[format_name]
    heard = hear(fold(copy.deepcopy(chunks)))
    heard.failed = bool(chunks) and _is_error(chunks[-1])
    return heard


def _is_error(chunk):
    if chunk == "[DONE]":
        return False
    return chunk.get("type") in ("error", "response.failed") or any(x == "error" or "Exception" in x for x in chunk)
