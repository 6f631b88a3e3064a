"""The routes of a router's HTTP port."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

from shardkv_gateway.dynamodb.port.supervisor import DynamoDbPort
from shardkv_gateway.meters import RequestMeter
from shardkv_gateway.ports import Ports, ServingOptions
from shardkv_gateway.recorder import Recorder
from shardkv_gateway.tokens import authorize
from shardkv_gateway.web import WebPort, read_body
from shardkv_net.commands import Call
from shardkv_net.feed import MapFeed
from shardkv_proto.errors import Error
from shardkv_proto.records import Token
from shardkv_router.admin import Admin
from shardkv_router.dashboard.metrics import measure
from shardkv_router.monitoring.history import History
from shardkv_router.peers import Peers

PAGE = Path(__file__).parent / "page"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_STATUSES = {
    "InvalidRequest": 400,
    "Denied": 403,
    "NotFound": 404,
    "ConditionFailed": 409,
    "Unavailable": 503,
    "OutcomeUnknown": 504,
}


@asynccontextmanager
async def dashboard(
    options: ServingOptions,
    ports: Ports,
    feed: MapFeed,
    peers: Peers,
    admin: Admin,
    recorder: Recorder,
    relays: RequestMeter,
    dynamodb: DynamoDbPort | None,
) -> AsyncIterator[str]:
    """Yields its URL."""
    port = WebPort(
        options, ports.clients.gate, ports.address, partial(measure, feed, admin, relays, dynamodb)
    )
    port.app.router.add_post("/api", partial(_command, port, admin, recorder))
    for path in PAGE.iterdir():
        if path.suffix in _TYPES:
            route = f"/{path.name}".removesuffix("index.html")
            port.app.router.add_get(route, partial(_file, path.read_bytes(), _TYPES[path.suffix]))
    admin.history = History(feed.map)
    async with port.serving("dashboard") as url:
        recording = asyncio.create_task(admin.history.record(peers))
        recording.add_done_callback(lambda task: task.cancelled() or task.result())  # Logs a fault.
        try:
            yield url
        finally:
            recording.cancel()


async def _file(body: bytes, content_type: str, request: web.Request) -> web.Response:
    """The page's files hold nothing of the cluster, and so need no token."""
    return web.Response(body=body, content_type=content_type, charset="utf-8")


async def _command(
    port: WebPort, admin: Admin, recorder: Recorder, request: web.Request
) -> web.Response:
    async with port.admitting(request) as token:
        if request.content_type != "application/json":  # Which no other site's form can send.
            raise web.HTTPUnsupportedMediaType(text="a command is application/json")
        call = Call(await read_body(request), address=request.remote or "")
        try:
            async with recorder.noting_denial(call, token):
                answer = await admin.from_client(authorize(call, token))
        except Error as error:
            return web.Response(status=_STATUSES.get(type(error).__name__, 500), text=str(error))
    return web.Response(body=answer, content_type="application/json", headers=_about(token))


def _about(token: Token | None) -> dict[str, str]:
    """So that the page offers only what the token may do."""
    if token is None:
        return {}
    facts = {
        "Shardkv-Role": token.role,
        "Shardkv-Tables": quote(",".join(token.tables), safe=",*"),
        "Shardkv-Expires": str(token.expires_ms or ""),
    }
    return {name: value for name, value in facts.items() if value}
