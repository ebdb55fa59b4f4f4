"""Conversations and answers drawn at random, apart from any format."""

import base64
from itertools import pairwise

from tests.support.provider.talk import Answer, Call, Image, Prompt, Result, Text, Thought, Turn, Usage

SECRET = "Odradek"
"""It is in every text, name and argument, so a message that quotes the payload gives itself away."""

_WORDS = ["tram", "Vltava", "příští", "电车", "🚋", '"quoted"', "back\\slash", "line\nbreak", "\t", "{", "}", "\u2028"]
_NAMES = ["departures", "get-weather", "mcp__maps__route", "maps.route:v2", "9lives", "počasí dnes", "long_" * 30]
_VALUES = [0, -7, 2**70, 0.1, 1e-9, True, None, "", [], {}, [1, [2, {"type": "text"}]], {"$ref": "#/here"}]
_SCHEMAS = [
    {"type": "object", "properties": {}},
    {"type": "object", "properties": {"stop": {"type": "string", "enum": ["a", "b"]}}, "required": ["stop"]},
    {"type": "object", "properties": {"type": {"type": ["string", "null"]}}, "additionalProperties": False},
    {"type": "object", "properties": {"via": {"type": "array", "items": {"type": "integer", "minimum": 1}}}},
    {"anyOf": [{"type": "object", "properties": {"line": {"type": "integer"}}}, {"type": "object"}]},
]


def text(rng):
    words = [SECRET, *rng.choices(_WORDS, k=rng.randrange(5))]
    rng.shuffle(words)
    return " ".join(words)


def _opaque(rng):
    return base64.b64encode(rng.randbytes(rng.randrange(20, 50))).decode()


def _thought(rng, wire):
    shown = text(rng) if wire.ISSUER is None or rng.random() < 0.7 else ""
    return Thought(shown, wire.ISSUER and _opaque(rng), f"rs_{rng.getrandbits(64):x}")


def _call(rng, wire, names, number, odd_ids=False):
    arguments = {f"argument{n}": rng.choice([text(rng), rng.choice(_VALUES)]) for n in range(rng.randrange(3))}
    call_id = f"call_{rng.getrandbits(96):x}"
    if odd_ids:
        call_id = rng.choice([call_id, f"call_{number}", f"functions.f:{number}", call_id * 3])
    return Call(None if wire.NAME == "gemini" and rng.random() < 0.6 else call_id, rng.choice(names), arguments)


def _assistant_parts(rng, wire, names, odd_ids=False):
    calls = [_call(rng, wire, names, number, odd_ids) for number in range(rng.randrange(4) if names else 0)]
    thoughts = [_thought(rng, wire)] if rng.random() < 0.5 else []
    return [*thoughts, *([Text(text(rng))] if not calls or rng.random() < 0.5 else []), *calls]


def _user_parts(rng, calls):
    """Now and then a result is missing, or answers no call, as in a history that was cut short."""
    parts = [Result(call.id, text(rng), call.name) for call in calls if rng.random() < 0.9]
    if all(call.id for call in calls):
        rng.shuffle(parts)
    if rng.random() < 0.05:
        parts.append(Result("call_forgotten", text(rng), "forgotten"))
    if not parts or rng.random() < 0.2:
        parts += [Text(text(rng)) for _ in range(rng.randrange(1, 3))]
    if rng.random() < 0.2:
        parts.append(Image(rng.choice(["image/png", "image/jpeg"]), _opaque(rng)))
    return parts


def prompt(rng, wire):
    tools = {f"{name}_{SECRET}": rng.choice(_SCHEMAS) for name in rng.sample(_NAMES, rng.randrange(4))}
    turns = [Turn("user", _user_parts(rng, []))]
    for _ in range(rng.randrange(5)):
        if wire.NAME in ("openai-chat", "openai-responses", "anthropic") and rng.random() < 0.15:
            turns.append(Turn("system", [Text(text(rng))]))
        turns.append(Turn("assistant", _assistant_parts(rng, wire, list(tools), odd_ids=True)))
        turns.append(Turn("user", _user_parts(rng, turns[-1].all(Call))))
    system = text(rng) if rng.random() < 0.6 else ""
    return Prompt(wire.MODEL, turns, system, tools, stream=rng.random() < 0.5, thinking=rng.random() < 0.4)


def answer(rng, wire, names):
    parts = _assistant_parts(rng, wire, names)
    if wire.ISSUER in ("claude", "openai") and rng.random() < 0.3:
        parts = [_thought(rng, wire), Text(text(rng)), *parts]
    finish = "calls" if type(parts[-1]) is Call else rng.choice(["stop", "stop", "length", "filter"])
    usage = Usage(rng.randrange(100, 999), rng.randrange(50, 99), rng.choice([0, 64]), rng.choice([0, 32]))
    return Answer(f"answer{rng.getrandbits(32):x}", wire.MODEL, parts, finish, usage)


def splitter(rng):
    def split(whole):
        cuts = sorted(rng.sample(range(1, len(whole)), min(rng.randrange(5), len(whole) - 1))) if whole else []
        return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]

    return split


def as_compatible_servers_send(rng, chunks):
    """The same Chat answer, with calls interleaved, chunks that say nothing, or the finish on the last delta."""
    if rng.random() < 0.5:
        chunks = _interleave_calls(rng, chunks)
    last = next(index for index, chunk in enumerate(chunks) if chunk["choices"][0]["finish_reason"])
    if rng.random() < 0.3:
        chunks[last - 1]["choices"][0]["finish_reason"] = chunks.pop(last)["choices"][0]["finish_reason"]
    if rng.random() < 0.3:
        silent = rng.choice([[], [{"index": 0, "delta": {"content": ""}, "finish_reason": ""}]])
        chunks.insert(rng.randrange(1, last), chunks[0] | {"choices": silent})
    return chunks


def _interleave_calls(rng, chunks):
    """All calls open, and then their arguments come in any order between them."""
    queues, places = {}, []
    for place, chunk in enumerate(chunks):
        if chunk != "[DONE]" and chunk["choices"] and (calls := chunk["choices"][0]["delta"].get("tool_calls")):
            queues.setdefault(calls[0]["index"], []).append(chunk)
            places.append(place)
    later = [index for index, queue in queues.items() for _ in queue[1:]]
    rng.shuffle(later)
    mixed = {place: queues[index].pop(0) for place, index in zip(places, [*queues, *later], strict=True)}
    return [mixed.get(place, chunk) for place, chunk in enumerate(chunks)]
