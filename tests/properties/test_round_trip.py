"""A → IR → A gives equal JSON, through an IR that is no saved copy."""

import json
from base64 import b64decode

from tests.properties.heard import hear_stream
from tests.properties.running import (
    bodies,
    case,
    dotted,
    every_format,
    every_route,
    parsed,
    places,
    replaced,
    run_stream,
    streams,
    translate,
    translator,
)
from tests.properties.traffic import exchanges, failures

EDITED = "edited_in_the_ir"
_EDITABLE = {
    "text": ("text",),
    "refusal": ("text",),
    "reasoning": ("text",),
    "tool_call": ("name", "id"),
    "function": ("name", "description"),
    "custom": ("name",),
    "media": ("url", "file_id"),
    "error": ("message",),
}


def check_round_trip(exchange, kind):
    into = translate(translator(exchange.format, "ir"), exchange, kind)
    back = translate(translator("ir", exchange.format), exchange, kind, into.data)
    assert json.loads(back.data) == getattr(exchange, kind)
    assert into.losses == back.losses == []


def edits(document):
    """Each edit of one value that the IR understands: its path, and its new value."""
    for path, node in places(document):
        if not isinstance(node, dict) or not {"rest", "data", "schema", "spelling"}.isdisjoint(path):
            continue
        yield from (((*path, name), EDITED) for name in _EDITABLE.get(node.get("type"), ()) if node.get(name))
        if node.get("type") == "tool_call":
            yield (*path, "arguments"), json.dumps({"stop": EDITED})
        if node.get("type") == "function":
            yield (*path, "schema"), {"type": "object", "properties": {EDITED: {"type": "string"}}}
        if path[-1:] == ("signature",) and not node.get("redacted"):
            yield (*path, "value"), EDITED


def check_edits_show(exchange, kind):
    document = json.loads(translate(translator(exchange.format, "ir"), exchange, kind).data)
    made = list(edits(document))
    for path, value in made:
        edited = translate(translator("ir", exchange.format), exchange, kind, replaced(document, path, value))
        assert EDITED.encode() in edited.data, dotted(*path)
    return len(made)


def check_stream_round_trip(exchange):
    events, _, outcome = run_stream(translator(exchange.format, "ir"), exchange.chunks, model=exchange.model)
    chunks, _, outcome_after = run_stream(translator("ir", exchange.format), events, model=exchange.model)
    assert outcome == outcome_after == "complete"
    heard, original = hear_stream(exchange.format, parsed(chunks)), hear_stream(exchange.format, exchange.chunks)
    assert (heard.said, heard.sources) == (original.said, original.sources)
    for signature, first in zip(heard.signatures, original.signatures, strict=True):
        # Chat has no place of its own for a signature, so one may come back wrapped with the text that it signs.
        assert signature == first or (exchange.format == "openai-chat" and first.encode() in b64decode(signature))
    return heard, original


def check_by_way_of_the_ir(exchange, kind, target):
    document = translate(translator(exchange.format, "ir"), exchange, kind).data
    direct = translate(translator(exchange.format, target), exchange, kind)
    indirect = translate(
        translator("ir", target, model=direct.model if kind == "request" else None), exchange, kind, document
    )
    assert (json.loads(indirect.data), indirect.losses) == (json.loads(direct.data), direct.losses)


@every_format
def test_a_body_returns_from_the_ir_unchanged(source):
    for exchange, kind in bodies(exchanges(source, 200) + failures(source)):
        with case(exchange, kind):
            check_round_trip(exchange, kind)


@every_format
def test_an_edit_to_the_ir_shows_in_the_output(source):
    made = 0
    for exchange, kind in bodies(exchanges(source, 40) + failures(source)):
        with case(exchange, kind):
            made += check_edits_show(exchange, kind)
    assert made > 400


@every_format
def test_a_stream_returns_from_the_ir_with_the_same_content(source):
    for exchange in streams(exchanges(source, 100)):
        with case(exchange):
            heard, original = check_stream_round_trip(exchange)
            assert heard.usage == original.usage


@every_route
def test_the_ir_holds_all_that_a_translation_needs(source, target):
    for exchange, kind in bodies(exchanges(source, 40) + failures(source)):
        with case(exchange, kind):
            check_by_way_of_the_ir(exchange, kind, target)
