"""A store in a folder, which only its user can read. A write is on the disk before it returns."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from milena.topics.store.backends.base import THINGS, Entry, partial_beside, pieces_of

_DEPTH_OF_KINDS = 3  # v1/CALLER/KIND


class Folder:
    def __init__(self, root: str) -> None:
        self._root = Path(root).absolute()

    def prepare(self) -> None:
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        (self._root / THINGS).mkdir(0o700, exist_ok=True)

    def stat(self, path: str) -> Entry:
        return _entry(path, os.stat(self._root / path))

    def read(self, path: str, start: int) -> tuple[Entry, Iterator[bytes]]:
        file = open(self._root / path, "rb")  # noqa: SIM115  # `pieces_of` closes it.
        file.seek(start)
        return _entry(path, os.fstat(file.fileno())), pieces_of(file)

    def write(self, path: str, content: bytes | BinaryIO) -> None:
        self._publish(path, content, os.replace)

    def create(self, path: str, content: bytes) -> None:
        self._publish(path, content, os.link)

    def _publish(self, path: str, content: bytes | BinaryIO, give_name: Callable[[Path, Path], None]) -> None:
        target, partial = self._root / path, self._root / partial_beside(path)
        self._make_folder(target.parent)
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.writelines(pieces_of(content))
                file.flush()
                os.fsync(file.fileno())
            give_name(partial, target)
        finally:
            with suppress(OSError):
                partial.unlink()
        _sync(target.parent)

    def delete(self, paths: list[str]) -> None:
        for path in paths:
            (self._root / path).unlink(missing_ok=True)
        for folder in {Path(path).parent for path in paths}:
            _sync(self._root / folder)
            if len(folder.parts) > _DEPTH_OF_KINDS:  # There is one for each batch, so they would pile up.
                with suppress(OSError):
                    (self._root / folder).rmdir()

    def walk(self, folder: str) -> Iterator[Entry]:
        with os.scandir(self._root / folder) as children:
            for child in children:
                with suppress(FileNotFoundError):  # Another gateway has just deleted it.
                    if child.is_dir(follow_symlinks=False):
                        yield from self.walk(f"{folder}/{child.name}")
                    else:
                        yield _entry(f"{folder}/{child.name}", child.stat(follow_symlinks=False))

    def folders(self, folder: str) -> list[str]:
        return [child.name for child in (self._root / folder).iterdir() if child.is_dir()]

    def spool(self) -> BinaryIO:
        return tempfile.TemporaryFile(dir=self._root / THINGS)  # /tmp may be in memory.

    def _make_folder(self, folder: Path) -> None:
        """Never the top ones, which would begin a second store where the first is no longer mounted."""
        if folder not in (self._root, self._root / THINGS) and not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(0o700, exist_ok=True)
            _sync(folder.parent)


def _entry(path: str, status: os.stat_result) -> Entry:
    return Entry(path, status.st_size, status.st_mtime)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
