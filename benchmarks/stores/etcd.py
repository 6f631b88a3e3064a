"""Three members of etcd, called at the leader through aetcd's bare gRPC stubs."""

import platform
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from typing import Any

import grpc
from aetcd import rpc

from benchmarks.stores.contender import Contender
from benchmarks.stores.servers import (
    LOAD_BATCH_ROWS,
    Servers,
    decode,
    encode,
    in_batches,
    program,
    temporary_servers,
)
from shardkv_deploy.bench.data import Row
from shardkv_deploy.bench.store import Table
from shardkv_deploy.processes import HOST

MEMBERS = ("etcd1", "etcd2", "etcd3")
CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]
# A write passed on to a dead leader hangs for seconds, so a caller does best to give up early.
_ATTEMPT_S = 0.1


class EtcdTable:
    def __init__(self, store: "Etcd", prefix: bytes) -> None:
        self._store = store
        self.prefix = prefix

    async def get(self, key: str) -> Any:
        found = (await self._store.kv.Range(rpc.RangeRequest(key=self.prefix + key.encode()))).kvs
        return decode(found[0].value) if found else None

    async def get_many(self, keys: list[str]) -> list[Row | None]:
        request = rpc.TxnRequest()
        for key in keys:
            request.success.add().request_range.key = self.prefix + key.encode()
        answers = (await self._store.kv.Txn(request)).responses
        return [
            decode(found[0].value) if (found := answer.response_range.kvs) else None
            for answer in answers
        ]

    async def put(self, row: Row) -> None:
        key = self.prefix + row["key"].encode()
        await self._store.kv.Put(rpc.PutRequest(key=key, value=encode(row)))

    async def put_many(self, rows: Iterable[Row]) -> None:
        await in_batches(rows, lambda batch: self._store.kv.Txn(self.transaction(batch)))

    async def scan(self, start: str, end: str) -> list[Row]:
        request = rpc.RangeRequest(
            key=self.prefix + start.encode(), range_end=self.prefix + end.encode()
        )
        return [decode(each.value) for each in (await self._store.kv.Range(request)).kvs]

    def transaction(self, rows: list[Row]) -> Any:
        request = rpc.TxnRequest()
        for row in rows:
            put = request.success.add().request_put
            put.key, put.value = self.prefix + row["key"].encode(), encode(row)
        return request


class Etcd(Contender):
    def __init__(
        self, servers: Servers, addresses: dict[str, str], channels: dict[str, grpc.aio.Channel]
    ) -> None:
        self.addresses = addresses
        self.kv: Any = None  # The leader's.
        self._servers = servers
        self._channels = channels
        self._tables = count()

    async def create_table(self, ordered: bool) -> EtcdTable:
        return EtcdTable(self, b"%d/" % next(self._tables))

    def pids(self) -> list[int]:
        return self._servers.pids()

    async def leader(self) -> str:
        leader = await self._servers.until(self._agreed_leader, grpc.RpcError)
        self.kv = rpc.KVStub(self._channels[leader])
        return leader

    def kill(self, server: str) -> None:
        self._servers.kill(server)

    async def revive(self, server: str) -> None:
        self._servers.start(server)
        await self.leader()

    async def put_despite(self, server: str, table: Table, rows: list[Row]) -> None:
        assert isinstance(table, EtcdTable)
        survivor = rpc.KVStub(next(c for name, c in self._channels.items() if name != server))
        request = table.transaction(rows)
        await self._servers.until(lambda: survivor.Txn(request, timeout=_ATTEMPT_S), grpc.RpcError)

    async def _agreed_leader(self) -> str | None:
        names, leaders = {}, set()
        for name, channel in self._channels.items():
            await rpc.KVStub(channel).Range(rpc.RangeRequest(key=b"caught up"), timeout=2)
            status = await rpc.MaintenanceStub(channel).Status(rpc.StatusRequest(), timeout=2)
            names[status.header.member_id] = name
            leaders.add(status.leader)
            self.version = status.version
        return names.get(leaders.pop()) if len(leaders) == 1 else None


@asynccontextmanager
async def start() -> AsyncIterator[Etcd]:
    binary = program("etcd", "etcd", ["etcd-server"])
    async with AsyncExitStack() as stack:
        servers = stack.enter_context(temporary_servers())
        if platform.machine() == "aarch64":
            servers.environment["ETCD_UNSUPPORTED_ARCH"] = "arm64"
        peers = {name: f"http://{HOST}:{servers.ports.claim()}" for name in MEMBERS}
        addresses, channels = {}, {}
        for name, peer in peers.items():
            address = addresses[name] = f"{HOST}:{servers.ports.claim()}"
            servers.commands[name] = [
                str(binary),
                f"--name={name}",
                f"--listen-client-urls=http://{address}",
                f"--advertise-client-urls=http://{address}",
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster={','.join(map('='.join, peers.items()))}",
                f"--max-txn-ops={LOAD_BATCH_ROWS}",
                f"--quota-backend-bytes={8 << 30}",
                "--logger=zap",
                "--log-level=error",
            ]
            servers.start(name)
            channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
            channels[name] = await stack.enter_async_context(channel)
        store = Etcd(servers, addresses, channels)
        await store.leader()
        yield store
