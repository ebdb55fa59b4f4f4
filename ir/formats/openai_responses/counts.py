"""Counting tokens. The request is a Responses request with nothing about the answer."""

from typing import Final

from milena.ir.http_api import HttpApi
from milena.ir.losses.report import Report
from milena.ir.model import Json, Request
from milena.ir.operations.endpoints import CountEndpoint
from milena.ir.wire.counts import CountAnswer, without

_ANSWER: Final = CountAnswer("input_tokens", {"object": "response.input_tokens"})
_API: Final = HttpApi(
    path="/v1/responses/input_tokens", sdk_prefix="/v1", pattern="/(v1|openai)/responses/input_tokens"
)


def _wrap(body: Json, request: Request, own: bool, profile: str | None, report: Report) -> Json:
    return body if own else without(body, "store", "include", "prompt_cache_options")


COUNTS: Final = CountEndpoint(
    is_request=lambda body: False,
    is_answer=_ANSWER.recognises,
    wrap=_wrap,
    read_answer=_ANSWER.read,
    write_answer=_ANSWER.write,
    http=(_API,),
)
