"""A store on any other file system of fsspec's, such as HDFS or SFTP. A write is as whole as a move is there."""

import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

import fsspec  # type: ignore[import-untyped]

from milena.topics.exceptions import SetupError
from milena.topics.store.backends.base import THINGS, Entry, partial_beside, pieces_of
from milena.topics.store.exceptions import Unsupported


class OtherFileSystem:
    def __init__(self, url: str) -> None:
        try:
            self._files, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except Exception as error:  # Each package has its own classes. fsspec's ImportError names the one to install.
            raise SetupError(f"store.url: {error}") from None
        self._root = root.rstrip("/") + "/"

    def prepare(self) -> None:
        self._files.makedirs(self._root + THINGS, exist_ok=True)

    def stat(self, path: str) -> Entry:
        return Entry(path, self._files.size(self._root + path), self._files.modified(self._root + path).timestamp())

    def read(self, path: str, start: int) -> tuple[Entry, Iterator[bytes]]:
        entry, file = self.stat(path), self._files.open(self._root + path, "rb")
        file.seek(start)
        return entry, pieces_of(file)

    def write(self, path: str, content: bytes | BinaryIO) -> None:
        partial = self._root + partial_beside(path)
        self._files.makedirs(posixpath.dirname(partial), exist_ok=True)
        with self._files.open(partial, "wb") as file:
            for piece in pieces_of(content):
                file.write(piece)
        self._files.mv(partial, self._root + path)

    def create(self, path: str, content: bytes) -> None:
        """fsspec has no write that is both whole and exclusive, so two processes at once would both succeed."""
        raise Unsupported("An Idempotency-Key needs a store with conditional writes: a folder or a bucket.")

    def delete(self, paths: list[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                self._files.rm_file(self._root + path)

    def walk(self, folder: str) -> Iterator[Entry]:
        for path in self._files.find(self._root + folder):
            with suppress(FileNotFoundError):
                yield self.stat(path.removeprefix(self._root))

    def folders(self, folder: str) -> list[str]:
        children = self._files.ls(self._root + folder, detail=True)
        return [posixpath.basename(each["name"].rstrip("/")) for each in children if each["type"] == "directory"]

    def spool(self) -> BinaryIO:
        return tempfile.TemporaryFile()
