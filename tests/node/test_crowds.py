"""Crowds of callers that stall, vanish or idle, against the memory of real processes."""

import asyncio
import gc
import resource
import sys
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

import grpc
import pytest

from shardkv_deploy.chaos.probes import BareSession
from shardkv_deploy.testing import temporary_cluster
from shardkv_net.addresses import split_address
from shardkv_net.credentials import MEMBER_NAME, PLAIN, Credentials
from shardkv_net.wire import KNOCK, frame
from shardkv_proto.encoding.keys import END
from shardkv_proto.protocol import Service
from shardkv_proto.requests import Hello, Request, Scan
from shardkv_proto.v1 import kv_pb2 as kv
from tests.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

MB = 1_000_000
GROWTH_BYTES_MAX = 90 * MB  # What callers may hold, and what it takes to make their replies.
MEMORY_BYTES_MAX = 300 * MB
KEPT_BYTES_MAX = 30 * MB
ROW = bytes(MB)


def memory(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


@pytest.fixture(scope="module", params=["tls", pytest.param("plain", marks=pytest.mark.soak)])
def target(request):
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(limit, 16_384), limit))
    with (
        temporary_cluster(nodes=1, secure=request.param == "tls") as cluster,
        cluster.connect(timeout=60) as db,
    ):
        table = db.create_table("t", range="k:int", replicas=1)
        table.put_many({"k": k, "v": ROW} for k in range(4))
        credentials = PLAIN
        if request.param == "tls":
            token = (cluster.secrets / "admin.token").read_text().strip()
            credentials = Credentials.of_client(token, cluster.secrets / "ca.pem")
        with closing(BareSession(cluster.address_of("node1"), 60, credentials)) as session:
            scan = Request(session.greeting.node, table.record.layout, Scan(b"", END))
        yield cluster, credentials, scan


class Crowd:
    """Each public method is one caller."""

    def __init__(self, stack, address, credentials, scan):
        self._stack, self._address = stack, address
        self._credentials, self._scan = credentials, scan

    async def idle(self, service=Service.SESSION):
        reader, writer = await asyncio.open_connection(*split_address(self._address))
        self._stack.callback(lambda: writer.transport.abort())
        writer.write(KNOCK)
        if tls := self._credentials.calling:
            await writer.start_tls(tls, server_hostname=MEMBER_NAME)
        writer.write(frame(Hello(service, dict(self._credentials.metadata))))
        await reader.read(1)
        return writer

    async def reader(self):
        (await self.idle()).write(frame(self._scan) * 2)

    async def flooder(self):
        (await self.idle()).write(frame(self._scan) * 2 + frame(Request("", 0, ("x",))) * 3_000)

    async def writer(self):
        writer = await self.idle()
        writer.write((4 * MB).to_bytes(4) + ROW)
        return writer

    async def vanisher(self):
        (await self.writer()).close()

    async def follower(self):
        await self.idle(Service.MAP)

    async def commander(self):
        (await self.idle(Service.COMMAND)).write((4 * MB).to_bytes(4) + ROW)

    async def grpc_idle(self):
        await self._call("grpc.health.v1.Health/Watch").read()

    async def grpc_reader(self):
        await self._call("shardkv.v1.Kv/Scan", kv.ScanRequest(table="t")).initial_metadata()

    async def grpc_getter(self):
        get = kv.GetRequest(table="t", key=[kv.Value(integer=1)])
        await self._call("shardkv.v1.Kv/Get", get).initial_metadata()

    async def grpc_batch_getter(self):
        keys = [{"values": [{"integer": n}]} for n in range(8)]
        request = kv.GetManyRequest(table="t", keys=keys)
        await self._call("shardkv.v1.Kv/GetMany", request).initial_metadata()

    async def grpc_follower(self):
        """It reads its first cursor, and not the large change that follows."""
        get = kv.GetRequest(table="t", key=[kv.Value(integer=0)], fields=["k"])
        row = kv.GetReply.FromString(await self._call("shardkv.v1.Kv/Get", get).read()).row
        request = kv.ChangesRequest(tables=["t"], since={"version": row.version - 1}, follow=True)
        await self._call("shardkv.v1.Kv/Changes", request).read()

    async def grpc_writer(self):
        """Its link goes dead in the midst of the request."""

        async def relay(reader, writer):
            inner_reader, inner_writer = await asyncio.open_connection(
                *split_address(self._address)
            )
            for each in (writer, inner_writer):
                self._stack.callback(lambda each=each: each.transport.abort())
            self._stack.callback(asyncio.create_task(copy(inner_reader, writer, 1 << 30)).cancel)
            await copy(reader, inner_writer, MB * 9 // 10)
            stalled.set()

        stalled = asyncio.Event()
        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        self._stack.callback(server.close)
        put = kv.PutRequest(table="t", fields={"v": kv.Value(binary=ROW)})
        call = self._call(
            "shardkv.v1.Kv/Put", put, f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        )
        call.add_done_callback(lambda _: stalled.set())
        await stalled.wait()

    def _call(self, method, request=None, address=None):
        options = [
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.http2.bdp_probe", 0),  # Or it would take replies that nobody reads.
            ("grpc.ssl_target_name_override", MEMBER_NAME),
        ]
        if authority := self._credentials.authority:
            tls = grpc.ssl_channel_credentials(authority)
            channel = grpc.aio.secure_channel(address or self._address, tls, options)
        else:
            channel = grpc.aio.insecure_channel(address or self._address, options)
        self._stack.push_async_callback(channel.close)
        data = request.SerializeToString() if request else b""
        start = channel.unary_stream(f"/{method}")
        self._stack.callback((call := start(data, metadata=self._credentials.metadata)).cancel)
        return call


async def copy(reader, writer, bytes_max):
    with suppress(OSError):
        while bytes_max > 0 and (data := await reader.read(1 << 16)):
            writer.write(data)
            bytes_max -= len(data)
        if bytes_max > 0:
            writer.close()


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


@pytest.mark.parametrize(
    ("entry", "caller", "count"),
    [
        ("node1", "writer", 150),
        ("router1", "reader", 100),
        soak("node1", "reader", 300),
        soak("node1", "flooder", 100),
        soak("node1", "vanisher", 300),
        soak("node1", "idle", 3_000),
        soak("router1", "follower", 2_000),
        soak("router1", "commander", 150),
        soak("node1", "grpc_idle", 1_200),
        soak("node1", "grpc_reader", 150),
        soak("router1", "grpc_getter", 150),
        soak("node1", "grpc_writer", 150),
        soak("node1", "grpc_batch_getter", 150),
        soak("node1", "grpc_follower", 150),
    ],
)
async def test_memory_is_bounded_and_comes_back_and_others_are_served(target, entry, caller, count):
    cluster, credentials, scan = target
    pid, address = cluster.pid(entry), cluster.address_of(entry)
    before, peaks = memory(pid), []

    async def watch():
        while True:
            peaks.append(memory(pid))
            await asyncio.sleep(0.01)

    def behave(table):
        assert [row["v"] for row in table.scan(limit=3)] == [ROW] * 3
        assert table.update(0, add={"n": 1})["v"] == ROW

    route = "router" if entry == "router1" else "direct"
    with cluster.connect(timeout=60, route=route) as db:
        behave(table := db.table("t"))
        async with AsyncExitStack() as stack:
            stack.callback(asyncio.create_task(watch()).cancel)
            join = getattr(Crowd(stack, address, credentials, scan), caller)
            joined = await asyncio.gather(*(join() for _ in range(count)), return_exceptions=True)
            failures = {type(each) for each in joined if isinstance(each, Exception)}
            assert all(issubclass(each, OSError | grpc.RpcError) for each in failures)
            await asyncio.to_thread(behave, table)
    del joined
    gc.collect()  # A closed gRPC channel stays connected for as long as one of its calls is kept.
    assert max(peaks) < min(MEMORY_BYTES_MAX, before + GROWTH_BYTES_MAX + count * 100_000)
    await asyncio.to_thread(wait_until, lambda: memory(pid) < before + KEPT_BYTES_MAX)
    assert cluster.pid(entry) == pid
