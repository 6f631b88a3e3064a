"""Real gateways in the test's own loop, in front of nodes whose every answer the test decides."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import msgspec

import shardkv
from shardkv_gateway.gateway import Gateway
from shardkv_gateway.listener import Port
from shardkv_gateway.tokens import Gate
from shardkv_net import commands
from shardkv_net.credentials import PLAIN
from shardkv_net.feed import MapFeed
from shardkv_proto import admin, records
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.operations import Status
from shardkv_proto.requests import Reply

TABLE = records.Table(
    id=1,
    name="t",
    schema=Schema.parse(range="id:int"),
    replicas=2,
    partitioning=records.Partitioning(policy="fixed"),
    layout=1,
)


def position(key):
    return TABLE.schema.position([key])


def written(*statuses):
    """A reply to writes."""
    count = len(statuses)
    return Reply(statuses=statuses, versions=[7] * count, values=[b""] * count)


def refused(status=Status.RETRY, message="not now", **fields):
    return Reply(status=status, message=message, **fields)


@asynccontextmanager
async def serving(gateway):
    """One port stands for both the client's and the peer's."""
    port = Port("127.0.0.1:0", PLAIN, Gate(gateway.feed))
    gateway.add_to(port, port.address)
    await port.start()
    try:
        yield port.address, port
    finally:
        await gateway.close()
        await port.stop(None)


class Node:
    """Answers with `script(request)`, if there is one, and otherwise waits for the test."""

    def __init__(self):
        self.script = None
        self.seen = []
        self._waiting = asyncio.Queue()

    def serve(self, request, respond):
        self.seen.append(request)
        if self.script:
            respond(self.script(request))
        else:
            self._waiting.put_nowait((request, respond))

    async def next(self):
        return await asyncio.wait_for(self._waiting.get(), 30)


class ScriptedCluster:
    """A router, and nodes a and b. One partition holds all of table t, and a is its primary."""

    def __init__(self, stack):
        self.feed = MapFeed()
        self.a, self.b = Node(), Node()
        self.on_command = self._revision
        self._stack = stack

    async def start(self, cluster_id):
        self.address, _ = await self._serve(admin=self._admin)
        router = records.Router(
            address=self.address, peer_address=self.address, version="", controller=True
        )
        self.publish(
            records.Cluster(id=cluster_id, metadata="", default_replicas=2, routers=(router,))
        )
        for name, node in (("a", self.a), ("b", self.b)):
            node.address, node.server = await self._serve(node=name, serve=node.serve)
            where = {"address": node.address, "peer_address": node.address, "zone": ""}
            self.publish(records.Node(id=name, name=name, version="", **where))
        self.publish(self.partition(1, "a"), TABLE)
        self.feed.set_live(True)

    @staticmethod
    def partition(id, primary, **bounds):
        copies = {"copies": 2, "replicas": ("a", "b"), "in_sync": ("a", "b")}
        return records.Partition(
            id=id, layout=1, version=1, epoch=1, primary=primary, **copies, **bounds
        )

    def publish(self, *changed, deleted=()):
        changes = {records.key_of(record): records.encode_record(record) for record in changed}
        self.feed.publish(self.feed.map.revision + 1, dict.fromkeys(deleted, b"") | changes)

    def change_node(self, name, **fields):
        self.publish(msgspec.structs.replace(self.feed.map.nodes[name], **fields))

    def silent_address(self):
        """One that accepts connections and never speaks, as a frozen process does."""
        listener = self._stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        return f"127.0.0.1:{listener.getsockname()[1]}"

    async def connect(self, address=None, **options):
        client = shardkv.aio.connect(address or self.address, **options)
        return await self._stack.enter_async_context(client)

    async def table(self, address=None, **options):
        return await (await self.connect(address, **options)).table("t")

    async def _serve(self, **options):
        return await self._stack.enter_async_context(serving(Gateway(self.feed, PLAIN, **options)))

    async def _admin(self, call):
        return await commands.answer(admin.AnyCommand, self.on_command, call)

    async def _revision(self, command):
        return admin.Revision(self.feed.map.revision)


@asynccontextmanager
async def scripted_cluster(cluster_id="ours"):
    async with AsyncExitStack() as stack:
        cluster = ScriptedCluster(stack)
        await cluster.start(cluster_id)
        yield cluster
