"""Token counts.

The request is translated as the chat request that it holds, so the provider counts exactly what it would be sent.
Milena never estimates a count.
"""

from typing import Final, cast

import msgspec

from milena.ir.exceptions import TranslationError
from milena.ir.format import Format
from milena.ir.losses.loss import Loss
from milena.ir.losses.report import Report
from milena.ir.model import Json, Request
from milena.ir.wire.reading import spell

# These change what the model is told. All others only steer its answer.
_COUNTED_SETTINGS: Final = frozenset({"reasoning", "effort", "reasoning_budget", "parallel_calls", "verbosity"})


def read_counted_request(body: Json, model: str | None, source: Format) -> Request:
    chat_request, holder = source.endpoint_for_counts().unwrap(body)
    try:
        request = source.read_request(chat_request, model)
    except TranslationError as refusal:
        raise TranslationError(refusal.code, refusal.cause, _within(holder, refusal.path)) from None
    if holder:
        spell(request, "holder", holder)
    return request


def drop_uncounted_settings(request: Request, report: Report) -> None:
    request.stream = None
    for name in [name for name in request.settings if name not in _COUNTED_SETTINGS]:
        report.add("bookkeeping", report.place(request, name), "This setting does not change a count.")
        del cast(Json, request.settings)[name]


def losses_of_count(losses: list[Loss], request: Request) -> list[Loss]:
    """At their places in the count's own body. No output limit is sent, so none was added."""
    holder = (request.spelling or {}).get("holder", "")
    return [
        msgspec.structs.replace(loss, path=_within(holder, loss.path)) for loss in losses if loss.code != "max-tokens"
    ]


def _within(holder: str, path: str) -> str:
    return f"request.{holder}{path.removeprefix('request')}" if holder and path.startswith("request") else path
