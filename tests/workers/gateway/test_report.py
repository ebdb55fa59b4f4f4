"""How the gateway counts a call whose status has been chosen to suit an SDK. No Kafka is needed."""

import asyncio

import pytest
from aiohttp.test_utils import make_mocked_request

from milena.ir import ErrorClass
from milena.workers.gateway.reply import HttpReply
from milena.workers.gateway.report import CallReport
from milena.workers.gateway.sdk_retries import sdk_call

SDK_HEADERS = {
    "openai-chat": {},
    "bedrock": {"amz-sdk-invocation-id": "1"},
    "gemini-interactions": {"User-Agent": "gl-python/3"},
}


def outcome(format_name, status, is_sent):
    request = make_mocked_request("POST", "/", SDK_HEADERS[format_name])
    reply = HttpReply(request, format_name, b"key", "id")
    reply.sdk_call, reply.is_sent = sdk_call(request, format_name, b"{}", None), is_sent
    asyncio.run(reply.fail("Too late.", ErrorClass.TIMEOUT, status))
    return CallReport(reply, own_error="Too late.").outcome


@pytest.mark.parametrize("format_name", SDK_HEADERS)
def test_a_timeout_is_never_counted_as_the_callers_own_fault(format_name):
    assert outcome(format_name, 504, is_sent=True) == "timeout"


def test_a_body_that_comes_too_slowly_is():
    assert outcome("openai-chat", 408, is_sent=False) == "rejected"
