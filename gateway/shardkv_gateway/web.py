"""The HTTP port of a router or a node, with the client port's TLS, tokens and roles."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric

from shardkv_gateway.metrics import render
from shardkv_gateway.origins import FOREIGN, Origins, is_foreign, is_our_fault
from shardkv_gateway.ports import ServingOptions
from shardkv_gateway.tokens import Gate, Refusal
from shardkv_net.addresses import advertised, split_address
from shardkv_net.credentials import IDENTITY_FILE
from shardkv_proto.errors import Error
from shardkv_proto.protocol import Service
from shardkv_proto.records import Token

log = logging.getLogger(__name__)
log.addFilter(is_our_fault)

BODY_BYTES_MAX = 1 << 20
REQUESTS_MAX = 64  # Let in and not yet answered.
HEAD_WITHIN_S = 10.0  # From a connection's start, or its last answer.
BODY_WITHIN_S = 10.0
_STOP_GRACE_S = 0.2
_ADMITTED_AS = Service.COMMAND  # Metrics tell no more than the status does.

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_REFUSALS: dict[str, type[web.HTTPException]] = {
    "token": web.HTTPUnauthorized,
    "stale": web.HTTPServiceUnavailable,
}


class WebPort:
    """Serves /metrics. Add other routes to `app` before `serving`."""

    def __init__(
        self,
        options: ServingOptions,
        gate: Gate,
        address: str,
        measure: Callable[[], Awaitable[Iterable[Metric]]],
    ) -> None:
        """`address` is where clients reach this member, and so holds one of its names."""
        assert options.http
        self.app = web.Application(middlewares=[self._check_origin], client_max_size=BODY_BYTES_MAX)
        self.app.router.add_get("/metrics", self._metrics)
        self.app.on_response_prepare.append(_add_headers)
        self._options = options
        self._listen = options.http
        self._gate = gate
        self._measure = measure
        self._admitted = 0
        own = (address, options.http, advertised(options.http, options.http_advertise))
        self._origins = Origins(own)

    @asynccontextmanager
    async def serving(self, what: str) -> AsyncIterator[str]:
        """Yields its URL."""
        tls = None
        if self._options.tls:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            tls.load_cert_chain(self._options.tls / IDENTITY_FILE)
        host, port = split_address(self._listen)
        runner = web.AppRunner(
            self.app,
            logger=log,
            access_log=None,
            keepalive_timeout=HEAD_WITHIN_S,
            shutdown_timeout=_STOP_GRACE_S,
        )
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host.strip("[]"), port, ssl_context=tls).start()
            except OSError as error:
                reason = str(error.strerror).rpartition(": ")[2]
                raise Error(f"cannot listen on {self._listen}: {reason}") from None
            address = advertised(f"{host}:{runner.addresses[0][1]}", self._options.http_advertise)
            url = f"{'https' if tls else 'http'}://{address}"
            log.info("%s at %s", what, url)
            yield url
        finally:
            await runner.cleanup()

    @asynccontextmanager
    async def admitting(self, request: web.Request) -> AsyncIterator[Token | None]:
        """The caller's token, once it is let in. None if the cluster asks for none."""
        metadata = {"authorization": request.headers.get("Authorization", "")}
        if not metadata["authorization"].isascii():
            raise web.HTTPBadRequest(text="the token is malformed")
        verdict = await self._gate.admit(_ADMITTED_AS, metadata)
        if isinstance(verdict, Refusal):
            kind = _REFUSALS.get(verdict.cause, web.HTTPForbidden)
            raise kind(text=verdict.reason, headers={"WWW-Authenticate": "Bearer"})
        if self._admitted >= REQUESTS_MAX:
            raise web.HTTPServiceUnavailable(text=f"{REQUESTS_MAX} requests are under way already")
        self._admitted += 1
        try:
            yield verdict
        finally:
            self._admitted -= 1

    @web.middleware
    async def _check_origin(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._origins.names_us(request):
            raise web.HTTPForbidden(text="that is not this server's name: see --http-advertise")
        is_link = (request.method, request.path) == ("GET", "/") and "Origin" not in request.headers
        if is_foreign(request) and not is_link:
            raise web.HTTPForbidden(text=FOREIGN)
        return await handler(request)

    async def _metrics(self, request: web.Request) -> web.Response:
        async with self.admitting(request) as token:
            if token and (limit := token.limit):
                raise web.HTTPForbidden(text=limit.refusal("read the whole cluster's metrics"))
            body = render(await self._measure())
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


async def read_body(request: web.Request) -> bytes:
    """With a deadline, or stalled uploads would hold every place that `admitting` has."""
    try:
        async with asyncio.timeout(BODY_WITHIN_S):
            return await request.read()
    except TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body took over {BODY_WITHIN_S:g} s") from None


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
