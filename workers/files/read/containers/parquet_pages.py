"""Reads a Parquet column of long texts without holding its pages in memory.

pyarrow puts up to 1,024 rows in a page however large they are, and reading a page takes it twice the page's size. Here
a page is unpacked into a temporary file, and its values are read from there one at a time. Only what writers do by
default is known: a column that is not nested, with plain values or a dictionary. pyarrow reads all others.

    column chunk   [dictionary page] data page...
    page           a header in Thrift's compact form, then the packed bytes
    data page      which rows are null, then the other rows' values or their indexes into the dictionary
    value          four bytes of length, then the bytes
"""

import io
import mmap
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from itertools import repeat
from typing import IO, Any, NamedTuple

import cramjam

from milena.workers.files.read.containers.thrift import read_exactly, read_struct, read_varint

LARGE_CHUNK_BYTES, LONG_VALUE_BYTES = 64 << 20, 4096

_STEP_BYTES = 1 << 20
# The numbers of parquet.thrift: codecs, fields of a page's header, and encodings.
_UNCOMPRESSED = 0
_UNPACKERS: dict[int, Any] = {
    _UNCOMPRESSED: None,
    1: cramjam.snappy.decompress_raw_into,
    2: cramjam.gzip.decompress_into,
    4: cramjam.brotli.decompress_into,
    6: cramjam.zstd.decompress_into,
}
_SIZE, _PACKED_SIZE, _DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 2, 3, 5, 7, 8
_PLAIN, _RLE, _BIT_PACKED, _INDEXES = 0, 3, 4, (2, 8)
_ENCODINGS = {_PLAIN, _RLE, _BIT_PACKED, *_INDEXES}
_LARGEST_PAGE_BYTES = 2**31 - 1


class Chunk(NamedTuple):
    """One column of one row group."""

    encodings: list[int]
    codec: int
    values: int
    size: int  # unpacked
    offset: int


def long_text_columns(file: Any, data: IO[bytes]) -> dict[str, tuple[Any, list[Chunk]]]:
    """By name, those columns of a ParquetFile that `column_cells` should read, each with its chunks."""
    found: dict[str, tuple[Any, list[Chunk]]] = {}
    if all(file.metadata.row_group(group).total_byte_size <= LARGE_CHUNK_BYTES for group in range(file.num_row_groups)):
        return found
    row_groups = _row_groups(data)
    for position, column in enumerate(file.schema):
        is_flat = column.path == column.name and not column.max_repetition_level
        is_text = column.physical_type == "BYTE_ARRAY" and column.logical_type.type in ("STRING", "JSON", "NONE")
        chunks = [group[position] for group in row_groups] if is_flat and is_text else []
        is_known = all(each.codec in _UNPACKERS and _ENCODINGS.issuperset(each.encodings) for each in chunks)
        if is_known and any(each.size > max(LARGE_CHUNK_BYTES, LONG_VALUE_BYTES * each.values) for each in chunks):
            found[column.name] = column, chunks
    return found


def column_cells(data: IO[bytes], column: Any, chunks: list[Chunk]) -> Iterator[str | bytes | None]:
    """Raises ValueError, LookupError or TypeError if the column is damaged."""
    is_text = column.logical_type.type != "NONE"
    for chunk in chunks:
        for cell in _chunk_cells(data, chunk, may_be_null=bool(column.max_definition_level)):
            yield cell.decode() if is_text and cell is not None else cell


def _row_groups(data: IO[bytes]) -> list[list[Chunk]]:
    """From the footer. Asked for a chunk's facts, pyarrow aborts the whole process if they are damaged."""
    length_at = data.seek(-8, io.SEEK_END)
    data.seek(length_at - int.from_bytes(read_exactly(data, 4), "little"))
    return [[_chunk(column[3]) for column in group[1]] for group in read_struct(data)[4]]


def _chunk(facts: dict[int, Any]) -> Chunk:
    has_dictionary = 11 in facts and facts[11]
    return Chunk(facts[2], facts[4], facts[5], facts[6], facts[11 if has_dictionary else 9])


def _chunk_cells(data: IO[bytes], chunk: Chunk, may_be_null: bool) -> Iterator[bytes | None]:
    offset, left = chunk.offset, chunk.values
    with tempfile.TemporaryFile() as dictionary, tempfile.TemporaryFile() as page:
        starts: list[int] = []
        while left > 0:
            data.seek(offset)  # pyarrow reads the other columns through the same file.
            header = read_struct(data)
            size, packed_size, codec = header[_SIZE], header[_PACKED_SIZE], chunk.codec
            if size > min(chunk.size, _LARGEST_PAGE_BYTES):  # or that much of the disk would be filled for it
                raise ValueError("not a page of this column")
            offset = data.tell() + packed_size
            if _DICTIONARY_PAGE in header:
                _unpack(data, packed_size, size, codec, dictionary)
                starts = [_skip_value(dictionary) for _ in range(header[_DICTIONARY_PAGE][1])]
                continue
            if facts := header.get(_DATA_PAGE_V2):  # Its nulls come before the packed bytes.
                rows, encoding, nulls = facts[1], facts[4], read_exactly(data, facts[5])
                codec = codec if facts.get(7, True) else _UNCOMPRESSED
                _unpack(data, packed_size - len(nulls), size - len(nulls), codec, page)
            else:
                rows, encoding, nulls_encoding = (header[_DATA_PAGE][field] for field in (1, 2, 3))
                _unpack(data, packed_size, size, codec, page)
                if may_be_null and nulls_encoding != _RLE:
                    raise ValueError("unknown encoding")
                nulls = _read_value(page) if may_be_null else b""
            if encoding not in (_PLAIN, *_INDEXES) or not 0 <= rows <= left:
                raise ValueError("not a page of this column")
            values = map(_read_value, repeat(page)) if encoding == _PLAIN else _looked_up(page, dictionary, starts)
            is_present = _runs(io.BytesIO(nulls), 1) if may_be_null else repeat(1)
            for _ in range(rows):
                yield next(values) if next(is_present) else None
            left -= rows


def _unpack(data: IO[bytes], packed_size: int, size: int, codec: int, page: IO[bytes]) -> None:
    page.seek(0)
    page.truncate()
    if codec == _UNCOMPRESSED or not size:
        _copy(data, packed_size, page)
    else:
        with ExitStack() as stack:
            packed = stack.enter_context(tempfile.TemporaryFile())
            _copy(data, packed_size, packed)
            for done in range(0, size, _STEP_BYTES):  # A full disk is an error here, and would be a crash in the map.
                page.write(bytes(min(_STEP_BYTES, size - done)))
            page.flush()
            maps = [stack.enter_context(mmap.mmap(each.fileno(), 0)) for each in (packed, page)]
            # Snappy's raw form cannot be streamed. So the system is told, as it goes, to keep the bytes in the files.
            work = stack.enter_context(ThreadPoolExecutor(1)).submit(_UNPACKERS[codec], *maps)
            while wait([work], timeout=0.005).not_done:
                for each in maps:
                    each.madvise(mmap.MADV_DONTNEED)
            if work.exception() or work.result() != size:
                raise ValueError("the page cannot be unpacked")
    page.seek(0)


def _copy(data: IO[bytes], size: int, target: IO[bytes]) -> None:
    for done in range(0, size, _STEP_BYTES):
        target.write(read_exactly(data, min(_STEP_BYTES, size - done)))
    target.flush()


def _looked_up(page: IO[bytes], dictionary: IO[bytes], starts: list[int]) -> Iterator[bytes]:
    for index in _runs(page, read_exactly(page, 1)[0]):
        dictionary.seek(starts[index])
        yield _read_value(dictionary)


def _runs(data: IO[bytes], bits: int) -> Iterator[int]:
    """Parquet's hybrid of runs of one number, and of groups of eight packed ones."""
    while True:
        count, is_packed = divmod(read_varint(data), 2)
        if not is_packed:
            yield from repeat(int.from_bytes(read_exactly(data, (bits + 7) // 8), "little"), count)
            continue
        for _ in range(count):
            group = int.from_bytes(data.read(bits) or read_exactly(data, bits), "little")  # The last may be short.
            yield from (group >> (bits * place) & ((1 << bits) - 1) for place in range(8))


def _read_value(data: IO[bytes]) -> bytes:
    return read_exactly(data, int.from_bytes(read_exactly(data, 4), "little"))


def _skip_value(data: IO[bytes]) -> int:
    """Returns where it began."""
    start = data.tell()
    data.seek(int.from_bytes(read_exactly(data, 4), "little"), 1)
    return start
