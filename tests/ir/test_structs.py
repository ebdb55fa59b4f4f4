"""The core's structs behave alike whether they are msgspec's own or compiled (ir/native.py)."""

import copy
import json
import pickle

import pytest

from milena.ir import Translator
from milena.ir.bodies import parse_sound
from milena.ir.jsonio import Disposable, decoder, dump
from milena.ir.model import Cache, Message, Part, Raw, Request, Text, ToolCall, ToolResult
from milena.ir.native import replace
from tests.ir.bodies import ANTHROPIC, ASK, CHAT, MODELS, chat, claude_answer


def conversation():
    result = ToolResult("a", [Text("Soon.", cache=Cache("1h")), Raw("gemini", {"n": [1]})], path="request.1")
    return Request([], [Message("assistant", [ToolCall("a", "f", "{}")]), Message("user", [result])], "m")


def test_they_compare_print_copy_and_pickle():
    request = conversation()
    assert request == conversation() == copy.deepcopy(request) == pickle.loads(pickle.dumps(request))
    assert request != replace(request, model="other") and request.model == "m" and request != "m"
    assert repr(Cache("1h")) == "Cache(ttl='1h', path='', rest=None, spelling=None, absent=None)"
    twin = copy.copy(text := Text("a"))
    twin.text = "b"
    assert text.text == "a"


def test_no_two_share_an_empty_default():
    first, second = Request([], []), Request([], [])
    first.settings["seed"] = 1
    first.tools.append(Raw("gemini", {}))
    assert (second.settings, second.tools) == ({}, [])


def test_they_are_written_with_their_tags_and_without_their_defaults_and_are_read_back():
    assert dump(Text("a", cache=Cache())) == b'{"type":"text","text":"a","cache":{}}'
    assert decoder(Request)(dump(conversation())) == conversation()
    assert decoder(dict[str, list[Part | None]])(b'{"k":[{"type":"text","text":"a"},null]}') == {"k": [Text("a"), None]}


@pytest.mark.parametrize("target", [*MODELS, "ir"])
def test_a_disposable_body_gives_what_its_bytes_give(target):
    def disposable(body):
        return Disposable(parse_sound(json.dumps(body).encode()))

    request, answer = chat(ASK, temperature=0.25, seed=7), claude_answer({"type": "text", "text": "Soon."})
    out, back = Translator(CHAT, target, allow_loss="all"), Translator(ANTHROPIC, target)
    assert out.request(disposable(request)) == out.request(request)
    assert back.response(disposable(answer)) == back.response(answer)
    chunks = [json.loads(chunk) for chunk in Translator(ANTHROPIC, ANTHROPIC).response_as_stream(answer).data]
    assert back.stream().feed_all(map(disposable, chunks)) == back.stream().feed_all(chunks)
