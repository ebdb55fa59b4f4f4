"""Gemini takes every name in camel case and in snake case, and one object in place of a list of one.

So that the readers need know only one spelling, a body is first renamed to camel case. The names that changed are kept
by their paths, for the writer and for the paths of losses. Arguments, results and schemas hold the user's own names,
and are never looked into.
"""

import re
from functools import lru_cache
from typing import Any, Final

from milena.ir.model import Json, Node
from milena.ir.wire.reading import spell, take_objects
from milena.ir.wire.writing import spelled

_USERS_OWN: Final = frozenset(
    {
        *("args", "response", "labels", "headers"),
        *("parameters", "parametersJsonSchema", "responseSchema", "responseJsonSchema", "schema", "jsonSchema"),
    }
)
_is_snake_case = re.compile(r"[a-z]{1,40}(_[a-z]{1,40}){1,8}").fullmatch


@lru_cache(maxsize=256)
def _camel_case(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(map(str.capitalize, others))


def to_camel_case(body: Json, path: str) -> dict[str, str] | None:
    """Rename in place, and return what `to_source_case` needs to undo it."""
    if not _has_underscores(body):
        return None
    respelled: dict[str, str] = {}
    _rename(body, path, respelled)
    return respelled or None


def _has_underscores(value: Any) -> bool:
    """Google's own bodies have none in their names, and looking is far cheaper than spelling out every path."""
    if type(value) is list:
        return any(_has_underscores(item) for item in value)
    if type(value) is dict:
        members: Json = value
        for name, member in members.items():
            if "_" in name or (type(member) is not str and name not in _USERS_OWN and _has_underscores(member)):
                return True
    return False


def _rename(value: Any, path: str, respelled: dict[str, str]) -> None:
    if type(value) is list:
        for index, item in enumerate(value):
            _rename(item, f"{path}.{index}", respelled)
    elif type(value) is dict:
        for given, member in list(value.items()):
            name = given
            if "_" in given and _is_snake_case(given) and _camel_case(given) not in value:
                name = _camel_case(given)
                value[name], respelled[f"{path}.{name}"] = value.pop(given), given
            if type(member) is not str and name not in _USERS_OWN:
                _rename(member, f"{path}.{name}", respelled)


def to_source_case(value: Any, path: str, respelled: dict[str, str]) -> Any:
    if type(value) is list:
        return [to_source_case(item, f"{path}.{index}", respelled) for index, item in enumerate(value)]
    if type(value) is not dict:
        return value
    return {
        respelled.get(f"{path}.{name}", name): (
            member if name in _USERS_OWN else to_source_case(member, f"{path}.{name}", respelled)
        )
        for name, member in value.items()
    }


def take_listed(members: Json, key: str, path: str, holder: Node) -> list[tuple[Json, str]]:
    if type(members.get(key)) is dict and members[key]:
        spell(holder, f"{key}_form", "one")
        return [(members.pop(key), f"{path}.{key}")]
    return take_objects(members, key, path)


def put_listed(out: Json, key: str, items: list[Json], holder: Node, own: bool) -> None:
    if items:
        out[key] = items[0] if len(items) == 1 and spelled(holder, f"{key}_form", own) else items
