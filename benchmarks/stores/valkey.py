"""A Valkey Cluster of three shards with three copies each. A write waits for two synced copies.

WAITAOF must follow a write on the same connection, which the cluster client cannot promise. So
keys are routed here, over that library's bare connections, which also costs less.
"""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import count
from typing import Any

from valkey.asyncio import Connection
from valkey.crc import key_slot
from valkey.exceptions import ValkeyError

from benchmarks.stores.contender import Contender
from benchmarks.stores.servers import (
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
from shardkv_proto.errors import Error

SHARDS, COPIES, SLOTS = 3, 3, 16_384
_PACKAGES = ("valkey-server", "valkey-tools", "libjemalloc2", "liblzf1", "libatomic1")
_SETTINGS = {
    "bind": HOST,
    "cluster-enabled": "yes",
    "cluster-node-timeout": "1000",  # As etcd's election timeout. The default is 15 s.
    "appendonly": "yes",
    "appendfsync": "always",
    "auto-aof-rewrite-percentage": "0",
    "save": "",
    "repl-diskless-sync-delay": "0",
    "client-output-buffer-limit": "replica 0 0 0",
}
_SYNCED_WITHIN_S = 30
_ASK_AGAIN_MS = 50  # Longer than a write takes under load, where it must cost nothing.


def _packed(*words: bytes) -> bytes:
    return b"*%d\r\n" % len(words) + b"".join([b"$%d\r\n%b\r\n" % (len(w), w) for w in words])


_WAIT = _packed(b"WAITAOF", b"1", b"1", b"%d" % _ASK_AGAIN_MS)


async def _wait_for_copies(link: Connection) -> None:
    """A replica that is asked before its sync says no more for a second, unless asked again."""
    deadline = time.monotonic() + _SYNCED_WITHIN_S
    while time.monotonic() < deadline:
        await link.send_packed_command(_WAIT, check_health=False)
        copies: Any = await link.read_response()
        if min(copies) >= 1:
            return
    raise ValkeyError("a write was not synced on two copies")


class _Server:
    """Has a connection for each caller that is using it."""

    def __init__(self, port: int) -> None:
        self.port = port
        self._idle: list[Connection] = []

    async def call(self, commands: list[bytes], *, synced: bool = False) -> list[Any]:
        link = self._idle.pop() if self._idle else self._connection()
        try:
            await link.send_packed_command(b"".join(commands), check_health=False)
            answers = [await link.read_response() for _ in commands]
            if synced:  # Sent along with the write, it stalls a lone caller for up to a second.
                await _wait_for_copies(link)
        except BaseException:
            await link.disconnect(nowait=True)
            raise
        self._idle.append(link)
        return answers

    async def ask(self, *words: str) -> Any:
        return (await self.call([_packed(*map(str.encode, words))]))[0]

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().disconnect(nowait=True)

    def _connection(self) -> Connection:
        return Connection(host=HOST, port=self.port, socket_timeout=None)


class ValkeyTable:
    def __init__(self, owners: list[_Server], prefix: bytes) -> None:
        self._owners = owners
        self._prefix = prefix

    async def get(self, key: str) -> Any:
        name = self._prefix + key.encode()
        [value] = await self._owners[key_slot(name)].call([_packed(b"GET", name)])
        return decode(value) if value else None

    async def get_many(self, keys: list[str]) -> list[Row | None]:
        """MGET takes keys of one slot only, so each shard gets a pipeline."""
        names = [self._prefix + key.encode() for key in keys]
        owners = [self._owners[key_slot(name)] for name in names]
        pipelines = defaultdict(list)
        for name, owner in zip(names, owners, strict=True):
            pipelines[owner].append(_packed(b"GET", name))
        answers = await asyncio.gather(*(owner.call(gets) for owner, gets in pipelines.items()))
        values = dict(zip(pipelines, map(iter, answers), strict=True))
        return [decode(value) if (value := next(values[owner])) else None for owner in owners]

    async def put(self, row: Row) -> None:
        name = self._prefix + row["key"].encode()
        await self._owners[key_slot(name)].call([_packed(b"SET", name, encode(row))], synced=True)

    async def put_many(self, rows: Iterable[Row]) -> None:
        await in_batches(rows, self._put_batch)

    async def scan(self, start: str, end: str) -> Sequence[Row]:
        raise Error("Valkey has no ordered scan")

    async def _put_batch(self, rows: list[Row]) -> None:
        pipelines = defaultdict(list)
        for row in rows:
            name = self._prefix + row["key"].encode()
            pipelines[self._owners[key_slot(name)]].append(_packed(b"SET", name, encode(row)))
        await asyncio.gather(*(owner.call(sets, synced=True) for owner, sets in pipelines.items()))


class Valkey(Contender):
    scans = False

    def __init__(self, servers: Servers, ports: dict[str, int]) -> None:
        self.members = {name: _Server(port) for name, port in ports.items()}
        self._servers = servers
        self._owners: list[_Server] = []  # By slot.
        self._tables = count()

    async def create_table(self, ordered: bool) -> Table:
        return ValkeyTable(self._owners, b"%d/" % next(self._tables))

    def pids(self) -> list[int]:
        return self._servers.pids()

    async def leader(self) -> str:
        await self._servers.until(self._is_whole, ValkeyError)
        await self._find_owners(next(iter(self.members.values())))
        return next(name for name, member in self.members.items() if member is self._owners[0])

    def kill(self, server: str) -> None:
        self._servers.kill(server)

    async def revive(self, server: str) -> None:
        await self.members[server].close()
        self._servers.start(server)
        await self.leader()

    async def put_despite(self, server: str, table: Table, rows: list[Row]) -> None:
        async def attempt() -> bool:
            try:
                await table.put_many(rows)
            except ValkeyError:
                await self._find_owners(next(m for n, m in self.members.items() if n != server))
                raise
            return True

        await self._servers.until(attempt, ValkeyError)

    async def answers(self) -> bool:
        for member in self.members.values():
            about = (await member.ask("INFO", "server")).decode()
            self.version = about.partition("valkey_version:")[2].split()[0]
        return True

    async def _is_whole(self) -> bool:
        replicas = []
        for member in self.members.values():
            if b"cluster_state:ok" not in await member.ask("CLUSTER", "INFO"):
                return False
            replicas.append((await member.ask("INFO", "replication")).count(b"state=online"))
        return replicas.count(COPIES - 1) == SHARDS

    async def _find_owners(self, witness: _Server) -> None:
        by_port = {member.port: member for member in self.members.values()}
        owners = [witness] * SLOTS
        for first, last, (_, port, *_), *_ in await witness.ask("CLUSTER", "SLOTS"):
            owners[first : last + 1] = [by_port[port]] * (last + 1 - first)
        self._owners[:] = owners


@asynccontextmanager
async def start() -> AsyncIterator[Valkey]:
    binary = program("valkey-server", "valkey", _PACKAGES, suite="bookworm-backports")
    with temporary_servers() as servers:
        libraries = binary.parent.parent.glob("lib/*-linux-gnu")
        servers.environment["LD_LIBRARY_PATH"] = os.pathsep.join(map(str, libraries))
        ports = {f"valkey{n + 1}": servers.ports.claim() for n in range(SHARDS * COPIES)}
        for name, port in ports.items():
            settings = _SETTINGS | {"port": str(port), "cluster-port": str(servers.ports.claim())}
            words = (word for key, value in settings.items() for word in (f"--{key}", value))
            servers.commands[name] = [str(binary), *words]
            servers.start(name)
        store = Valkey(servers, ports)
        try:
            await servers.until(store.answers, ValkeyError)
            founder = await asyncio.create_subprocess_exec(
                binary.with_name("valkey-cli"),
                *("--cluster", "create", *(f"{HOST}:{port}" for port in ports.values())),
                *("--cluster-replicas", str(COPIES - 1), "--cluster-yes"),
                env=servers.environment,
                stdout=asyncio.subprocess.PIPE,
            )
            said, _ = await founder.communicate()
            if founder.returncode:
                raise Error(f"cannot form a Valkey Cluster: {said.decode()[-300:]}")
            await store.leader()
            yield store
        finally:
            for member in store.members.values():
                await member.close()
