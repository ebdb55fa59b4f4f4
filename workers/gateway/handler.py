"""One HTTP request, from its path to its answer. Start here to follow a call through the gateway.

The path says which format the caller speaks, and whether this is a call to a model, which relay.py makes, or one of the
endpoints. Whatever refuses the request, the caller gets the error from here, in its own format.
"""

import asyncio
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass

from aiohttp import web

from milena.ir import ErrorClass, Operation
from milena.ir.formats import find_api
from milena.ir.http_api import PathFacts
from milena.ir.model import OPERATIONS
from milena.topics import Client, ReadTooSlowly
from milena.topics.connection import new_key
from milena.topics.contract import call_id
from milena.topics.store import NotStored, Store, StoreError
from milena.workers.gateway.access import Access, Credentials
from milena.workers.gateway.bodies import Bodies
from milena.workers.gateway.clients import Clients
from milena.workers.gateway.conversations.compaction import COMPACT_PATH
from milena.workers.gateway.endpoints import Endpoint, Visit, find_endpoint
from milena.workers.gateway.exceptions import GatewayError, as_refusal, error_members
from milena.workers.gateway.relay import Relay
from milena.workers.gateway.reply import HttpReply
from milena.workers.gateway.report import CallReport
from milena.workers.monitoring.gateway_metrics import GatewayMetrics

_USUAL_FORMAT = "openai-chat"

log = logging.getLogger(__name__)


@dataclass
class Handler:
    _clients: Clients
    _formats: Collection[str]
    _access: Access
    _metrics: GatewayMetrics
    _bodies: Bodies
    _relay: Relay
    _store: Store | None
    _endpoints: list[Endpoint]

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        format_name, facts, operation = self._read_path(request)
        is_call = facts is not None and request.method == "POST"
        endpoint = None if is_call else find_endpoint(self._endpoints, request)
        format_name = (endpoint and endpoint[0].format) or format_name
        key, client = new_key(), await self._clients.for_new_call()
        reply = HttpReply(request, format_name, key, call_id(client.input.id_scope, key))
        report = CallReport(reply)
        try:
            try:
                credentials = self._access.check(request)
                report.caller = credentials.key_name or client.route
                if endpoint:
                    return await self._serve(*endpoint, credentials, client, reply)
                if facts is None or request.method != "POST":
                    return await self._other_path(request, credentials, facts)
                await self._relay.call(client, credentials, facts, operation, report)
            except (GatewayError, NotStored, StoreError) as error:
                refusal = as_refusal(error)
                report.own_error, report.error_status = str(refusal), refusal.status
                await reply.fail(
                    str(refusal), refusal.error_class, refusal.status, error_members(refusal, reply.format)
                )
        except (ConnectionError, ReadTooSlowly):
            return self._abandon(request, format_name)
        except asyncio.CancelledError:  # An SDK may hang up as soon as it has read a stream's error.
            self._metrics.ended(format_name, "cut" if reply.failed and reply.is_streaming else "disconnected")
            raise
        except Exception:
            log.exception("a request failed unexpectedly", extra={"call_id": reply.call_id})
            return self._abandon(request, format_name)
        finally:
            self._relay.note_ending(reply)
            if facts and request.method == "POST":
                report.publish(self._metrics)
        assert reply.response is not None
        self._metrics.ended(format_name, "cut" if reply.failed and reply.is_streaming else reply.response.status)
        return reply.response

    def _read_path(self, request: web.BaseRequest) -> tuple[str, PathFacts | None, Operation]:
        """For a path that is not served, the format is a guess, in which to say so."""
        path = request.rel_url.raw_path
        if path.endswith(COMPACT_PATH):  # An interceptor makes that an ordinary call.
            path = path.rpartition("/")[0]
        for operation in OPERATIONS:
            found = find_api(path, operation, self._formats)
            if found and not found[1].shares_path:
                return found[0], found[2], operation
        if "anthropic-version" in request.headers:
            return "anthropic", None, "chat"
        return "gemini" if "x-goog-api-key" in request.headers else _USUAL_FORMAT, None, "chat"

    async def _serve(
        self, endpoint: Endpoint, path: re.Match[str], credentials: Credentials, client: Client, reply: HttpReply
    ) -> web.StreamResponse:
        if credentials.signature:
            raise GatewayError("Send the key itself to this path, and not a signature.", ErrorClass.AUTHENTICATION)
        caller = credentials.key_name or client.route
        return await endpoint.serve(Visit(reply.request, credentials, caller, path, reply, self._store))

    async def _other_path(
        self, request: web.BaseRequest, credentials: Credentials, facts: PathFacts | None
    ) -> web.Response:
        if credentials.signature:
            with self._bodies.share() as share:
                await self._bodies.read(request, credentials.signature, share)
        if "Upgrade" in request.headers:  # Codex tries a WebSocket first, and this status makes it use HTTP at once.
            return web.Response(status=426)
        if facts:
            raise GatewayError("Send the request with POST.", ErrorClass.INVALID_REQUEST, 405)
        raise GatewayError("This gateway does not serve this path.", ErrorClass.NOT_FOUND)

    def _abandon(self, request: web.BaseRequest, format_name: str) -> web.Response:
        """Close with no proper ending, so that what the caller has cannot pass for the whole answer."""
        self._metrics.ended(format_name, "disconnected")
        if request.transport:
            request.transport.abort()
        return web.Response(status=500)
