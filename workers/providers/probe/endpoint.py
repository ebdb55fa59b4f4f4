"""One call at a time to the provider under test, with each answer read whole."""

import asyncio
from dataclasses import dataclass, field

from milena.ir.formats import get_api
from milena.topics.config.providers import Provider
from milena.workers.providers.credentials import ApiKey, Credentials
from milena.workers.providers.http_client import ProviderClient, TransportError

MAX_ANSWER_BYTES = 8 << 20


@dataclass
class WholeAnswer:
    status: int
    body: bytes
    chunks: list[bytes] | None
    """The data of each event, if the answer was a stream."""


@dataclass(frozen=True)
class Endpoint:
    format: str
    base_url: str
    key: str | None = field(repr=False)
    timeout: float
    profile: str | None = None

    def post(self, body: bytes, model: str, stream: bool) -> WholeAnswer:
        return asyncio.run(self._post(body, model, stream))

    async def _post(self, body: bytes, model: str, stream: bool) -> WholeAnswer:
        provider = Provider(format=self.format, base_url=self.base_url, timeout=self.timeout, profile=self.profile)
        credentials = ApiKey(self.key, get_api(self.format, self.profile).key_header) if self.key else Credentials()
        async with (
            ProviderClient(provider, credentials, MAX_ANSWER_BYTES) as client,
            client.post(body, model, stream) as answer,
        ):
            if not answer.is_stream:
                return WholeAnswer(answer.status, await answer.read(), None)
            chunks, size = [], 0
            async for events in answer.events():
                chunks += events
                size += sum(map(len, events))
                if size > MAX_ANSWER_BYTES:
                    raise TransportError("too-large", f"the answer is over the limit of {MAX_ANSWER_BYTES} bytes")
            return WholeAnswer(answer.status, b"", chunks)
