"""Responses over HTTP."""

from milena.ir.http_api import HttpApi

API = HttpApi(path="/v1/responses", sdk_prefix="/v1", pattern="/(v1|openai)/responses", framing="named-sse")
