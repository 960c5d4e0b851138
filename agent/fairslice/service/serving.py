"""The HTTP endpoints that the agent and the controller both have."""

import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from fairslice.core.errors import InputError

log = logging.getLogger(__name__)

Address = tuple[str, int]

# The API server keeps no larger object, and an admission review holds two.
MAX_BODY_BYTES = 8 << 20


@contextlib.asynccontextmanager
async def serving(
    routes: Iterable[web.RouteDef], address: Address, flag: str, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    """`flag` is the option that gave the address."""
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.add_routes(routes)
    runner, (host, port) = web.AppRunner(app, access_log=None, shutdown_timeout=1), address
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host or None, port, ssl_context=tls, backlog=1024).start()
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot serve on {host}:{port} ({error}): change {flag}") from None
        paths = ", ".join(resource.canonical for resource in app.router.resources())
        log.info("serving %s on port %d", paths, runner.addresses[0][1])
        yield
    finally:
        await runner.cleanup()


def status_routes(
    scrape: Callable[[], Awaitable[bytes]], missing_parts: Callable[[], list[str]]
) -> list[web.RouteDef]:
    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=await scrape(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def alive(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        if missing := missing_parts():
            return web.Response(status=503, text=f"waiting for: {', '.join(missing)}\n")
        return web.Response(text="ok\n")

    return [web.get("/metrics", metrics), web.get("/healthz", alive), web.get("/readyz", ready)]
