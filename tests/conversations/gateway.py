"""The least gateway: a caller's HTTP in, Milena, a provider's HTTP out, and the same way back."""

import json
import urllib.error
import urllib.request

import sseclient
from botocore.eventstream import EventStreamBuffer

from milena.ir import Call, StreamResult, Translator
from tests.conversations.clients import TIMEOUT_SECONDS
from tests.support.provider.http import Endpoint, headers_for, path_for


class Gateway(Endpoint):
    """It remembers nothing between turns, and keeps the default loss policy. `provider` may be changed at any turn."""

    def __init__(self, caller_format, provider):
        super().__init__(caller_format)
        self.provider = provider
        self.requests = []

    def serve(self, incoming):
        provider = self.provider
        out = Translator(self.format, provider.format, model=provider.model)
        request = out.begin(incoming.body, model=incoming.model, stream=incoming.stream).request
        self.requests.append(request)

        call = Call(Translator(provider.format, self.format), request.context.encode())
        with _post(provider, request, incoming.key) as answer:
            if answer.status < 400 and request.stream:
                result = call.stream().feed_all(_chunks(provider.format, answer))
            else:
                result = call.answer(answer.read(), status=answer.status)
        if isinstance(result, StreamResult):
            return 200, ["[DONE]" if data == b"[DONE]" else json.loads(data) for data in result.data]
        return result.status, json.loads(result.data)


def _post(provider, request, key):
    url = provider.url + path_for(provider.format, request.model, request.stream)
    try:
        call = urllib.request.Request(url, request.data, headers_for(provider.format, key))
        return urllib.request.urlopen(call, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as answer:
        return answer


def _chunks(format_name, answer):
    if format_name != "bedrock":
        return [event.data for event in sseclient.SSEClient(answer).events()]
    events = EventStreamBuffer()
    events.add_data(answer.read())
    return [{x.headers[f":{x.headers[':message-type']}-type"]: json.loads(x.payload)} for x in events]
