"""Accounts in each store, and its best way to do a transfer: read two rows, and write both.

Each reads both rows in one request, and commits durably to a second copy. After a conflict each
waits in the same way before it tries again.
"""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from typing import Any, NamedTuple, Protocol

from benchmarks.stores import ours
from benchmarks.stores.servers import decode, encode
from shardkv import aio

OPENING_BALANCE = 1_000
_BACK_OFF_S, _DOUBLINGS_MAX = 0.002, 6


class Bank(Protocol):
    async def transfer(self, caller: int, payer: int, payee: int) -> int:
        """Moves 1. Returns how many attempts that took."""

    async def balances(self) -> list[int]:
        """By account."""


class Store(NamedTuple):
    version: str
    pids: Callable[[], list[int]]
    open_bank: Callable[[int], Awaitable[Bank]]  # With so many accounts.
    get_ready: Callable[[], Awaitable[object]] | None = None


async def _back_off(attempts: int) -> None:
    await asyncio.sleep(random.uniform(0, _BACK_OFF_S * 2 ** min(attempts, _DOUBLINGS_MAX)))


class ShardkvBank:
    def __init__(self, db: aio.Database, table: aio.Table) -> None:
        self._db, self._table = db, table

    async def transfer(self, caller: int, payer: int, payee: int) -> int:
        table, attempts = self._table, 0

        async def move(tx: aio.Transaction) -> int:
            nonlocal attempts
            attempts += 1
            one, other = await tx.get_many(table, [payer, payee])
            assert one is not None
            assert other is not None
            tx.put(table, {"id": payer, "balance": one["balance"] - 1})
            tx.put(table, {"id": payee, "balance": other["balance"] + 1})
            return attempts

        return await self._db.transact(move)

    async def balances(self) -> list[int]:
        rows = {row["id"]: row["balance"] async for row in self._table.scan()}
        return [balance for _, balance in sorted(rows.items())]


@asynccontextmanager
async def shardkv(callers: int) -> AsyncIterator[Store]:
    async with ours.start() as store:

        async def open_bank(accounts: int) -> Bank:
            table = await store.db.create_table(f"accounts{accounts}", hash="id:int")
            await table.put_many({"id": id, "balance": OPENING_BALANCE} for id in range(accounts))
            return ShardkvBank(store.db, table)

        yield Store(store.version, store.pids, open_bank)


class EtcdBank:
    """One request reads both rows. Another writes both, if neither's revision has changed."""

    def __init__(self, store: Any, prefix: bytes) -> None:
        from aetcd import rpc

        self._store, self._prefix, self._rpc = store, prefix, rpc

    async def transfer(self, caller: int, payer: int, payee: int) -> int:
        rpc, kv, attempts = self._rpc, self._store.kv, 0
        read = rpc.TxnRequest()
        for id in payer, payee:
            read.success.add().request_range.key = b"%s%09d" % (self._prefix, id)
        while True:
            attempts += 1
            write = rpc.TxnRequest()
            for answer, change in zip((await kv.Txn(read)).responses, (-1, 1), strict=True):
                found = answer.response_range.kvs[0]
                row = decode(found.value)
                row["balance"] += change
                write.compare.add(key=found.key, target="MOD", mod_revision=found.mod_revision)
                put = write.success.add().request_put
                put.key, put.value = found.key, encode(row)
            if (await kv.Txn(write)).succeeded:
                return attempts
            await _back_off(attempts)

    async def balances(self) -> list[int]:
        request = self._rpc.RangeRequest(key=self._prefix, range_end=self._prefix + b"\xff")
        return [decode(each.value)["balance"] for each in (await self._store.kv.Range(request)).kvs]


@asynccontextmanager
async def etcd(callers: int) -> AsyncIterator[Store]:
    from benchmarks.stores import etcd  # A peer's client is needed only if that peer is.

    async with etcd.start() as store:

        async def open_bank(accounts: int) -> Bank:
            table = await store.create_table(ordered=True)
            rows = ({"key": f"{id:09}", "balance": OPENING_BALANCE} for id in range(accounts))
            await table.put_many(rows)
            return EtcdBank(store, table.prefix)

        yield Store(store.version, store.pids, open_bank, store.leader)


class PostgresBank:
    """Each caller has a connection. It updates in order of key, so that none deadlocks."""

    def __init__(self, connections: list[Any], table: str) -> None:
        from asyncpg import SerializationError

        self._connections, self._table, self._conflict = connections, table, SerializationError
        self._select = f"SELECT id, balance FROM {table} WHERE id IN ($1, $2)"
        self._update = f"UPDATE {table} SET balance = $2 WHERE id = $1"

    async def transfer(self, caller: int, payer: int, payee: int) -> int:
        connection = self._connections[caller]
        for attempts in count(1):
            try:
                async with connection.transaction(isolation="serializable"):
                    found = dict(await connection.fetch(self._select, payer, payee))
                    rows = [(payer, found[payer] - 1), (payee, found[payee] + 1)]
                    await connection.executemany(self._update, sorted(rows))  # One round trip.
                break
            except self._conflict:
                await _back_off(attempts)
        return attempts

    async def balances(self) -> list[int]:
        rows = await self._connections[0].fetch(f"SELECT balance FROM {self._table} ORDER BY id")
        return [balance for (balance,) in rows]


@asynccontextmanager
async def postgres(callers: int) -> AsyncIterator[Store]:
    from benchmarks.stores import postgres

    async with postgres.start(callers) as store, AsyncExitStack() as stack:
        connections = []
        for _ in range(callers):
            # A scan of a small table would make each transaction conflict with all others.
            connections.append(await store.connect(enable_seqscan="off"))
            stack.callback(connections[-1].terminate)

        async def open_bank(accounts: int) -> Bank:
            await connections[0].execute(
                f"CREATE TABLE accounts{accounts} (id bigint PRIMARY KEY, balance bigint NOT NULL)"
                " WITH (fillfactor = 80);"  # Room for updates that leave the index alone.
                f"INSERT INTO accounts{accounts}"
                f" SELECT generate_series(0, {accounts - 1}), {OPENING_BALANCE};"
                f"ANALYZE accounts{accounts}"
            )
            return PostgresBank(connections, f"accounts{accounts}")

        yield Store(store.version, store.pids, open_bank)


STORES = {"shardkv": shardkv, "postgres": postgres, "etcd": etcd}  # gRPC starts after all forks.
