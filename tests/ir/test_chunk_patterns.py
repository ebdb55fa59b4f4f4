"""A Chat chunk that looks like the last one is read by its bytes, and must give what it gives when it is decoded."""

import json

import pytest

from milena.ir import TranslationError, Translator
from milena.ir.formats.openai_chat.chunk_pattern import pattern_of


def chunk(spelled_text, tail=',"obfuscation":"x1"', member='"content":%s', model="gpt"):
    delta = member % spelled_text
    return f'{{"id":"c","model":"{model}","choices":[{{"index":0,"delta":{{{delta}}}}}]{tail}}}'.encode()


def steps(chunks, fast_path):
    stream, found = Translator("openai-chat", "openai-responses", fast_path=fast_path).stream(), []
    try:
        found += map(stream.feed, chunks)
    except TranslationError as error:
        found.append(str(error))
    return found


LOOK_ALIKES = [
    chunk('"b"', ',"obfuscation":"longer7"'),
    chunk('"b"', ',"obfuscation":""'),
    chunk('"b"', ',"obfuscation":"x","new":"y"'),
    chunk('"b"', ',"obfuscation":"x","usage":{"prompt_tokens":3},"obfuscation":"y"'),
    chunk('"b"', ',"obfuscation":"\\"'),
    chunk('"b"', ""),
    chunk('"b","refusal":"no"'),
    chunk('"b"},"finish_reason":"length","extra":{"a":"c"'),
    chunk(json.dumps('"}}],"obfuscation":"')),
    chunk(json.dumps("line\nbreak \\ 🚋")),
    chunk('"\\ud83d"'),
    chunk('"\t"'),
    chunk('""'),
    chunk("null"),
    chunk("7"),
    chunk(""),
    chunk('"b"')[:-1],
    chunk('"b"').replace(b'"b"', b'"\xff"'),
]


@pytest.mark.parametrize("tail", [',"obfuscation":"x1"', ""])
@pytest.mark.parametrize("look_alike", LOOK_ALIKES)
def test_a_pattern_changes_nothing(look_alike, tail):
    look_alike = look_alike if tail else look_alike.replace(b',"obfuscation":"x1"', b"")
    chunks = [
        *(chunk(f'"{word}"', tail) for word in ("one", "two", "three")),
        look_alike,
        chunk('"last"', tail),
        "[DONE]",
    ]
    assert steps(chunks, True) == steps(chunks, False)


def test_arguments_that_come_again_are_not_taken_for_more():
    opening = chunk('""', member='"tool_calls":[{"index":0,"id":"a","function":{"name":"f","arguments":%s}}]')
    pieces = [json.dumps(text) for text in ("{", " ", "  ", '"a":1}', '{   "a":1}')]
    rest = [chunk(piece, member='"tool_calls":[{"index":0,"function":{"arguments":%s}}]') for piece in pieces]
    assert steps([opening, *rest, "[DONE]"], True) == steps([opening, *rest, "[DONE]"], False)


def test_a_pattern_is_made_only_where_the_place_of_the_text_is_certain():
    assert pattern_of(chunk('"a"'), "a").text_of(chunk('"next"', ',"obfuscation":"other"')) == "next"
    assert pattern_of(chunk('"gpt"'), "gpt") is None
    assert pattern_of(chunk('"\\u0067pt"'), "gpt") is None
    assert pattern_of(chunk('":"'), ":") is None
