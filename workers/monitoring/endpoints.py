"""A service's web port: /metrics, /healthz and /readyz, and nothing else."""

import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web

from milena.topics.exceptions import SetupError
from milena.workers.monitoring.service_metrics import ServiceMetrics

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@asynccontextmanager
async def serve_endpoints(
    host: str, port: int, metrics: ServiceMetrics, ready: Callable[[], bool], trouble: Callable[[], str | None]
) -> AsyncIterator[None]:
    """Served from the service's own event loop, so one that hangs fails its probes."""

    async def scrape(request: web.Request) -> web.Response:
        return web.Response(body=await metrics.render(), headers={"Content-Type": _CONTENT_TYPE})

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
        with explaining_port_errors("serve metrics", host, port, "--metrics-host or --metrics-port"):
            await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()


@contextmanager
def explaining_port_errors(purpose: str, host: str, port: int, flags: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise SetupError(f"cannot {purpose} on {host}:{port}: {cause}. Choose another with {flags}.") from None
