"""Parquet. A record's line is its row's number."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import IO, Any

from milena.workers.exchanges.rebuild.padding import Padding, without_padding
from milena.workers.files.exceptions import require
from milena.workers.files.read.containers.tables import row_text
from milena.workers.files.records import FileRecord

MAGIC = b"PAR1"

_OWN_TIME = re.compile(r"[0-9-]{10} [0-9:]{8}\.[0-9]{6}Z")
_ROWS_AT_ONCE = 1  # Nothing says beforehand how large a row is, and more would save little time.
_READ_BUFFER_BYTES = 1 << 20  # without one, pyarrow reads a row group's whole column at once


def parquet_records(data: IO[bytes], is_stored: bool) -> Iterator[FileRecord]:
    """`is_stored` says that these are a file's own bytes, which were not unpacked."""
    arrow, parquet = require("pyarrow", "parquet", "reading Parquet"), require("pyarrow.parquet", "parquet", "reading")
    with ExitStack() as stack:
        if not (is_stored and data.seekable()):  # the file's index is at its end
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(data, copy)
            data = copy
        number = 0
        try:
            file = parquet.ParquetFile(data, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False)
            for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                for row in _with_times_as_text(arrow, batch).to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    yield _record(row, number)
        except (arrow.ArrowException, OSError, KeyError, ValueError) as error:
            cause = f"the Parquet file is cut or damaged from this row on ({type(error).__name__})"
            yield FileRecord("", number + 1, fault=("unreadable-file", cause))


def _with_times_as_text(arrow: Any, batch: Any) -> Any:
    """Python's own times cannot hold nanoseconds."""
    if not any(map(arrow.types.is_timestamp, batch.schema.types)):
        return batch
    columns = [each.cast(arrow.string()) if arrow.types.is_timestamp(each.type) else each for each in batch.columns]
    return arrow.RecordBatch.from_arrays(columns, names=batch.schema.names)


def _record(row: dict[str, Any], number: int) -> FileRecord:
    row.pop("__index_level_0__", None)  # pandas' index
    if isinstance(row.get("time"), str) and _OWN_TIME.fullmatch(row["time"]):  # back in the exchange log's spelling
        row["time"] = row["time"].replace(" ", "T")
    for name, cell in row.items():
        if isinstance(cell, bytes):  # some writers do not mark their text columns as text
            with suppress(UnicodeDecodeError):
                row[name] = cell.decode()
    plain, losses = without_padding(row, Padding.SURE)
    return FileRecord(row_text(plain), number, losses=tuple(losses))
