"""The fast path is only a short cut: with it and without it, a stream gives the same bytes, losses and refusals."""

import random

from milena.ir import TranslationError
from tests.properties.mutations import encode, mutate
from tests.properties.running import case, every_pair, places, replaced, streams, translator
from tests.properties.traffic import exchanges, failures


def steps_of(route, chunks):
    stream, steps = route.stream(), []
    try:
        for chunk in chunks:
            steps.append(stream.feed(chunk))
        steps.append(stream.end())
    except TranslationError as refusal:
        steps += [str(refusal), stream.abort("Refused.")]
    return steps


def with_a_neighbours_member(rng, chunks, members):
    """One object takes on a member from another at the same depth, so that the chunk stays nearly ordinary."""
    path, node = rng.choice([(path, node) for path, node in places(chunks) if isinstance(node, dict)])
    donors = [(place[-1], value) for place, value in members if len(place) == len(path) + 1]
    name, value = rng.choice(donors or [("id", "other")])
    return replaced(chunks, path, node | {str(name): value})


@every_pair
def test_both_paths_agree(source, target):
    rng, traffic = random.Random(source + target), streams(exchanges(source, 30) + failures(source))
    members = [place for exchange in traffic[:20] for place in places(exchange.chunks)]
    fast, full = translator(source, target), translator(source, target, fast_path=False)
    for exchange in traffic:
        variants = [exchange.chunks, mutate(rng, exchange.chunks, members)]
        variants += [with_a_neighbours_member(rng, exchange.chunks, members) for _ in range(4)]
        for variant in variants:
            chunks = [encode(rng, chunk) for chunk in (variant if isinstance(variant, list) else [variant])]
            with case(exchange, chunks):
                assert steps_of(fast, chunks) == steps_of(full, chunks)
