"""Lets the calls under way finish when a gateway stops, also those whose requests are still arriving.

aiohttp reads nothing more from a connection that it has been told to close. Such a request would wait in vain for the
rest of its body, and the gateway with it. So each connection is told only once its request is whole.
"""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web

_LOOK_SECONDS = 0.05


class Draining:
    """Give this to the server as its handler."""

    def __init__(self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> None:
        self._handler = handler
        self._requests: dict[object, web.BaseRequest] = {}  # by connection

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        self._requests[request.protocol] = request
        try:
            return await self._handler(request)
        finally:
            del self._requests[request.protocol]

    async def finish(self, server: web.Server, timeout: float) -> None:
        """Call it once the server has stopped listening."""
        await asyncio.sleep(_LOOK_SECONDS)  # One that has only just been accepted would not hear that it is to close.
        await asyncio.gather(*(self._close(connection, timeout) for connection in server.connections))

    async def _close(self, connection: web.RequestHandler, timeout: float) -> None:
        while (request := self._requests.get(connection)) is not None and not request.content.is_eof():
            await asyncio.sleep(_LOOK_SECONDS)
        connection.close()
        await connection.shutdown(timeout)
