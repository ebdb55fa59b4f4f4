"""Reads a Parquet column of long texts without holding its pages in memory.

pyarrow puts up to 1,024 rows in a page however large they are, and reading a page takes it twice the page's size. Here
a page is unpacked into a temporary file, and its values are read from there one at a time. Only what writers do by
default is known: a column that is not nested, with plain values or a dictionary. pyarrow reads all others.

    column chunk   [dictionary page] data page...
    page           a header in Thrift's compact form, then the packed bytes
    data page      which rows are null, then the other rows' values or their indexes into the dictionary
    value          four bytes of length, then the bytes
"""

import mmap
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from io import BytesIO
from itertools import repeat
from typing import IO, Any

import cramjam

LARGE_CHUNK_BYTES, LONG_VALUE_BYTES = 64 << 20, 4096

_STEP_BYTES = 1 << 20
_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}
_UNPACKERS: dict[str, Any] = {
    "SNAPPY": cramjam.snappy.decompress_raw_into,
    "ZSTD": cramjam.zstd.decompress_into,
    "GZIP": cramjam.gzip.decompress_into,
    "BROTLI": cramjam.brotli.decompress_into,
    "UNCOMPRESSED": None,
}
# The numbers of parquet.thrift: fields of a page's header, encodings, and the compact form's types.
_SIZE, _PACKED_SIZE, _DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 2, 3, 5, 7, 8
_PLAIN, _RLE, _INDEXES = 0, 3, (2, 8)
_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12


def long_text_columns(file: Any) -> dict[str, int]:
    """The names and positions of those columns of a ParquetFile that `column_cells` should read."""
    found: dict[str, int] = {}
    if all(file.metadata.row_group(group).total_byte_size <= LARGE_CHUNK_BYTES for group in range(file.num_row_groups)):
        return found  # With no look at a chunk's metadata, for which pyarrow aborts the process if it is damaged.
    for position, column in enumerate(file.schema):
        is_flat = column.path == column.name and not column.max_repetition_level
        is_text = column.physical_type == "BYTE_ARRAY" and column.logical_type.type in ("STRING", "JSON", "NONE")
        chunks = _chunks(file, position) if is_flat and is_text else []
        is_known = all(each.compression in _UNPACKERS and _ENCODINGS.issuperset(each.encodings) for each in chunks)
        if is_known and any(map(_has_long_values, chunks)):
            found[column.name] = position
    return found


def column_cells(data: IO[bytes], file: Any, position: int) -> Iterator[bytes | None]:
    """Raises ValueError or LookupError if the column is damaged."""
    for chunk in _chunks(file, position):
        yield from _chunk_cells(data, chunk, may_be_null=bool(file.schema.column(position).max_definition_level))


def _chunks(file: Any, position: int) -> list[Any]:
    return [file.metadata.row_group(group).column(position) for group in range(file.num_row_groups)]


def _has_long_values(chunk: Any) -> bool:
    return bool(chunk.total_uncompressed_size > max(LARGE_CHUNK_BYTES, LONG_VALUE_BYTES * chunk.num_values))


def _chunk_cells(data: IO[bytes], chunk: Any, may_be_null: bool) -> Iterator[bytes | None]:
    offset, left = chunk.dictionary_page_offset or chunk.data_page_offset, chunk.num_values
    with tempfile.TemporaryFile() as dictionary, tempfile.TemporaryFile() as page:
        starts: list[int] = []
        while left > 0:
            data.seek(offset)  # pyarrow reads the other columns through the same file.
            header = _read_struct(data)
            size, packed_size, codec = header[_SIZE], header[_PACKED_SIZE], chunk.compression
            offset = data.tell() + packed_size
            if _DICTIONARY_PAGE in header:
                _unpack(data, packed_size, size, codec, dictionary)
                starts = [_skip_value(dictionary) for _ in range(header[_DICTIONARY_PAGE][1])]
                continue
            if facts := header.get(_DATA_PAGE_V2):  # Its nulls come before the packed bytes.
                rows, encoding, nulls = facts[1], facts[4], _read(data, facts[5])
                codec = codec if facts.get(7, True) else "UNCOMPRESSED"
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
            is_present = _runs(BytesIO(nulls), 1) if may_be_null else repeat(1)
            for _ in range(rows):
                yield next(values) if next(is_present) else None
            left -= rows


def _unpack(data: IO[bytes], packed_size: int, size: int, codec: str, page: IO[bytes]) -> None:
    page.seek(0)
    page.truncate()
    if codec == "UNCOMPRESSED" or not size:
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
        target.write(_read(data, min(_STEP_BYTES, size - done)))
    target.flush()


def _looked_up(page: IO[bytes], dictionary: IO[bytes], starts: list[int]) -> Iterator[bytes]:
    for index in _runs(page, _read(page, 1)[0]):
        dictionary.seek(starts[index])
        yield _read_value(dictionary)


def _runs(data: IO[bytes], bits: int) -> Iterator[int]:
    """Parquet's hybrid of runs of one number, and of groups of eight packed ones."""
    while True:
        count, is_packed = divmod(_read_varint(data), 2)
        if not is_packed:
            yield from repeat(int.from_bytes(_read(data, (bits + 7) // 8), "little"), count)
            continue
        for _ in range(count):
            group = int.from_bytes(data.read(bits) or _read(data, bits), "little")  # The last may be short.
            yield from (group >> (bits * place) & ((1 << bits) - 1) for place in range(8))


def _read_struct(data: IO[bytes]) -> dict[int, Any]:
    fields: dict[int, Any] = {}
    field = 0
    while byte := _read(data, 1)[0]:
        step, kind = divmod(byte, 16)
        field = field + step if step else _read_varint(data) // 2
        if kind in (_TRUE, _FALSE):
            fields[field] = kind == _TRUE
        elif kind in _INTEGERS:
            fields[field] = _read_varint(data) // 2  # The lowest bit is the sign, and none that is used is negative.
        elif kind == _BINARY:  # a statistic
            data.seek(_read_varint(data), 1)
        elif kind == _STRUCT:
            fields[field] = _read_struct(data)
        else:
            raise ValueError("not a page's header")
    return fields


def _read_varint(data: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 64, 7):
        (byte,) = _read(data, 1)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("not a number")


def _read_value(data: IO[bytes]) -> bytes:
    return _read(data, int.from_bytes(_read(data, 4), "little"))


def _skip_value(data: IO[bytes]) -> int:
    """Returns where it began."""
    start = data.tell()
    data.seek(int.from_bytes(_read(data, 4), "little"), 1)
    return start


def _read(data: IO[bytes], size: int) -> bytes:
    if len(found := data.read(size)) != size:
        raise ValueError("the page is cut")
    return found
