"""HTTP to a provider, for the executor and the probe.

The key goes to the provider's own address and nowhere else. So no redirect is followed, no cookie is kept, and a
provider on this machine is never reached through a proxy. Nothing in a record can change the address: a model's name
is only ever one quoted step of the path.
"""

import asyncio
import logging
import os
import re
import ssl
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Literal, Self

import aiohttp
import msgspec
from aiohttp.http_exceptions import BadStatusLine, ContentEncodingError
from yarl import URL

from milena.ir import Operation
from milena.ir.formats import api_for_request, get_api
from milena.ir.http_api import AWS_CONTENT_TYPE, SSE_CONTENT_TYPE
from milena.topics.config.providers import Provider, is_loopback
from milena.topics.exceptions import SetupError
from milena.workers.providers.betas import name_betas, without_refused
from milena.workers.providers.credentials import Credentials, SignInError
from milena.workers.providers.events import AwsDecoder, EventDecoder, SseDecoder, UnreadableStream
from milena.workers.providers.liveness import Liveness

Fault = Literal[
    "unreachable", "silent", "broken", "too-large", "unreadable", "redirected", "undecodable", "not-signed-in"
]
"""`unreachable`: no HTTP server got the request. `broken`: one may have, and then the connection broke. `undecodable`:
one answered, with headers or a compression that cannot be read."""

_CONNECT_SECONDS = 10
_SECONDS_FOR_THE_BODYS_END = 1
_LONGEST_DELAY = 24 * 3600
_LONGEST_HEADER_BYTES = 128 << 10  # The SDKs take 100 kB of headers in all.
_MOST_HEADERS = 4096
_NO_SERVER_BEHIND_PROXY = (502, 503, 504, 520, 521, 522, 523, 524)
_REQUEST_ID_HEADERS = ("request-id", "x-request-id", "x-amzn-requestid", "apim-request-id")
_REQUEST_ID = re.compile(r"[!-~]{1,256}")

log = logging.getLogger(__name__)


class TransportError(Exception):
    """No answer came, or none that can be read. The message quotes nothing that the provider sent."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


class HttpAnswer:
    """An answer whose status and headers have come. Its methods raise TransportError."""

    def __init__(self, response: aiohttp.ClientResponse, max_bytes: int) -> None:
        self._response, self._max_bytes = response, max_bytes
        self._ends_at: float | None = None
        self._pieces: list[bytes] = []
        self.has_last_event = False
        """Its reader has seen the end of a stream. The body's own end may come a moment later."""
        self.status = response.status
        self.is_stream = self.status < 400 and response.content_type in (SSE_CONTENT_TYPE, AWS_CONTENT_TYPE)

    @property
    def request_id(self) -> str | None:
        """The provider's name for this exchange, which its support asks for."""
        named = (self._response.headers.get(name, "") for name in _REQUEST_ID_HEADERS)
        return next(filter(_REQUEST_ID.fullmatch, named), None)

    @property
    def should_retry(self) -> bool | None:
        return {"true": True, "false": False}.get(self._response.headers.get("x-should-retry", "").lower())

    @property
    def retry_after(self) -> float | None:
        """The seconds that the provider asks to be left alone for."""
        headers = self._response.headers
        seconds = None
        with suppress(KeyError, ValueError, OverflowError):
            if "retry-after-ms" in headers:
                seconds = float(headers["retry-after-ms"]) / 1000
            elif "GMT" in headers["retry-after"]:
                seconds = max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0)
            else:
                seconds = float(headers["retry-after"])
        return seconds if seconds is not None and 0 <= seconds <= _LONGEST_DELAY else None

    async def read(self) -> bytes:
        """It may be called again."""
        pieces, size = self._pieces, 0
        with _explained("the answer broke off"):
            async for piece in self._response.content.iter_any():
                pieces.append(piece)
                size += len(piece)
                self.check_size(size)
        body, aws_error = b"".join(pieces), self._response.headers.get("x-amzn-ErrorType")
        self._pieces = [body]
        return _with_error_type(body, aws_error) if aws_error and self.status >= 400 else body

    async def events(self) -> AsyncIterator[list[bytes]]:
        """The data of the stream's events, as many at a time as have come. For a comment, that is none."""
        decoder: EventDecoder = SseDecoder() if self._response.content_type == SSE_CONTENT_TYPE else AwsDecoder()
        with _explained("the answer broke off"):
            content = self._response.content
            while piece := await (content.readany() if self._ends_at is None else self._read_until(self._ends_at)):
                events = decoder.feed(piece)
                self.check_size(max([decoder.pending_bytes, *map(len, events)]))
                yield events

    def end_in(self, seconds: float) -> None:
        """Have `events` end then, as if the provider had closed the connection."""
        self._ends_at = asyncio.get_running_loop().time() + seconds

    async def _read_until(self, moment: float) -> bytes:
        """What has come already is given even if the time has passed, since the reader may have been held up."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(moment):
                return await self._response.content.readany()
        return b""

    def check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise TransportError("too-large", f"the answer is over the limit of {self._max_bytes} bytes")


class ProviderClient:
    """Any number of concurrent calls to one provider. Use it as an asynchronous context manager."""

    def __init__(self, provider: Provider, credentials: Credentials, max_bytes: int) -> None:
        """`max_bytes` is the limit for a whole answer, and for each event of a stream."""
        self.credentials = credentials
        self.liveness = Liveness(self._is_provider_down)
        self._provider, self._max_bytes = provider, max_bytes
        self._proxy, self._tls = _proxy_for(URL(provider.base_url)), _trust(provider.ca_file)
        if get_api(provider.format, provider.profile).framing == "aws":
            AwsDecoder()  # It says now, and not in the first stream, if its extra is missing.

    async def __aenter__(self) -> Self:
        silence = self._provider.timeout
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._tls),
            timeout=aiohttp.ClientTimeout(connect=min(_CONNECT_SECONDS, silence), sock_read=silence),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "milena"},
            max_line_size=_LONGEST_HEADER_BYTES,
            max_field_size=_LONGEST_HEADER_BYTES,
            max_headers=_MOST_HEADERS,
        )
        self._watching = asyncio.create_task(self.liveness.watch())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._watching.cancel()
        await self._session.close()

    async def _is_provider_down(self) -> bool:
        """Whether its address gives no answer even to a request that has no key, and needs no model."""
        timeout = aiohttp.ClientTimeout(total=_CONNECT_SECONDS)
        try:
            async with self._session.head(self._provider.base_url, proxy=self._proxy, timeout=timeout) as response:
                return response.status in _NO_SERVER_BEHIND_PROXY
        except TimeoutError:
            return True
        except (aiohttp.ClientError, OSError) as error:
            return _fault_of(error) == "unreachable"  # Some servers hang up on a method that they lack.

    @asynccontextmanager
    async def post(
        self, body: bytes, model: str, stream: bool, operation: Operation = "chat", betas: bytes = b""
    ) -> AsyncIterator[HttpAnswer]:
        """Leaving the block before the answer's end closes the connection, which tells the provider to stop."""
        async with self._post(body, model, stream, operation, betas) as answer:
            may_lack_a_beta = betas and answer.status == 400
            kept = without_refused(self._provider, betas, await answer.read()) if may_lack_a_beta else betas
            if kept == betas:
                yield answer
                return
        log.info("a cloud lacks a caller's beta", extra={"asked": betas.decode(), "kept": kept.decode()})
        async with self._post(body, model, stream, operation, kept) as answer:
            yield answer

    @asynccontextmanager
    async def _post(
        self, body: bytes, model: str, stream: bool, operation: Operation, betas: bytes
    ) -> AsyncIterator[HttpAnswer]:
        api = api_for_request(self._provider.format, self._provider.profile, operation, body)
        url = api.url(self._provider.base_url, model, stream)
        headers = api.request_headers(None) | self._provider.headers
        if self._provider.api_version:
            url += f"?api-version={self._provider.api_version}"
        body = name_betas(self._provider, betas, headers, body)
        with _explained("no answer"):
            await self.credentials.sign(url, headers, body)
            # The timeout for reading starts only once the request is written, which a dead peer can put off for ever.
            async with asyncio.timeout(_CONNECT_SECONDS + self._provider.timeout):
                response = await self._session.post(
                    URL(url, encoded=True), data=body, headers=headers, allow_redirects=False, proxy=self._proxy
                )
        self.liveness.has_heard = True
        answer = HttpAnswer(response, self._max_bytes)
        try:
            if 300 <= response.status < 400:
                message = f"HTTP {response.status} is a redirect, which is not followed; give the final URL"
                raise TransportError("redirected", message)
            yield answer
        finally:
            if answer.has_last_event and not response.closed:
                # If the body ends meanwhile, aiohttp keeps the connection, and the next call needs no handshake.
                asyncio.get_running_loop().call_later(_SECONDS_FOR_THE_BODYS_END, response.release)
            else:
                response.release()


def _proxy_for(url: URL) -> str | None:
    """aiohttp's own `trust_env` would also send the passwords in ~/.netrc."""
    host = url.host or ""
    if is_loopback(host) or any(map(urllib.request.proxy_bypass, (host, f"{host}:{url.port}"))):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy:
        return None
    scheme, has_scheme, _ = proxy.partition("://")
    if has_scheme and scheme.lower() not in ("http", "https"):
        raise SetupError(f"the proxy for {host} speaks {scheme}; name an HTTP proxy in HTTPS_PROXY, or set NO_PROXY")
    return proxy if has_scheme else f"http://{proxy}"


def _trust(ca_file: str | None) -> ssl.SSLContext | bool:
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else True
    except OSError as error:
        raise SetupError(f"the ca_file {ca_file} cannot be read as PEM certificates: {error.strerror}") from None


def _with_error_type(body: bytes, header: str) -> bytes:
    """AWS names an error in a header, and only bodies go on to Kafka. `__type` is its other place for the name."""
    try:
        members = msgspec.json.decode(body, type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        members = {"message": body.decode(errors="replace")}
    return msgspec.json.encode({"__type": header.partition(":")[0].encode(errors="replace").decode()} | members)


def _fault_of(error: BaseException) -> Fault:
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    never_arrived = (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError, aiohttp.InvalidURL, BadStatusLine)
    if any(isinstance(cause, never_arrived) for cause in causes):
        return "unreachable"
    if any(isinstance(cause, (aiohttp.ClientResponseError, ContentEncodingError)) for cause in causes):
        return "undecodable"
    return "broken"


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except SignInError as error:
        raise TransportError("not-signed-in", str(error)) from None
    except UnreadableStream as error:
        raise TransportError("unreadable", str(error)) from None
    except aiohttp.ConnectionTimeoutError:
        raise TransportError("unreachable", f"{what}: no connection was made in time") from None
    except TimeoutError:
        raise TransportError("silent", f"{what}: the provider was silent for too long") from None
    except (aiohttp.ClientError, OSError) as error:
        raise TransportError(_fault_of(error), f"{what}: {_cause_of(error)}") from None


def _cause_of(error: BaseException) -> str:
    """In the system's or OpenSSL's words, without the host's name, since callers are told it too."""
    if isinstance(error, aiohttp.ClientSSLError):
        tls = error.__cause__
        words = getattr(tls, "verify_message", None) or getattr(tls, "reason", None) or type(error).__name__
        return f"TLS failed: {words.partition(',')[0]}"
    number = error.errno if isinstance(error, OSError) else None
    return os.strerror(number) if number and number > 0 else type(error).__name__
