"""However untidy a history is, its translation obeys the provider's rules and still says the same."""

import json
import random

from tests.properties.running import case, every_route, places, translator
from tests.properties.traffic import Exchange, plots
from tests.properties.traffic.requests import REQUEST_WRITERS
from tests.support.provider import WIRES, rules
from tests.support.provider.talk import Call, Image, Result, Text, Thought


def parts_of(prompt, kind):
    return [part for turn in prompt.turns for part in turn.all(kind)]


def holds(text, piece):
    """A result that was an object arrives as its JSON."""
    return any(form in text for form in (piece, *(json.dumps(piece, ensure_ascii=x)[1:-1] for x in (False, True))))


@every_route
def test_a_translated_request_is_accepted_and_whole(source, target):
    wire = WIRES[target]
    for seed in range(150):
        rng = random.Random(f"{source}/{seed}")
        sent = plots.prompt(rng, WIRES[source])
        request = REQUEST_WRITERS[source](sent, rng)
        with case(Exchange(f"seed {seed}", source)):
            result = translator(source, target).request(request, model=sent.model)
            body = json.loads(result.data)
            received = wire.read_request(body, result.model, result.stream)
            rules.check_names(wire, received)
            rules.pair(received)

            assert len(received.tools) == len(sent.tools) or b'"none"' in json.dumps(request).encode()
            assert [x.arguments for x in parts_of(received, Call)] == [x.arguments for x in parts_of(sent, Call)]
            strings = "".join(value for _, value in places(body) if isinstance(value, str))
            assert all(holds(strings, part.text) for part in parts_of(sent, Text) + parts_of(sent, Result))
            assert all(image.data in strings for image in parts_of(sent, Image)) and sent.system in strings

            signatures = {thought.signature for thought in parts_of(sent, Thought) if thought.signature}
            arrived = {signature for signature in signatures if signature in strings}
            if wire.ISSUER != WIRES[source].ISSUER:
                assert not arrived
            else:
                assert arrived >= {x.signature for x in parts_of(sent, Thought) if x.text and x.signature}
