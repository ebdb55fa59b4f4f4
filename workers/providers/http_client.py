"""HTTP to the provider. The key goes to the URL that the user gave and nowhere else."""

import ipaddress
import json
import struct
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse
from urllib.parse import urlsplit

import sseclient

from milena.ir.formats import get_api
from milena.ir.http_api import AWS_CONTENT_TYPE, SSE_CONTENT_TYPE

MAX_ANSWER_BYTES = 8 << 20


class TransportError(Exception):
    """No answer came, or none that can be read."""


@dataclass
class HttpAnswer:
    status: int
    body: bytes
    chunks: list[bytes] | None
    """The data of each event, if the answer was a stream."""


def check_base_url(url: str, *, clear_text_is_fine: bool) -> None:
    """Raises ValueError, whose message never holds the URL: people put keys in them."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not (url.isascii() and url.isprintable()) or " " in url:
        raise ValueError("it must be an http:// or https:// URL")
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise ValueError("it cannot hold a user, a query or a fragment; give the key with --key-env")
    if parts.scheme == "http" and not (clear_text_is_fine or _is_loopback(url)):
        raise ValueError("http:// would send the key unencrypted; use https://, or accept that with --allow-http")


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: object) -> None:
        return None


@dataclass(frozen=True)
class Endpoint:
    format: str
    base_url: str
    key: str | None = field(repr=False)
    timeout: float

    def post(self, body: bytes, model: str, stream: bool) -> HttpAnswer:
        with self._open(body, model, stream) as response:
            data = response.read(MAX_ANSWER_BYTES + 1)
            status, content_type = response.status, response.headers.get_content_type()
        if len(data) > MAX_ANSWER_BYTES:
            raise TransportError(f"the answer is over the limit of {MAX_ANSWER_BYTES} bytes")
        if 300 <= status < 400:
            raise TransportError(f"HTTP {status} is a redirect, which is not followed; give the final URL")
        if content_type not in (SSE_CONTENT_TYPE, AWS_CONTENT_TYPE):
            return HttpAnswer(status, data, None)
        if content_type == SSE_CONTENT_TYPE:
            return HttpAnswer(status, data, [event.data.encode() for event in sseclient.SSEClient([data]).events()])
        try:
            return HttpAnswer(status, data, list(_aws_events(data)))
        except (struct.error, LookupError, ValueError):
            raise TransportError("the answer is not a valid AWS event stream") from None

    @contextmanager
    def _open(self, body: bytes, model: str, stream: bool) -> Iterator[HTTPResponse]:
        api = get_api(self.format)
        headers = api.request_headers(self.key) | {"User-Agent": "milena-probe"}
        request = urllib.request.Request(api.url(self.base_url, model, stream), body, headers)
        # A proxy would see in clear what was meant to stay on this machine.
        proxies = urllib.request.ProxyHandler({} if _is_loopback(self.base_url) else None)
        try:
            response = urllib.request.build_opener(proxies, _NoRedirects).open(request, timeout=self.timeout)
        except urllib.error.HTTPError as refusal:
            response = refusal
        except (OSError, HTTPException) as error:
            raise TransportError(f"no answer: {getattr(error, 'reason', error)}") from None
        try:
            with response:
                yield response
        except (OSError, HTTPException) as error:
            raise TransportError(f"the answer broke off: {error}") from None


def _aws_events(data: bytes) -> Iterator[bytes]:
    """Each event as `{"eventName": {...}}`. A frame is two lengths, a checksum, headers, a payload and a checksum."""
    start = 0
    while start < len(data):
        length, headers_length = struct.unpack_from(">II", data, start)
        if not 16 + headers_length <= length <= len(data) - start:
            raise ValueError
        payload_start = start + 12 + headers_length
        headers = dict(_aws_headers(data[start + 12 : payload_start]))
        name = headers[f":{headers[':message-type']}-type"]
        yield b"{%b:%b}" % (json.dumps(name).encode(), data[payload_start : start + length - 4])
        start += length


def _aws_headers(data: bytes) -> Iterator[tuple[str, str]]:
    """Bedrock's headers are all strings: a name, a byte for the type, and a value."""
    while data:
        name_end = 1 + data[0]
        (size,) = struct.unpack_from(">H", data, name_end + 1)
        yield data[1:name_end].decode(), data[name_end + 3 : name_end + 3 + size].decode()
        data = data[name_end + 3 + size :]
