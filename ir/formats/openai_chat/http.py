"""Chat Completions over HTTP."""

from milena.ir.http_api import HttpApi

API = HttpApi(path="/v1/chat/completions", sdk_prefix="/v1", pattern="/chat/completions")
