"""The child's hold on the cluster, and the order in which it starts and stops."""

import asyncio
import signal
import socket
from functools import partial
from pathlib import Path

from shardkv.aio import Database
from shardkv.internal.connection import Connection
from shardkv_gateway.confinement import Confinements
from shardkv_gateway.dynamodb.api import Api
from shardkv_gateway.dynamodb.port.child import Counts, Options
from shardkv_gateway.dynamodb.port.commands import Commands
from shardkv_gateway.dynamodb.port.connections import Acceptor
from shardkv_gateway.dynamodb.port.handler import Handler
from shardkv_gateway.dynamodb.port.signatures import Signatures
from shardkv_gateway.origins import Origins
from shardkv_gateway.recorder import Recorder
from shardkv_net import commands
from shardkv_net.commands import Call
from shardkv_net.credentials import PLAIN, Credentials, read_aws_key
from shardkv_net.feed import MapFeed, follow
from shardkv_net.link import NodeLinks
from shardkv_proto.access import REQUEST_TOKENS_TABLE
from shardkv_proto.protocol import Service

TIMEOUT_SECONDS = 10.0
_STOP_GRACE_S = 0.5


async def serve(options: Options, counts: Counts) -> None:
    """Until SIGTERM."""
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    folder = Path(options.tls) if options.tls else None
    credentials = Credentials.of_member(folder) if folder else PLAIN
    feed = MapFeed()
    links = NodeLinks(feed, credentials, as_member=True)
    to_router = Commands(partial(_command, feed, credentials))
    connection = Connection(feed, links.to, to_router.send, TIMEOUT_SECONDS)
    guard = Signatures(feed, read_aws_key(folder)) if folder else Origins(options.addresses)
    confinements = Confinements(feed, connection, to_router.send, REQUEST_TOKENS_TABLE)
    api = Api(Database(lambda: connection), confinements)
    handler = Handler(api, guard, counts, Recorder(feed, credentials))
    listener = socket.socket(fileno=options.listener)
    acceptor = Acceptor(listener, credentials.serving_clients, handler.handle, counts)

    async def accept() -> None:
        while not feed.map.cluster:
            await feed.changed()
        await acceptor.run()

    following = asyncio.create_task(follow(feed, [options.router], credentials, as_member=True))
    accepting = asyncio.create_task(accept())
    ended, _ = await asyncio.wait(
        [following, accepting, asyncio.create_task(stopping.wait())],
        return_when=asyncio.FIRST_COMPLETED,
    )
    accepting.cancel()
    await acceptor.stop(_STOP_GRACE_S)
    ended.pop().result()


async def _command(feed: MapFeed, credentials: Credentials, call: Call) -> bytes:
    sources = [feed.source] if feed.source else []
    return await commands.send(sources, credentials, Service.COMMAND, call)
