"""No silent loss: a member that a provider adds tomorrow is carried or reported, wherever it stands."""

import re
from functools import reduce
from operator import getitem

from tests.properties.running import (
    bodies,
    case,
    dotted,
    every_pair,
    every_route,
    places,
    replaced,
    run_stream,
    streams,
    translate,
    translator,
)
from tests.properties.traffic import exchanges, failures

MEMBER, VALUE = "novelty", "fresh-from-the-provider"


def with_an_unknown_member(body, seen):
    """One variant for each object of a shape that is not in `seen`."""
    for path, node in places(body):
        if isinstance(node, dict):
            within = body[path[0]] if isinstance(body, list) and path else body
            shape = (
                within.get("type") or within.get("event_type"),
                *(step for step in path if isinstance(step, str)),
                str(node.get("type")),
                *node,
            )
            if shape not in seen:
                seen.add(shape)
                yield path, replaced(body, path, node | {MEMBER: VALUE})


def is_reported(path, losses, losses_before):
    """At the member, or at what holds it: a part that is gone whole, a loosened schema, or a part newly reported."""
    for loss in losses:
        covers_all = loss.kind in ("dropped", "unsupported") or loss.code == "tool-schema"
        holds_it = "." in loss.path and f"{path}.{MEMBER}.".startswith(f"{loss.path}.")
        if holds_it and (covers_all or loss not in losses_before):
            return True
    return False


def silent_members_of_body(exchange, kind, target, seen):
    route = translator(exchange.format, target)
    before = translate(route, exchange, kind).losses
    for path, body in with_an_unknown_member(getattr(exchange, kind), seen):
        result = translate(route, exchange, kind, body)
        if VALUE.encode() not in result.data and not is_reported(dotted(kind, *path), result.losses, before):
            yield f"{exchange.id}: {dotted(kind, *path)}"


def is_hosted(node):
    if not isinstance(node, dict) or node.keys() & {"executableCode", "codeExecutionResult"}:
        return isinstance(node, dict)
    return re.search(
        r"(?<!function)(?<!custom_tool)(?<!image_generation)_call|_tool_use|_tool_result|mcp_|tool_search|search_result",
        str(node.get("type")),
    )


def in_a_hosted_step(chunks, path):
    """Such a step spans several chunks. It is carried or reported as a whole, and a stream reports only the first."""
    chunk = chunks[path[0]]
    if chunk.get("type") == "content_block_delta" and len(path) > 1:
        starts = (x for x in chunks if x["type"] == "content_block_start" and x["index"] == chunk["index"])
        return is_hosted(next(starts)["content_block"])
    if chunk.get("event_type") == "step.delta" and len(path) > 1:
        starts = (x for x in chunks if x["event_type"] == "step.start" and x["index"] == chunk["index"])
        return is_hosted(next(starts)["step"])
    return any(is_hosted(reduce(getitem, path[:depth], chunks)) for depth in range(1, len(path) + 1))


def silent_members_of_stream(exchange, target, seen):
    route = translator(exchange.format, target)
    _, before, _ = run_stream(route, exchange.chunks, model=exchange.model)
    for path, chunks in with_an_unknown_member(exchange.chunks, seen):
        if in_a_hosted_step(exchange.chunks, path):
            assert target in ("ir", exchange.format) or {"provider-content", "media"} & {loss.code for loss in before}
            continue
        sent, losses, _ = run_stream(route, chunks, model=exchange.model)
        if VALUE.encode() not in b"".join(sent) and not is_reported(dotted("chunks", *path), losses, before):
            yield f"{exchange.id}: {dotted('chunks', *path)} {exchange.chunks[path[0]].get('type', '')}"


@every_pair
def test_an_unknown_member_of_a_body_is_carried_or_reported(source, target):
    seen, traffic = set(), bodies(exchanges(source, 40) + failures(source))
    assert [place for x, kind in traffic for place in silent_members_of_body(x, kind, target, seen)] == []
    assert len(seen) > 50


@every_pair
def test_an_unknown_member_of_a_chunk_is_carried_or_reported(source, target):
    seen, traffic = set(), streams(exchanges(source, 20) + failures(source))
    assert [place for exchange in traffic for place in silent_members_of_stream(exchange, target, seen)] == []
    assert len(seen) > 20


def check_paths_exist(root, body, losses):
    paths = {dotted(root, *path) for path, _ in places(body)}
    assert [loss for loss in losses if loss.path not in paths and loss.kind != "synthesized"] == []


@every_route
def test_every_loss_names_a_place_in_the_source(source, target):
    route, traffic = translator(source, target), exchanges(source, 60) + failures(source)
    for exchange, kind in bodies(traffic):
        with case(exchange, kind):
            losses = translate(route, exchange, kind).losses
            check_paths_exist(kind, getattr(exchange, kind), losses)
            assert losses == sorted(losses)
    for exchange in streams(traffic):
        with case(exchange):
            losses = run_stream(route, exchange.chunks, model=exchange.model)[1]
            check_paths_exist("chunks", exchange.chunks, losses)
            kinds = [(loss.code, re.sub(r"\.\d+", "", loss.path)) for loss in losses]
            assert len(set(kinds)) == len(kinds)
