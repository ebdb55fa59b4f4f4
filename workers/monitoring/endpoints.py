"""A service's web port: /metrics, /healthz and /readyz, and nothing else."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol

from aiohttp import web

from milena.topics.exceptions import SetupError
from milena.workers.monitoring.metrics import CONTENT_TYPE


class Scrapable(Protocol):
    def render(self) -> bytes: ...


@asynccontextmanager
async def serve_endpoints(
    host: str, port: int, metrics: Scrapable, ready: Callable[[], bool], trouble: Callable[[], str | None]
) -> AsyncIterator[None]:
    """Served from the service's own event loop, so one that hangs fails its probes."""

    async def scrape(request: web.Request) -> web.Response:
        return web.Response(body=metrics.render(), headers={"Content-Type": CONTENT_TYPE})

    async def health(request: web.Request) -> web.Response:
        cause = trouble()
        return web.Response(text=f"{cause or 'ok'}\n", status=503 if cause else 200)

    async def readiness(request: web.Request) -> web.Response:
        return web.Response(text="ok\n") if ready() else web.Response(text="not ready\n", status=503)

    site = web.Application()
    site.add_routes([web.get("/metrics", scrape), web.get("/healthz", health), web.get("/readyz", readiness)])
    runner = web.AppRunner(site, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise SetupError(
                f"cannot serve metrics on {host}:{port}: {cause}. Choose another with --metrics-host or --metrics-port."
            ) from None
        yield
    finally:
        await runner.cleanup()
