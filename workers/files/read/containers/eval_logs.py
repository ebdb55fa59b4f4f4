"""Inspect AI's `.eval`, a zip archive with a member for each sample. A record's line is its sample's number."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

from milena.ir import MAX_BODY_BYTES
from milena.workers.exchanges.exceptions import Rejected
from milena.workers.files.read.containers.json_values import TOO_LARGE
from milena.workers.files.records import FileRecord

MAGIC = b"PK\x03\x04"

_HEADERS = ("header.json", "_journal/start.json")  # The first is written only when the evaluation ends.
_COMPRESSIONS = (0, 8, 93)  # none, deflate and zstd. A step of bzip2 could unpack to gigabytes.
_STEP_BYTES = 4096


def eval_records(data: IO[bytes], is_stored: bool) -> Iterator[FileRecord]:
    """`is_stored` says that these are a file's own bytes, which were not unpacked."""
    if sys.version_info >= (3, 14):
        import zipfile
    else:
        from backports.zstd import zipfile  # Newer logs are compressed with zstd.

    with ExitStack() as stack:
        if not (is_stored and data.seekable()):  # the archive's index is at its end
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(data, copy)
            data = copy
        try:
            archive = stack.enter_context(zipfile.ZipFile(data))
        except zipfile.BadZipFile:
            raise Rejected("unreadable-file", "this is a zip archive that is cut or damaged") from None
        names = dict.fromkeys(archive.namelist())  # A sample that was run again is there twice, and the last counts.
        if names.keys().isdisjoint(_HEADERS):
            cause = "this is a zip archive or an Excel workbook; unpack it, or save it as CSV"
            raise Rejected("unreadable-file", cause)
        samples = (name for name in names if name.startswith("samples/") and name.endswith(".json"))
        for number, name in enumerate(samples, 1):
            yield _sample(archive, name, number)


def _sample(archive: Any, name: str, number: int) -> FileRecord:
    """zipfile gives no more than a member's stated size, but only after it has unpacked all that it has read."""
    stated = archive.getinfo(name)
    if stated.file_size > MAX_BODY_BYTES:
        return FileRecord("", number, fault=TOO_LARGE)
    if stated.compress_type not in _COMPRESSIONS:
        return FileRecord("", number, fault=("invalid-encoding", "this sample is not compressed as Inspect does it"))
    try:
        with archive.open(name) as member:
            sample = b"".join(iter(partial(member.read1, _STEP_BYTES), b""))
    except Exception:  # each decompressor has an error class of its own
        return FileRecord("", number, fault=("invalid-encoding", "this sample is damaged in the archive"))
    return FileRecord(sample.decode(errors="surrogateescape"), number)
