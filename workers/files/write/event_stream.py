"""Renders an answer as server-sent events, in a form that read/containers/sse.py reads back."""

import msgspec

from milena.ir.formats import get_format
from milena.ir.http_api import server_sent_event
from milena.workers.files.exchange import Exchange, as_object, as_text, json_line
from milena.workers.files.read.containers.sse import ID_COMMENT
from milena.workers.files.read.json_text import DONE


def write_sse(exchange: Exchange) -> bytes:
    """One translated answer. A comment, which clients ignore, marks its start and carries its id and status."""
    head = {"id": exchange.id} if exchange.id is not None else {}
    if exchange.chunks is None:  # the call failed before any event, and HTTP gave a JSON body
        comment = ID_COMMENT.encode() + json_line(head | {"status": exchange.status})
        return comment + json_line(exchange.response) + b"\n"
    lines = [ID_COMMENT.encode() + json_line(head) + b"\n"]
    api = get_format(exchange.format).http
    names_events = api is not None and api.framing == "named-sse"
    for chunk in exchange.chunks:
        name = as_text(as_object(msgspec.json.decode(chunk)).get("type")) if names_events else None
        lines.append(server_sent_event(DONE.encode() if isinstance(chunk, str) else bytes(chunk), name))
    return b"".join(lines)
