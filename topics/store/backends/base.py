"""What each backend does. Its methods block, take paths within the store, and cache nothing."""

import secrets
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, Protocol

THINGS = "v1"  # The folder that holds the callers' folders.
PIECE_BYTES = 1024 * 1024
PARTIAL = ".partial-"


class Entry(NamedTuple):
    path: str
    size: int
    written: float  # Unix time, by the store's clock.


class Backend(Protocol):
    """A path that is not there raises FileNotFoundError."""

    def prepare(self) -> None:
        """Makes the store's top folders, if it has any."""

    def stat(self, path: str) -> Entry: ...

    def read(self, path: str, start: int) -> tuple[Entry, Iterator[bytes]]: ...

    def write(self, path: str, content: bytes | BinaryIO) -> None:
        """A reader finds the old content or the new, and never a part."""

    def create(self, path: str, content: bytes) -> None:
        """As `write`, but raises FileExistsError if the path is there. Of several at once, only one succeeds."""

    def delete(self, paths: list[str]) -> None:
        """What is not there is no error."""

    def walk(self, folder: str) -> Iterator[Entry]:
        """The files at any depth, in any order."""

    def folders(self, folder: str) -> list[str]:
        """The names of those directly in it."""

    def spool(self) -> BinaryIO:
        """A file with no name, in which a large thing is gathered."""


def partial_beside(path: str) -> str:
    return f"{path[: path.rfind('/') + 1]}{PARTIAL}{secrets.token_hex(8)}"


def pieces_of(content: bytes | BinaryIO) -> Iterator[bytes]:
    """It closes a file at its end, or when it is dropped."""
    if isinstance(content, bytes):
        yield content
        return
    with content:
        while piece := content.read(PIECE_BYTES):
            yield piece
