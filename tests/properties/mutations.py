"""Small random changes to JSON: the wrong type, a missing member, another part's value, or damaged bytes."""

import json

from tests.properties.running import places, replaced
from tests.properties.traffic.plots import SECRET

_STRANGERS = [
    *(None, True, False, 0, 1, -1, 7, 2**31, 2**64, -(2**64), 10**400, 0.5, -0.5, 1e308),
    *(
        "",
        " ",
        SECRET,
        f"{SECRET}/{SECRET}",
        f"data:{SECRET}",
        f"data:;base64,{SECRET}",
        f"https://[{SECRET}",
        "²",
        "-1",
    ),
    *("{", "{}", "[]", "null", f'{{"{SECRET}":', "bWlsZW5h", "bWlsZW5hOjE6", f"{SECRET}__thought__", "\x00", "x" * 300),
    *([], [None], [SECRET], [[]], [{}], [0], {}, {"type": SECRET}, {"type": []}, {"type": {}}, {"text": 0}),
]
_LITERALS = [b"1e999", b"-0", b"1.50", b"1E2", b"NaN", b'"\\ud800"', b'"\xff"', b"9" * 5000, b"[" * 3000 + b"]" * 3000]
_LITERAL_HERE = "a literal goes here"


def mutate(rng, value, donors):
    """`donors` are values from similar bodies, so that many mutants are nearly right."""
    path, node = rng.choice(list(places(value)))
    way = rng.randrange(7)
    if way == 0 and isinstance(node, dict) and node:
        gone = rng.choice(list(node))
        return replaced(value, path, {name: inner for name, inner in node.items() if name != gone})
    if way <= 1 and isinstance(node, list) and node:
        return replaced(value, path, rng.choices(node, k=rng.randrange(len(node) + 2)))
    donor_path, donor = rng.choice(donors)
    if way <= 2 and isinstance(node, dict) and donor_path and isinstance(donor_path[-1], str):
        return replaced(value, path, node | {donor_path[-1]: rng.choice([donor, rng.choice(_STRANGERS)])})
    if way == 3:
        namesakes = [donor for place, donor in rng.sample(donors, min(len(donors), 200)) if place[-1:] == path[-1:]]
        return replaced(value, path, rng.choice(namesakes or [donor]))
    return replaced(value, path, _LITERAL_HERE if rng.random() < 0.1 else rng.choice(_STRANGERS))


def encode(rng, value):
    """As bytes, now and then with what no JSON library would write."""
    if value == "[DONE]":
        return b"[DONE]"
    data = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
    return data.replace(json.dumps(_LITERAL_HERE).encode(), rng.choice(_LITERALS))


def damage(rng, data):
    place = rng.randrange(len(data) + 1)
    return data[:place] + rng.choice([b"", rng.randbytes(1) + data[place + 1 :], data[place + rng.randrange(9) :]])


def mutant(rng, value, donors):
    for _ in range(rng.choice([1, 1, 2, 4])):
        value = mutate(rng, value, donors)
    data = encode(rng, value)
    return damage(rng, data) if rng.random() < 0.04 else data
