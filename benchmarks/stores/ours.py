"""A local shardkv cluster, through each of its public clients."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import shardkv
from benchmarks.stores.contender import Contender
from shardkv import aio
from shardkv_deploy.bench.data import Row
from shardkv_deploy.bench.store import Shardkv, Store, Table
from shardkv_deploy.local import LocalCluster
from shardkv_deploy.testing import temporary_cluster
from shardkv_proto import __version__

TIMEOUT_S = 60
_HAND_BACK_S = 3.0  # Primaries spread out again after a failure.


class BlockingTable:
    def __init__(self, table: shardkv.Table) -> None:
        self._table = table

    async def get(self, key: str) -> Any:
        return self._table.get(key)

    async def get_many(self, keys: list[str]) -> Sequence[Row | None]:
        return self._table.get_many(keys)

    async def put(self, row: Row) -> None:
        self._table.put(row)

    async def put_many(self, rows: Iterable[Row]) -> None:
        self._table.put_many(rows)

    async def scan(self, start: str, end: str) -> Sequence[Row]:
        return list(self._table.scan(gte=start, lt=end))


class LocalShardkv(Shardkv, Contender):
    version = __version__

    def __init__(self, cluster: LocalCluster, db: aio.Database) -> None:
        super().__init__(db)
        self.cluster = cluster

    def pids(self) -> list[int]:
        return [pid for member in self.cluster.state.members if (pid := member.pid)]

    async def leader(self) -> str:
        return max((await self.db.status()).nodes, key=lambda node: node.primaries).name

    def kill(self, server: str) -> None:
        self.cluster.kill(server)

    async def revive(self, server: str) -> None:
        await asyncio.to_thread(self.cluster.start, server)
        await asyncio.to_thread(self.cluster.wait_healthy)
        await asyncio.sleep(_HAND_BACK_S)


class ThreadedShardkv(Store):
    """The same cluster, through one blocking client."""

    threads = 16

    def __init__(self, store: LocalShardkv, db: shardkv.Database) -> None:
        self._store = store
        self._db = db

    async def create_table(self, ordered: bool) -> Table:
        return BlockingTable(self._db.table((await self._store.create_table(ordered)).table.name))

    def pids(self) -> list[int]:
        return self._store.pids()


def connect(cluster: LocalCluster, route: shardkv.Route = "direct") -> aio.Database:
    """Any credentials in the environment are for another cluster."""
    return aio.connect(cluster.address, timeout=TIMEOUT_S, route=route, token="", ca="")


@asynccontextmanager
async def start(nodes: int = 3) -> AsyncIterator[LocalShardkv]:
    with temporary_cluster(nodes) as cluster:
        async with connect(cluster) as db:
            yield LocalShardkv(cluster, db)
