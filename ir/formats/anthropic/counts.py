"""Counting tokens. The request is a Messages request with no output limit."""

from typing import Final

from milena.ir.http_api import HttpApi
from milena.ir.losses.remainders import Remainders
from milena.ir.losses.report import Report
from milena.ir.model import Json, Request
from milena.ir.operations.endpoints import CountEndpoint
from milena.ir.wire.counts import CountAnswer, without

_ANSWER: Final = CountAnswer("input_tokens", details=("context_management",))
_API: Final = HttpApi(
    path="/v1/messages/count_tokens",
    pattern="/v1/messages/count_tokens",
    key_header="x-api-key",
    headers=(("anthropic-version", "2023-06-01"),),
)
_ON_VERTEX: Final = HttpApi(
    path="/publishers/anthropic/models/count-tokens:rawPredict", pattern="/anthropic/models/count-tokens:rawPredict"
)


def _wrap(body: Json, request: Request, own: bool, profile: str | None, report: Report) -> Json:
    if profile == "claude-vertex":
        body["model"] = request.model  # Only a chat has it in the URL.
    return without(body, "max_tokens")


COUNTS: Final = CountEndpoint(
    is_request=lambda body: False,
    is_answer=_ANSWER.recognises,
    wrap=_wrap,
    read_answer=_ANSWER.read,
    write_answer=_ANSWER.write,
    http=(_API,),
    http_by_profile={"claude-vertex": (_ON_VERTEX,)},
    remainders=Remainders(codes={"usage-detail": "context_management"}),
)
