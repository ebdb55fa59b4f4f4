"""What every piece of the IR knows about the JSON that it was read from."""

from typing import Any, TypeAlias

from msgspec import Struct, field

Json: TypeAlias = dict[str, Any]


class Node(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    path: str = ""
    """Where the source held this. Empty for what Milena or a user made."""
    rest: Json | None = None
    """The members that the reader did not take. The same format's writer puts them back; for others they are losses."""
    spelling: dict[str, str] | None = None
    """Which of several equal forms the source used. Under a field's name stands the member that held the field."""
    absent: list[str] | None = None
    """Members that the format's writer would add and that the source left out."""


class Document(Node, kw_only=True):
    """A whole request, response or error."""

    format: str = ""
    """The format that every path, remainder and spelling below belongs to."""
    stripped: bool = False
    """The remainders were dropped on purpose, so even this format's writer starts afresh."""
    respelled: dict[str, str] | None = None
    """For formats with two spellings of each name: path in the usual spelling -> the name that the source used."""


class Cache(Node):
    """A request to cache the prompt up to here."""

    ttl: str | None = None


class Block(Node, kw_only=True):
    """A part or a tool: something that a cache marker can follow."""

    cache: Cache | None = None


class Raw(Block, tag="raw"):
    """Content or a tool that only its own format understands."""

    format: str
    data: Json
    code: str = field(default_factory=lambda: "provider-content")
    """The loss that it becomes in any other format. It is always written: msgspec knows a default only by identity."""
