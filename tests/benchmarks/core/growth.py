"""What ten times the messages, or ten times the chunks, costs. Linear work gives a ratio of about ten."""

import time

import orjson

from milena.ir import Translator
from tests.benchmarks.core.contenders import DONE, MODELS
from tests.benchmarks.core.speed import SHORT

STEPS, CHUNKS, ROUNDS = 50, 500, 5
SENTENCE = "The night tram crosses the river twice and waits at the square. "


def chat_request(steps):
    """An agent's history: four messages a step."""
    messages = []
    for step in range(steps):
        function = {"name": "departures", "arguments": f'{{"line":{step}}}'}
        messages += [
            {"role": "user", "content": SENTENCE},
            {"role": "assistant", "tool_calls": [{"id": f"call_{step}", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": f"call_{step}", "content": SENTENCE * 3},
            {"role": "assistant", "content": SENTENCE},
        ]
    schema = {"type": "object", "properties": {"line": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "departures", "parameters": schema}}]
    return {"model": "gpt-5", "messages": [*messages, {"role": "user", "content": SENTENCE}], "tools": tools}


def _call(index, arguments, opens=False):
    start = {"id": f"call_{index}", "type": "function"} if opens else {}
    function = {"name": "departures", "arguments": arguments} if opens else {"arguments": arguments}
    return {"tool_calls": [{"index": index, **start, "function": function}]}


SHAPES = {
    "text": lambda count: [{"content": "tram "}] * count,
    "one long call": lambda count: [_call(0, '{"a":"', True), *[_call(0, "tram ")] * (count - 2), _call(0, '"}')],
    "many calls": lambda count: [
        delta
        for index in range(count // 10)
        for delta in (_call(index, '{"a":"', True), *[_call(index, "tram ")] * 8, _call(index, '"}'))
    ],
}


def stream_of(source, deltas):
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "gpt-5"}
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in [{"role": "assistant"}, *deltas]]
    choices.append({"index": 0, "delta": {}, "finish_reason": "stop"})
    chunks = [*(orjson.dumps({**head, "choices": [choice]}) for choice in choices), DONE]
    stream = Translator("openai-chat", source).stream()
    return [data for chunk in chunks for data in stream.feed(chunk).data]


def translate_stream(translator, chunks):
    """Returns the bytes that a changelog would get from a checkpoint after every chunk."""
    stream, stored = translator.stream(), 0
    for chunk in chunks:
        stream.feed(chunk)
        head, segment = stream.checkpoint()
        stored += len(head) + len(segment or b"")
    if stream.outcome != "complete":
        raise RuntimeError(f"the stream ended as {stream.outcome}")
    return stored


def least_times(function, *arguments):
    """The least CPU time for each argument, taken in turns."""
    times = [[] for _ in arguments]
    for _ in range(ROUNDS):
        for seen, argument in zip(times, arguments, strict=True):
            start = time.process_time()
            function(argument)
            seen.append(time.process_time() - start)
    return [min(seen) for seen in times]


def print_growth():
    translators = {
        f"  {SHORT[source]} → {SHORT[target]}": Translator(source, target, model=MODELS[target], allow_loss="all")
        for source in MODELS
        for target in MODELS
        if source != target
    }
    print(f"\n{f'{4 * STEPS} → {40 * STEPS} messages':44}{'time':>7}")
    for route, translator in translators.items():
        into_source = Translator("openai-chat", translator.source, model=MODELS[translator.source])
        bodies = [into_source.request(chat_request(steps)).data for steps in (STEPS, 10 * STEPS)]
        short, long = least_times(translator.request, *bodies)
        print(f"{route:44}{long / short:7.1f}")

    for shape, deltas in SHAPES.items():
        title = f"{CHUNKS} → {10 * CHUNKS} chunks: {shape}"
        print(f"\n{title:44}{'time':>7}{'checkpoint bytes':>18}{'bytes a chunk':>15}")
        for route, translator in translators.items():
            _print_stream_growth(route, translator, [stream_of(translator.source, deltas(n * CHUNKS)) for n in (1, 10)])


def _print_stream_growth(route, translator, streams):
    short, long = least_times(lambda chunks: translate_stream(translator, chunks), *streams)
    few, many = (translate_stream(translator, chunks) for chunks in streams)
    print(f"{route:44}{long / short:7.1f}{many / few:18.1f}{many / len(streams[1]):15.0f}")
