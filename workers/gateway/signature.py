"""AWS's Signature Version 4, with a caller's key as the secret access key. The access key's id may be anything.

AWS's SDKs send a bearer token only over HTTPS, but they sign over plain HTTP too. A signature is an HMAC of the method,
the path, the query, some headers, the time and the body's hash, under a key that is derived from the secret.
"""

import hashlib
import hmac
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from aiohttp import web

from milena.ir import ErrorClass
from milena.workers.gateway.exceptions import GatewayError

ALGORITHM = "AWS4-HMAC-SHA256"
_AUTHORIZATION = re.compile(
    ALGORITHM + r" Credential=[^/]*/(?P<scope>\d{8}/[\w-]+/[\w-]+/aws4_request), ?"
    r"SignedHeaders=(?P<headers>[^, ]+), ?Signature=(?P<signature>[0-9a-f]{64})",
    re.ASCII,
)
_VALID_FOR = timedelta(minutes=15)


class Signature:
    def __init__(self, request: web.BaseRequest, keys: Mapping[str, str]) -> None:
        """`keys` are by their callers' names. Raises GatewayError for all that can be seen without the body."""
        self.caller: str | None = None  # known once it has been verified
        self._request, self._keys, self._time = request, keys, request.headers.get("X-Amz-Date", "")
        found = _AUTHORIZATION.fullmatch(request.headers["Authorization"])
        if found is None:
            raise _refusal("The request's signature cannot be read.")
        self._scope, self._signature = found["scope"], found["signature"]
        self._headers = list(dict.fromkeys(found["headers"].split(";")))
        try:
            signed_at = datetime.strptime(self._time, "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC)
        except ValueError:
            raise _refusal("A signed request needs the header X-Amz-Date.") from None
        if abs(datetime.now(UTC) - signed_at) > _VALID_FOR:
            raise _refusal("The signature's time is more than 15 minutes from the gateway's clock.")

    def verify(self, body: bytes) -> None:
        digest = hashlib.sha256(self._canonical_request(body).encode(errors="surrogateescape")).hexdigest()
        signed = "\n".join([ALGORITHM, self._time, self._scope, digest])
        signers = (
            name for name, key in self._keys.items() if hmac.compare_digest(self._sign(key, signed), self._signature)
        )
        self.caller = next(signers, None)
        if self.caller is None:
            raise _refusal("The signature matches no key of this gateway. Give your key as the secret access key.")

    def _canonical_request(self, body: bytes) -> str:
        request = self._request
        path, _, query = request.raw_path.partition("?")
        pairs = sorted(pair.partition("=") for pair in query.split("&") if pair)
        values = [
            ",".join(" ".join(each.split()) for each in request.headers.getall(name, ())) for name in self._headers
        ]
        return "\n".join(
            [
                request.method,
                quote(path, errors="surrogateescape"),  # It is escaped a second time.
                "&".join(f"{name}={value}" for name, _, value in pairs),
                "".join(f"{name}:{value}\n" for name, value in zip(self._headers, values, strict=True)),
                ";".join(self._headers),
                hashlib.sha256(body).hexdigest(),
            ]
        )

    def _sign(self, key: str, text: str) -> str:
        secret = f"AWS4{key}".encode()
        for part in [*self._scope.split("/"), text]:
            secret = hmac.digest(secret, part.encode(), "sha256")
        return secret.hex()


def _refusal(message: str) -> GatewayError:
    return GatewayError(message, ErrorClass.AUTHENTICATION)
