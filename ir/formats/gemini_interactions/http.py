"""Interactions over HTTP."""

from milena.ir.http_api import HttpApi

_PATTERN = r"/(v1\w*|locations/[^/]+)/interactions"

API = HttpApi(
    path="/v1beta/interactions",
    pattern=_PATTERN,
    key_header="x-goog-api-key",
    framing="named-sse",
    event_name_member="event_type",
    hangs_up_after_error=True,
)
ON_VERTEX = HttpApi(
    path="/interactions",
    pattern=_PATTERN,
    key_header="x-goog-api-key",
    framing="named-sse",
    event_name_member="event_type",
)
