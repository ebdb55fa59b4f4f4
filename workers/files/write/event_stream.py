"""Renders an answer as server-sent events, in a form that read/containers/sse.py reads back."""

import msgspec

from milena.workers.files.exchange import Exchange, as_object, json_line
from milena.workers.files.read.containers.sse import ID_COMMENT
from milena.workers.files.read.json_text import DONE


def write_sse(exchange: Exchange, *, named_events: bool) -> bytes:
    """One translated answer. A comment, which clients ignore, marks its start and carries its id and status."""
    head = {"id": exchange.id} if exchange.id is not None else {}
    if exchange.chunks is None:  # the call failed before any event, and HTTP gave a JSON body
        comment = ID_COMMENT.encode() + json_line(head | {"status": exchange.status})
        return comment + json_line(exchange.response) + b"\n"
    lines = [ID_COMMENT.encode() + json_line(head) + b"\n"]
    for chunk in exchange.chunks:
        if named_events and isinstance(name := as_object(msgspec.json.decode(chunk)).get("type"), str):
            lines.append(f"event: {' '.join(name.split())}\n".encode())
        lines.append(b"data: " + (DONE.encode() if isinstance(chunk, str) else bytes(chunk)) + b"\n\n")
    return b"".join(lines)
