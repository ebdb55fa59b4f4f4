"""Ways to put an exchange through Milena, and to find places in one."""

import json
from contextlib import contextmanager
from functools import cache
from itertools import permutations

import pytest

from milena.ir import Translator
from tests.support.provider import WIRES

every_format = pytest.mark.parametrize("source", WIRES)
every_route = pytest.mark.parametrize(("source", "target"), list(permutations(WIRES, 2)))
every_pair = pytest.mark.parametrize(("source", "target"), [(a, b) for a in WIRES for b in (*WIRES, "ir")])


@cache
def translator(source, target, **options):
    """Between providers it names a model of the target's. The IR and the source's own format keep the caller's."""
    if target != source and "ir" not in (source, target):
        options = {"model": WIRES[target].MODEL} | options
    return Translator(source, target, allow_loss="all", **options)


def translate(route, exchange, kind, body=None):
    """`kind` is `request` or `response`."""
    body = getattr(exchange, kind) if body is None else body
    if kind == "request":
        return route.request(body, model=exchange.model)
    if exchange.status >= 400:
        return route.error(body, status=exchange.status)
    return route.response(body, model=exchange.model)


def run_stream(route, chunks, **options):
    """The target's chunks as bytes, the losses, and the outcome."""
    stream = route.stream(**options)
    steps = [*map(stream.feed, chunks), stream.end()]
    return [data for step in steps for data in step.data], [x for step in steps for x in step.losses], stream.outcome


def parsed(chunks):
    return ["[DONE]" if data == b"[DONE]" else json.loads(data) for data in chunks]


def bodies(exchanges):
    return [(x, kind) for x in exchanges for kind in ("request", "response") if getattr(x, kind) is not None]


def streams(exchanges):
    return [exchange for exchange in exchanges if exchange.chunks]


def places(value, path=()):
    """Every value within a JSON value, with its path."""
    yield path, value
    if isinstance(value, dict | list):
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(inner, (*path, step))


def replaced(value, path, new):
    """A copy with another value at the path. What is off the path is shared."""
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new) if path[1:] else new
    return copy


def dotted(*path):
    return ".".join(map(str, path))


@contextmanager
def case(exchange, *details):
    """Names the exchange in a failure."""
    try:
        yield
    except Exception as error:
        error.add_note(" ".join(map(str, (f"{exchange.format} {exchange.id!r}", *details))))
        raise
