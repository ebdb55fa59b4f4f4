"""A stream's chunks as the bytes that each format's clients expect."""

import struct
import zlib

import msgspec

from milena.ir.http_api import HttpApi

_STRING_HEADER = 7
_AWS_EVENT = msgspec.json.Decoder(dict[str, msgspec.Raw])


def frame(api: HttpApi, chunk: bytes) -> bytes:
    if api.framing == "aws":
        events = _AWS_EVENT.decode(chunk)
        event, payload = next(iter(events.items()))
        return _aws_message(event, bytes(payload))
    # A chunk that was passed on untouched may have been spread over lines. In JSON that is only white space.
    return api.server_sent_event(chunk.replace(b"\n", b" ").replace(b"\r", b" "))


def keep_alive(api: HttpApi) -> bytes:
    return _aws_message("ping", b"{}") if api.framing == "aws" else api.keep_alive


def _aws_message(name: str, payload: bytes) -> bytes:
    """botocore only reads this format. A message is two lengths, a checksum, headers, a payload and a checksum."""
    kind = "exception" if name.endswith("Exception") else "event"
    headers = b""
    for header, value in ((f":{kind}-type", name), (":content-type", "application/json"), (":message-type", kind)):
        text = value.encode()
        headers += bytes([len(header)]) + header.encode() + struct.pack(">BH", _STRING_HEADER, len(text)) + text
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))
