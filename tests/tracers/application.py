"""A program that holds the same conversations through each SDK and framework. It runs among the tracers' libraries.

Each function takes the provider's URL and a wrapper for the SDK's client, and returns one that holds a conversation.
"""

import base64
import json
from typing import NamedTuple

SYSTEM = "You know the Baltic ferries."
SCHEMA = {"type": "object", "properties": {"island": {"type": "string"}}, "required": ["island"]}
TOOL = {"name": "next_ferry", "description": "Gives the next ferry to an island."}
SAILINGS = {"Hiddensee": "Sails at 8.", "Rügen": "Sails at 9.", "Bornholm": "Sails at 10."}
IMAGE = "R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
IMAGE_URL = f"data:image/gif;base64,{IMAGE}"
LIMIT, TEMPERATURE = 64, 0.4
GPT, CLAUDE, GEMINI, NOVA = "gpt-4.1", "claude-haiku-4-5", "gemini-2.5-flash", "amazon.nova-lite-v1:0"


class Scene(NamedTuple):
    name: str

    @property
    def prompt(self):
        return f"[{self.name}] Kdy jede trajekt?"

    @property
    def streams(self):
        return self.name.startswith("streamed")

    def only(self, ending, **members):
        """The members, if this is such a scene."""
        return members if self.name.endswith(ending) else {}


SCENES = "plain tools streamed_tools image thought json cut streamed_cut streamed_broken filtered failed".split()  # noqa: SIM905


def sailing(arguments):
    return SAILINGS[(json.loads(arguments) if isinstance(arguments, str) else arguments)["island"]]


def _openai(url, wrap):
    import openai

    return wrap(openai.OpenAI(base_url=f"{url}/v1", max_retries=0))


def _chat_content(scene):
    image = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
    return [{"type": "text", "text": scene.prompt}, image] if scene.name == "image" else scene.prompt


def chat(url, wrap):
    from openai.lib.streaming.chat import ChatCompletionStreamState

    client = _openai(url, wrap)

    def hold(scene):
        turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": _chat_content(scene)}]
        options = {"model": GPT, "max_completion_tokens": LIMIT, "temperature": TEMPERATURE}
        options |= scene.only("tools", tools=[{"type": "function", "function": TOOL | {"parameters": SCHEMA}}])
        output = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
        options |= scene.only("json", response_format=output) | scene.only("plain", stop=["Ahoj"])
        while True:
            if scene.streams:
                state = ChatCompletionStreamState()
                usage = {"include_usage": True}
                for chunk in client.chat.completions.create(
                    messages=turns, stream=True, stream_options=usage, **options
                ):
                    state.handle_chunk(chunk)
                answer = state.current_completion_snapshot.choices[0].message
            else:
                answer = client.chat.completions.create(messages=turns, **options).choices[0].message
            if not answer.tool_calls:
                return
            members = {"id": True, "type": True, "function": {"name", "arguments"}}
            calls = [call.model_dump(include=members) for call in answer.tool_calls]
            turns = [*turns, {"role": "assistant", "content": answer.content, "tool_calls": calls}]
            for call in answer.tool_calls:
                turns.append({"role": "tool", "tool_call_id": call.id, "content": sailing(call.function.arguments)})

    return hold


def responses(url, wrap):
    client = _openai(url, wrap)

    def hold(scene):
        parts = [{"type": "input_text", "text": scene.prompt}, {"type": "input_image", "image_url": IMAGE_URL}]
        items = [{"role": "user", "content": parts if scene.name == "image" else scene.prompt}]
        options = {"model": GPT, "instructions": SYSTEM, "max_output_tokens": LIMIT, "temperature": TEMPERATURE}
        options |= scene.only("tools", tools=[TOOL | {"type": "function", "parameters": SCHEMA, "strict": False}])
        options |= scene.only("json", text={"format": {"type": "json_schema", "name": "trip", "schema": SCHEMA}})
        while True:
            answer = client.responses.create(input=items, stream=scene.streams, **options)
            output = (list(answer)[-1].response if scene.streams else answer).output
            if not (calls := [item for item in output if item.type == "function_call"]):
                return
            items = items + [item.model_dump(exclude_none=True) for item in output]
            for call in calls:
                result = {"call_id": call.call_id, "output": sailing(call.arguments)}
                items.append({"type": "function_call_output"} | result)

    return hold


def anthropic(url, wrap):
    from anthropic import Anthropic

    client = wrap(Anthropic(base_url=url, max_retries=0))

    def hold(scene):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/gif", "data": IMAGE}}
        content = [{"type": "text", "text": scene.prompt}, image] if scene.name == "image" else scene.prompt
        turns = [{"role": "user", "content": content}]
        options = {"model": CLAUDE, "system": SYSTEM, "max_tokens": LIMIT}
        options |= scene.only("tools", tools=[TOOL | {"input_schema": SCHEMA}])
        options |= scene.only("json", output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
        options |= scene.only("plain", stop_sequences=["Ahoj"])
        while True:
            if scene.name == "streamed_cut":  # The SDK has two ways to stream, which tracers follow apart.
                list(client.messages.create(messages=turns, stream=True, **options))
                return
            if scene.streams:
                with client.messages.stream(messages=turns, **options) as stream:
                    list(stream)
                    answer = stream.get_final_message()
            else:
                answer = client.messages.create(messages=turns, **options)
            if not (calls := [block for block in answer.content if block.type == "tool_use"]):
                return
            results = [{"type": "tool_result", "tool_use_id": c.id, "content": sailing(c.input)} for c in calls]
            turns = [*turns, {"role": "assistant", "content": answer.content}, {"role": "user", "content": results}]

    return hold


def gemini(url, wrap):
    from google import genai
    from google.genai import types

    client = wrap(genai.Client(http_options={"base_url": url}))

    def hold(scene):
        parts = [types.Part(text=scene.prompt)]
        if scene.name == "image":
            parts.append(types.Part.from_bytes(data=base64.b64decode(IMAGE), mime_type="image/gif"))
        turns = [types.Content(role="user", parts=parts)]
        options = {"system_instruction": SYSTEM, "max_output_tokens": LIMIT, "temperature": TEMPERATURE}
        options |= scene.only("tools", tools=[{"function_declarations": [TOOL | {"parameters": SCHEMA}]}])
        options |= scene.only("json", response_mime_type="application/json", response_json_schema=SCHEMA)
        options |= scene.only("thought", thinking_config={"include_thoughts": True})
        config = types.GenerateContentConfig(**options, **scene.only("plain", stop_sequences=["Ahoj"]))
        while True:
            arguments = {"model": GEMINI, "contents": turns, "config": config}
            models = client.models
            chunks = (
                models.generate_content_stream(**arguments) if scene.streams else [models.generate_content(**arguments)]
            )
            parts = [part for chunk in chunks for part in chunk.parts or ()]
            if not (calls := [part.function_call for part in parts if part.function_call]):
                return
            results = [
                types.Part.from_function_response(name=c.name, response={"result": sailing(c.args)}) for c in calls
            ]
            turns = [*turns, types.Content(role="model", parts=parts), types.Content(role="user", parts=results)]

    return hold


def bedrock(url, wrap):
    import boto3
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1})
    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config)

    def gathered(events):
        blocks = {}
        for event in events:
            if start := event.get("contentBlockStart"):
                blocks[start["contentBlockIndex"]] = {"toolUse": dict(start["start"]["toolUse"])}
            elif step := event.get("contentBlockDelta"):
                block = blocks.setdefault(step["contentBlockIndex"], {"text": ""})
                if "text" in block:
                    block["text"] += step["delta"]["text"]
                else:  # This provider sends the arguments in one piece.
                    block["toolUse"]["input"] = json.loads(step["delta"]["toolUse"]["input"])
        return {"role": "assistant", "content": list(blocks.values())}

    def hold(scene):
        content = [{"text": scene.prompt}]
        if scene.name == "image":
            content.append({"image": {"format": "gif", "source": {"bytes": base64.b64decode(IMAGE)}}})
        turns = [{"role": "user", "content": content}]
        settings = {"maxTokens": LIMIT, "temperature": TEMPERATURE} | scene.only("plain", stopSequences=["Ahoj"])
        options = {"modelId": NOVA, "system": [{"text": SYSTEM}], "inferenceConfig": settings}
        options |= scene.only("tools", toolConfig={"tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}]})
        while True:
            if scene.streams:
                answer = gathered(client.converse_stream(messages=turns, **options)["stream"])
            else:
                answer = client.converse(messages=turns, **options)["output"]["message"]
            if not (calls := [block["toolUse"] for block in answer["content"] if "toolUse" in block]):
                return
            results = [{"toolUseId": c["toolUseId"], "content": [{"text": sailing(c["input"])}]} for c in calls]
            turns = [*turns, answer, {"role": "user", "content": [{"toolResult": each} for each in results]}]

    return hold


def _langchain(model):
    from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage

    def hold(scene):
        turns = [SystemMessage(SYSTEM), HumanMessage(_chat_content(scene))]
        bound = model.bind_tools([TOOL | {"parameters": SCHEMA}]) if scene.name.endswith("tools") else model
        while True:
            first, *rest = bound.stream(turns) if scene.streams else [bound.invoke(turns)]
            answer = sum(rest, first)
            if not answer.tool_calls:
                return
            turns = [
                *turns,
                answer,
                *(ToolMessage(sailing(c["args"]), tool_call_id=c["id"]) for c in answer.tool_calls),
            ]

    return hold


def langchain_chat(url, wrap, **options):
    from langchain_openai import ChatOpenAI

    options |= {"max_tokens": LIMIT, "temperature": TEMPERATURE, "max_retries": 0, "stream_usage": True}
    return _langchain(wrap(ChatOpenAI(model=GPT, base_url=f"{url}/v1", **options)))


def langchain_responses(url, wrap):
    return langchain_chat(url, wrap, use_responses_api=True)


def langchain_anthropic(url, wrap):
    from langchain_anthropic import ChatAnthropic

    return _langchain(wrap(ChatAnthropic(model=CLAUDE, base_url=url, max_tokens=LIMIT, max_retries=0)))


def langchain_gemini(url, wrap):
    from langchain_google_genai import ChatGoogleGenerativeAI

    options = {"max_output_tokens": LIMIT, "max_retries": 1}
    return _langchain(wrap(ChatGoogleGenerativeAI(model=GEMINI, base_url=url, **options)))


def _pydantic(model):
    from pydantic_ai import Agent, BinaryContent, NativeOutput, StructuredDict, Tool

    def hold(scene):
        tool = Tool.from_schema(lambda island: SAILINGS[island], json_schema=SCHEMA, **TOOL)
        options = scene.only("tools", tools=[tool]) | scene.only(
            "schema", output_type=NativeOutput(StructuredDict(SCHEMA))
        )
        agent = Agent(model, instructions=SYSTEM, model_settings={"max_tokens": LIMIT}, retries=0, **options)
        image = BinaryContent(base64.b64decode(IMAGE), media_type="image/gif")

        async def drain(context, events):
            async for _ in events:
                pass

        prompt = [scene.prompt, image] if scene.name == "image" else scene.prompt
        agent.run_sync(prompt, event_stream_handler=drain if scene.streams else None)

    return hold


def pydantic_responses(url, wrap):
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    client = AsyncOpenAI(base_url=f"{url}/v1", max_retries=0)
    return _pydantic(OpenAIResponsesModel(GPT, provider=OpenAIProvider(openai_client=client)))


def pydantic_anthropic(url, wrap):
    from anthropic import AsyncAnthropic
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    client = AsyncAnthropic(base_url=url, max_retries=0)
    return _pydantic(AnthropicModel(CLAUDE, provider=AnthropicProvider(anthropic_client=client)))


def pydantic_gemini(url, wrap):
    from google import genai
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    return _pydantic(GoogleModel(GEMINI, provider=GoogleProvider(client=genai.Client(http_options={"base_url": url}))))
