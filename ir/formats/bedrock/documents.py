"""Bedrock's conditions on documents: a name of letters that no other has, some text in the same turn, and no cache
point right after one that is no PDF."""

import re
from typing import Final

from milena.ir.losses.report import Report
from milena.ir.model import Cache, Media, Message, Part, Text, ToolResult

_NOT_IN_NAMES: Final = re.compile(r"[^A-Za-z0-9()\[\]-]+")
_MAX_NAME_LENGTH: Final = 180
_NO_CACHE_POINT: Final = "No cache point can follow this document. It moves to the turn's next block, if there is one."
_SEE_DOCUMENT: Final = "See the attached document."


def fit_documents(turns: list[Message], report: Report) -> None:
    taken: set[str] = set()
    for turn in turns:
        for part in turn.parts:
            for media in part.parts if type(part) is ToolResult else (part,):
                if type(media) is Media and media.kind == "file":
                    _give_name(media, taken, report)
        first = next((part for part in turn.parts if type(part) is Media and part.kind == "file"), None)
        if first and not any(type(part) is Text for part in turn.parts):
            report.add("media-reshaped", first.path, "A document needs text beside it.", "synthesized")
            turn.parts.append(Text(_SEE_DOCUMENT))
        if first:
            _move_cache_points(turn.parts, report)


def _move_cache_points(parts: list[Part], report: Report) -> None:
    """A cache point moves to the next block that can have one, so the document is still cached."""
    moving: Cache | None = None
    for part in parts:
        if type(part) is not Media or part.kind != "file" or part.media_type == "application/pdf":
            part.cache, moving = part.cache or moving, None
        elif part.cache:
            report.add("cache-control", part.cache.path or part.path, _NO_CACHE_POINT, "approximated")
            moving, part.cache = part.cache, None


def _give_name(document: Media, taken: set[str], report: Report) -> None:
    name = _NOT_IN_NAMES.sub(" ", (document.filename or "")[:_MAX_NAME_LENGTH]).strip() or "document"
    while name in taken:
        name = f"{name} ({len(taken) + 1})"
    taken.add(name)
    if document.filename and name != document.filename:
        report.add("media-detail", report.place(document, "filename"), "The name was made legal and unique.", "renamed")
    document.filename = name
