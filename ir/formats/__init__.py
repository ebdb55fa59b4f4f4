"""Finding formats: each folder here, and each `milena.formats` entry point of another package, is one."""

import importlib
import pkgutil
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

import msgspec

from milena.ir.exceptions import TranslationError
from milena.ir.format import Format
from milena.ir.http_api import HttpApi, PathFacts
from milena.ir.jsonio import decode_as
from milena.ir.model import Operation

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "milena.formats"
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@cache
def _folders() -> dict[str, str]:
    return {module.name.replace("_", "-"): module.name for module in pkgutil.iter_modules(__path__) if module.ispkg}


@cache
def _plug_ins() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points  # Slow to import, and most runs never get here.

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def format_names() -> list[str]:
    return sorted({*_folders(), *_plug_ins()})


@cache
def get_format(name: str) -> Format:
    if name in _folders():
        found = importlib.import_module(f"{__name__}.{_folders()[name]}").FORMAT
    elif name in _plug_ins():
        found = _plug_ins()[name].load()
    else:
        raise TranslationError(
            "unknown-format", f"unknown format {name[:40]!r}; use one of {', '.join(format_names())}"
        )
    if not isinstance(found, Format) or found.name != name:
        raise TranslationError("unknown-format", f"the entry point {name} must name a Format called {name}")
    return found


def find_api(
    path: str, operation: Operation = "chat", among: Iterable[str] | None = None
) -> tuple[str, HttpApi, PathFacts] | None:
    """The format whose API a URL's path belongs to, that API, and what the path says."""
    for name in format_names() if among is None else among:
        wire_format = get_format(name)
        for profile in (None, *wire_format.http_by_profile):
            for api in wire_format.apis_for(operation, profile):
                if facts := api.read_path(path):
                    return name, api, facts
    return None


def get_api(name: str, profile: str | None = None) -> HttpApi:
    api = get_format(name).http_for(profile)
    if api is None:
        raise TranslationError("invalid-option", f"no server speaks the format {name}")
    return api


def api_for_request(name: str, profile: str | None, operation: Operation, body: bytes) -> HttpApi:
    """Where a request is to be posted."""
    wire_format = get_format(name)
    wire_format.check_operation(operation, profile)
    usual, *others = wire_format.apis_for(operation, profile)
    members = decode_as(_decode_members, body, "invalid-json", "a JSON object", "request") if others else {}
    return next((api for api in others if api.body_member in members), usual)
