"""Finding the input files and opening them as text."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from xopen import xopen

from milena.workers.files.exceptions import JobError, Rejected

STANDARD_INPUT = "-"

_LOG_NAME = re.compile(r"\.(jsonl?|ndjson|z?har|sse|log|txt|out)(\.\d+)?$|\.(gz|zst|bz2|xz)$", re.IGNORECASE)
# Files that lie among logs and hold no records of their own: a Bedrock job's manifest, the large bodies that a
# Bedrock log points to, and what Milena writes beside a batch.
_COMPANION = re.compile(r"(^|/)(manifest\.json\.out|data/[^/]+_(input|output)\.json\.gz|.*\.(side|missing)\.jsonl)$")
_GZIP = b"\x1f\x8b"
_OTHER_FILES = {b"PK\x03\x04": "a zip archive; unpack it", b"PAR1": "a Parquet file; export it as JSON Lines"}


@dataclass(frozen=True)
class Inputs:
    """What to read, and what the files cannot say for themselves."""

    paths: tuple[str, ...] = (STANDARD_INPUT,)
    format: str | None = None
    fields: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None


@dataclass(frozen=True)
class Listing:
    files: list[str]
    ignored: list[str]


def list_files(paths: tuple[str, ...]) -> Listing:
    """A named file is always read. A folder gives its logs, sorted, at any depth."""
    listing = Listing([], [])
    for path in paths:
        if path == STANDARD_INPUT or not os.path.isdir(path):
            listing.files.append(path)
            continue
        before = len(listing.files)
        for file in _walk(Path(path), frozenset()):
            is_log = file.is_file() and _LOG_NAME.search(file.name) and not _COMPANION.search(file.as_posix())
            (listing.files if is_log else listing.ignored).append(str(file))
        if len(listing.files) == before:
            raise JobError(f"{path} holds no log files (.jsonl, .json, .har, .sse, .gz and the like); name the files")
    return listing


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in ancestors:
        return
    for entry in sorted(entry for entry in folder.iterdir() if not entry.name.startswith(".")):
        if entry.is_dir():
            yield from _walk(entry, ancestors | {folder.resolve()})
        else:
            yield entry


@contextmanager
def open_stored(path: str) -> Iterator[BinaryIO]:
    """The file's bytes as stored. It is opened by descriptor so that content, not a name, decides the compression."""
    if path == STANDARD_INPUT:
        yield sys.stdin.buffer
        return
    with open(path, "rb") as named, open(named.fileno(), "rb", closefd=False) as nameless:
        yield nameless


def as_text_stream(stored: BinaryIO, path: str, encoding: str | None) -> IO[str]:
    """Decompressed and decoded, with every line end as a line feed.

    Bytes that do not decode survive as surrogates, so they cost one record and reach the rejects file intact.
    """
    data = _with_peek(_unpacked(_with_peek(stored), path))
    head = data.peek(4)[:4]
    if head in _OTHER_FILES:
        raise Rejected("unreadable-file", f"this is {_OTHER_FILES[head]}")
    return io.TextIOWrapper(data, encoding or json.detect_encoding(head), errors="surrogateescape")


def _unpacked(stored: "io.BufferedReader[Any]", path: str) -> Any:
    if path.lower().endswith(".zhar"):
        return _Inflated(stored)
    if stored.peek(2).startswith(_GZIP):
        return gzip.open(stored)  # xopen's faster reader drops the last records of a file that was cut
    return xopen(stored, "rb", threads=0)


def _with_peek(stream: Any) -> "io.BufferedReader[Any]":
    return cast("io.BufferedReader[Any]", stream if hasattr(stream, "peek") else io.BufferedReader(stream))


class _Inflated(io.RawIOBase):
    """A bare zlib stream, which is how mitmproxy compresses a HAR."""

    def __init__(self, stored: BinaryIO) -> None:
        self._stored = stored
        self._inflater = zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._inflater.eof:
            packed = self._inflater.unconsumed_tail or self._stored.read(io.DEFAULT_BUFFER_SIZE)
            if data := self._inflater.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
            if not packed:
                raise EOFError("the compressed data ends early")
        return 0
