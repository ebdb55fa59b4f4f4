"""Settings that are one member each: a table reads and writes them."""

from collections.abc import Callable
from typing import Any, Final, TypeAlias, cast, get_origin, get_type_hints

from milena.ir.model import Json, Request, Settings
from milena.ir.wire.reading import leave, take, take_filled, take_number, take_strings
from milena.ir.wire.writing import put

_Take: TypeAlias = Callable[[Json, str, str], Any]
_Tree: TypeAlias = "dict[str, tuple[str, str, _Take] | _Tree]"
_TYPES: Final = get_type_hints(Settings)


def _taker(name: str) -> _Take:
    kind = _TYPES[name]
    if kind == int | float:
        return take_number
    if kind == list[str]:
        return take_strings
    if get_origin(kind) is dict:
        return lambda source, key, path: take_filled(source, key, dict, path)
    return lambda source, key, path: take(source, key, kind, path)


class SettingsTable:
    """From a member's dotted path to the IR's name for it. Of several paths for one name, the first is written."""

    def __init__(self, members: dict[str, str]) -> None:
        self._members = members
        self._usual = {name: member for member, name in reversed(members.items())}
        self.names = frozenset(self._usual)
        steps = [step for member in members for step in member.split(".")]
        self._ranks = {step: steps.index(step) for step in steps}
        self._tree: _Tree = {}
        for member, name in members.items():
            put(self._tree, member, (name, member, _taker(name)))

    def read(self, body: Json, request: Request) -> None:
        """Take the settings, and note in the request's spelling where each stood."""
        if request.spelling is None:
            request.spelling = {}
        self._read(body, self._tree, "request", cast(Json, request.settings), request.spelling)

    def _read(self, source: Json, tree: _Tree, path: str, settings: Json, spelling: dict[str, str]) -> None:
        keys = [key for key in source if key in tree]
        if len(keys) > 1:
            keys.sort(key=self._ranks.__getitem__)  # Of two members for one setting, the usual one is taken.
        for key in keys:
            entry = tree[key]
            if isinstance(entry, dict):
                if type(source[key]) is dict and (inner := take_filled(source, key, dict, path)):
                    self._read(inner, entry, f"{path}.{key}", settings, spelling)
                    leave(source, key, inner)
            elif entry[0] not in settings and (value := entry[2](source, key, path)) is not None:
                settings[entry[0]], spelling[entry[0]] = value, entry[1]

    def write(self, request: Request, own: bool, out: Json) -> None:
        spelling = request.spelling if own else None
        for name, value in request.settings.items():
            member = spelling.get(name) if spelling else None
            if member not in self._members:
                member = self._usual.get(name)
            if member is None:
                continue
            if "." in member:
                put(out, member, value)
            else:
                out[member] = value
