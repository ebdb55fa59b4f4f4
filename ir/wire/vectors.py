"""A vector as a list of numbers, or as base64 of 32-bit floats with the lowest byte first."""

import base64
import math
import struct

import msgspec

from milena.ir.exceptions import TranslationError


def read_vector(given: object, path: str) -> tuple[float, ...]:
    try:
        if type(given) is not str:
            values = msgspec.convert(given, tuple[float, ...])
        else:
            data = base64.b64decode(given, validate=True)
            values = struct.unpack(f"<{len(data) // 4}f", data)
    except (ValueError, struct.error):
        values = ()
    if not values or not all(map(math.isfinite, values)):
        raise TranslationError("invalid-shape", "expected a vector of numbers", path)
    return values


def in_base64(values: tuple[float, ...], path: str) -> str:
    try:
        return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
    except OverflowError:
        raise TranslationError("invalid-shape", "a number is too large for a 32-bit float", path) from None
