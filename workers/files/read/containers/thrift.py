"""Thrift's compact form, as far as Parquet's footer and the headers of its pages need it.

Each function raises ValueError for bytes that are cut or are of no such form.
"""

import io
from typing import IO, Any

_TRUE, _FALSE, _BYTE, _INTEGERS, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, (4, 5, 6), 7, 8, 9, 12
_LONG_LIST = 15


def read_struct(data: IO[bytes]) -> dict[int, Any]:
    """Its fields by their numbers. Texts and statistics are passed over, and given as None."""
    fields: dict[int, Any] = {}
    field = 0
    while byte := read_exactly(data, 1)[0]:
        step, kind = divmod(byte, 16)
        field = field + step if step else read_varint(data) // 2
        fields[field] = kind == _TRUE if kind in (_TRUE, _FALSE) else _read_value(data, kind)
    return fields


def _read_value(data: IO[bytes], kind: int) -> Any:
    if kind in _INTEGERS:
        return read_varint(data) // 2  # The lowest bit is the sign, and none that is used is negative.
    if kind == _STRUCT:
        return read_struct(data)
    if kind == _LIST:
        length, kind = divmod(read_exactly(data, 1)[0], 16)
        return [_read_value(data, kind) for _ in range(read_varint(data) if length == _LONG_LIST else length)]
    if kind == _BINARY:
        data.seek(read_varint(data), io.SEEK_CUR)
    elif kind in (_BYTE, _DOUBLE):
        read_exactly(data, 1 if kind == _BYTE else 8)
    else:
        raise ValueError("not a value of Thrift")
    return None


def read_varint(data: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 64, 7):
        (byte,) = read_exactly(data, 1)
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise ValueError("not a number")


def read_exactly(data: IO[bytes], size: int) -> bytes:
    if len(found := data.read(size)) != size:
        raise ValueError("the bytes are cut")
    return found
