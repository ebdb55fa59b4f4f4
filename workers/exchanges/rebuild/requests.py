"""A request from its pieces, where a tracer or logger kept the turns in the provider's own words.

Such a log seldom says which API was called, and tracers move the system prompt in among the turns. So the core is
asked which format reads them best, and they are put back where that format keeps them.
"""

import re
from typing import Any

from milena.ir.detection import best_spelling
from milena.ir.model import Json
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.exchanges.exchange import Exchange, as_list, as_object, as_text
from milena.workers.exchanges.json_text import decoded
from milena.workers.exchanges.rebuild import chat_turns, google_sdk
from milena.workers.exchanges.rebuild.litellm_turns import without_litellms_members
from milena.workers.exchanges.rebuild.sdk_values import as_on_the_wire

CONVERSATION_MEMBERS = ("messages", "contents", "input")

# What a request of any format may hold beside its turns. All else in a row is the logger's own, credentials included.
REQUEST_MEMBERS = frozenset(
    """
    model stream stream_options system instructions tools functions tool_choice function_call parallel_tool_calls
    max_tokens max_completion_tokens max_output_tokens max_tool_calls temperature top_p top_k min_p n seed stop
    stop_sequences frequency_penalty presence_penalty repetition_penalty logit_bias logprobs top_logprobs
    response_format text verbosity reasoning reasoning_effort thinking output_config output_format modalities audio
    prediction web_search_options previous_response_id conversation include truncation store service_tier
    prompt_cache_key prompt_cache_retention safety_identifier context_management container mcp_servers cache_control
    chat_template_kwargs anthropic_version systemInstruction system_instruction generationConfig generation_config
    toolConfig tool_config safetySettings safety_settings cachedContent cached_content inferenceConfig guardrailConfig
    additionalModelRequestFields previous_interaction_id
    """.split()  # noqa: SIM905
)

# Arguments of an SDK or of LiteLLM, which were never in a body. Several hold credentials.
_NOT_ON_THE_WIRE = re.compile(
    r"(litellm|aws|vertex|azure)_.*|api_(key|base|version)|(extra_|default_)?headers|extra_(body|query)|(max|num)_retries"
    r"|(request_|stream_)?timeout|custom_llm_provider|proxy_server_request|secret_fields|provider_specific_header"
    r"|betas"
)
_ONLY_FOR_GOOGLES_SDK = ("http_options", "automatic_function_calling", "should_return_http_response")
_OUTSIDE_GENERATION_CONFIG = ("system_instruction", "tools", "tool_config", "safety_settings", "cached_content")
# In the order of preference. Bedrock's reader takes typed parts too, and so comes last.
_TURNS_MEMBER = {"openai-chat": "messages", "anthropic": "messages", "openai-responses": "input"}
_TURNS_MEMBER |= {"gemini-interactions": "input", "bedrock": "messages"}
_RESPONSES_MEMBERS = ("instructions", "max_output_tokens", "previous_response_id", "conversation")
_NESTED_IN_RESPONSES = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}
_BEDROCK_MEMBERS = ("modelId", "inferenceConfig")
_ANTHROPIC_MEMBERS = ("system", "thinking", "stop_sequences", "anthropic_version")
_ANTHROPIC_PARTS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document", "server_tool_use")
_PARTS = ("text", "image_url", "input_text", "input_image", "input_file", "output_text", *_ANTHROPIC_PARTS)


def request_members(row: Json) -> Json:
    return {name: value for name, value in row.items() if name in REQUEST_MEMBERS and value is not None}


def wire_members(arguments: Json) -> Json:
    """Of the arguments of a call, those that were sent in its body."""
    arguments = arguments | as_object(arguments.get("extra_body"))
    return {
        name: value for name, value in arguments.items() if value is not None and not _NOT_ON_THE_WIRE.fullmatch(name)
    }


def is_turns(value: Any) -> bool:
    """Whether this is a list of messages or items, and not some other list."""
    turns = as_list(value)
    return bool(turns) and all(isinstance(turn, dict) and ("role" in turn or "type" in turn) for turn in turns)


def logged_request(conversation: Any, members: Json, provider: Any = None) -> Exchange:
    """`conversation` is text, a list of turns, or the arguments of the call, with the turns among them.

    Of `members` only a request's own are taken. An unknown argument is kept, so that its loss is reported.
    """
    members = request_members(members)
    if isinstance(conversation, dict) and "role" not in conversation:
        members |= wire_members(conversation)
        member = next((name for name in CONVERSATION_MEMBERS if members.get(name)), "messages")
        conversation = members.pop(member, None)
        if member == "contents" and conversation:
            conversation = google_sdk.as_contents(conversation)
    if isinstance(conversation, str) and conversation:
        content = {"parts": [{"text": conversation}]} if provider == "gemini" else {"content": conversation}
        conversation = {"role": "user"} | content
    turns = [conversation] if isinstance(conversation, dict) else as_list(conversation)
    if not turns:
        raise Rejected("not-replayable", "the log does not hold this call's messages")
    members = chat_turns.with_parsed_tools(members)
    exchange = Exchange(format=dialect(turns, members, provider))
    if exchange.format in ("gemini", "bedrock"):  # These keep the two in the URL.
        named, by_id = members.pop("model", None), members.pop("modelId", None)
        exchange.model = as_text(by_id or named)
        exchange.stream = members.pop("stream", None) is True or None
    exchange.request = _BODIES[exchange.format](turns, members)
    return exchange


def has_typed_parts(turns: Any) -> bool:
    """OpenTelemetry's turns have `parts` as Gemini's do, but each has a `type`."""
    return any("type" in as_object(part) for turn in as_list(turns) for part in as_list(as_object(turn).get("parts")))


def dialect(turns: list[Any], members: Json, provider: Any = None) -> str:
    """The format that reads the turns and tools best. Plain ones fit several, and then the other members may tell."""
    if has_typed_parts(turns):
        raise Rejected("unknown-format", "the turns are in OpenTelemetry's words, which are read only from spans")
    # Tracers and data sets bend these two so far that no format would read them as they are.
    if any("parts" in as_object(turn) for turn in turns):
        return "gemini"
    if members.keys() & _BEDROCK_MEMBERS:
        return "bedrock"
    if chat_turns.has_chat_calls(turns):
        return "openai-chat"
    tools = {"tools": members["tools"]} if as_list(members.get("tools")) else {}
    if chat_turns.has_flat_tools(members.get("tools")) and "type" not in as_object(tools["tools"][0]):
        tools = chat_turns.mended(tools)
    parts = (as_object(part) for turn in turns for part in as_list(as_object(turn).get("content")))
    if any(part.get("type") == "server_tool_use" for part in parts):  # Its results are unread by every format alike.
        return "anthropic"
    likely = "anthropic" if provider == "anthropic" or members.keys() & _ANTHROPIC_MEMBERS else "openai-chat"
    likely = "openai-responses" if members.keys() & _RESPONSES_MEMBERS else likely
    spoken = [turn for turn in turns if as_object(turn).get("role") != "system"] or turns
    names = sorted(_TURNS_MEMBER, key=lambda name: name != likely)
    return best_spelling((name, tools | {_TURNS_MEMBER[name]: spoken}) for name in names) or likely


def _chat(turns: list[Any], members: Json) -> Json:
    if system := members.pop("system", None):
        turns = [{"role": "system", "content": system}, *turns]
    return chat_turns.mended(members | {"messages": [without_litellms_members(turn) for turn in turns]})


def _responses(turns: list[Any], members: Json) -> Json:
    repeated = {"role": "system", "content": members.get("instructions")}
    if "max_tokens" in members:
        members.setdefault("max_output_tokens", members.pop("max_tokens"))
    for name, (holder, own) in _NESTED_IN_RESPONSES.items():
        if name in members:
            members[holder] = {own: members.pop(name)} | as_object(members.get(holder))
    return members | {"input": [turn for turn in turns if turn != repeated]}


def _interactions(turns: list[Any], members: Json) -> Json:
    return members | {"input": turns}


def _with_system_apart(turns: list[Any], members: Json) -> Json:
    """Tracers put the system prompt first among the turns, or in Braintrust's case last."""
    turns = list(turns)
    for end in (0, -1):
        if len(turns) > 1 and as_object(turns[end]).get("role") == "system":
            members["system"] = decoded_parts(turns.pop(end).get("content"))
            break
    return members | {"messages": turns}


def _gemini(turns: list[Any], members: Json) -> Json:
    """Google's SDK takes as `config` what the body keeps in several members."""
    config = wire_members(as_object(members.pop("config", None)))
    for name in _ONLY_FOR_GOOGLES_SDK:
        config.pop(name, None)
    members |= {name: config.pop(name) for name in _OUTSIDE_GENERATION_CONFIG if name in config}
    if members.get("system_instruction"):
        members["system_instruction"] = google_sdk.as_content(members["system_instruction"])
    body: Json = as_on_the_wire(members | ({"generation_config": config} if config else {}) | {"contents": turns})
    return body


def _bedrock(turns: list[Any], members: Json) -> Json:
    body: Json = as_on_the_wire(_with_system_apart(turns, members))
    return body


def decoded_parts(content: Any) -> Any:
    """Content that a tracer saved as the JSON text of its parts. Any other text stays text."""
    parts = decoded(content)
    is_parts = isinstance(parts, list) and parts and all(as_object(part).get("type") in _PARTS for part in parts)
    return parts if is_parts else content


_BODIES = {
    "openai-chat": _chat,
    "openai-responses": _responses,
    "anthropic": _with_system_apart,
    "bedrock": _bedrock,
    "gemini": _gemini,
    "gemini-interactions": _interactions,
}
