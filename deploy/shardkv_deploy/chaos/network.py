"""A network on loopback whose links can be cut, without root.

Every process advertises the address of a relay in place of its own. The relay knows where a
connection leads, and finds the process it comes from by its source port. Across a cut it holds
everything back, a close included, and lets it through on healing, as TCP's retransmission would.
"""

import asyncio
import socket
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, Self, TypeVar

import psutil
import uvloop

from shardkv_net.addresses import split_address

T = TypeVar("T")

CLIENTS = "clients"  # Whoever is none of the named processes.
CHUNK_BYTES = 1 << 16


@dataclass
class _Connection:
    ports: tuple[int, int]  # The source's and the relay's.
    target: str
    source: str = ""  # Traced only once there is a cut.


class Network:
    """Runs on a thread of its own, so that its users may block."""

    def __init__(self, pids: Callable[[], Mapping[str, int]]) -> None:
        self._pids = pids
        self._cuts: list[set[tuple[str, str]]] = []  # (sender, receiver)
        self._healed = asyncio.Event()
        self._servers: list[asyncio.Server] = []
        self._connections: dict[asyncio.Task[None], _Connection] = {}
        self._tracing = asyncio.Lock()
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="relays", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def relay(self, name: str, address: str) -> str:
        """A new address that leads to `address`, where the process `name` listens."""
        return self._run(self._listen(name, address))

    @contextmanager
    def cut(
        self, these: Iterable[str], those: Iterable[str], *, one_way: bool = False
    ) -> Iterator[None]:
        """Let nothing pass from these to those, nor back unless `one_way`. Cuts may overlap."""
        links = {(one, other) for one, other in product(these, those) if one != other}
        if not one_way:
            links |= {(other, one) for one, other in links}
        self._run(self._trace())  # Beforehand, so that it holds up no traffic.
        self._cuts.append(links)
        try:
            yield
        finally:
            self._cuts.remove(links)
            self._loop.call_soon_threadsafe(self._wake)

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _wake(self) -> None:
        self._healed.set()
        self._healed.clear()

    async def _passable(self, connection: _Connection, forward: bool) -> None:
        if self._cuts and not connection.source:
            await self._trace()
        link = connection.source, connection.target
        while any((link if forward else link[::-1]) in links for links in self._cuts.copy()):
            await self._healed.wait()

    async def _listen(self, name: str, address: str) -> str:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            ports = writer.get_extra_info("peername")[1], writer.get_extra_info("sockname")[1]
            connection = _Connection(ports, name)
            task = asyncio.create_task(self._connect(connection, address, reader, writer))
            self._connections[task] = connection
            task.add_done_callback(self._connections.pop)

        listener = socket.create_server(("127.0.0.1", 0))
        self._servers.append(await asyncio.start_server(accept, sock=listener))
        return f"127.0.0.1:{listener.getsockname()[1]}"

    async def _connect(
        self,
        connection: _Connection,
        address: str,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        host, port = split_address(address)
        try:
            await self._passable(connection, True)
            with suppress(OSError):
                far_reader, far_writer = await asyncio.open_connection(host.strip("[]"), port)
                await asyncio.gather(
                    self._carry(connection, True, reader, far_writer),
                    self._carry(connection, False, far_reader, writer),
                )
        finally:
            writer.close()

    async def _carry(
        self,
        connection: _Connection,
        forward: bool,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        try:
            with suppress(OSError):
                while data := await reader.read(CHUNK_BYTES):
                    await self._passable(connection, forward)
                    if writer.is_closing():
                        return
                    writer.write(data)
                    await writer.drain()
            await self._passable(connection, forward)
        finally:
            writer.close()

    async def _trace(self) -> None:
        """Find the source of every connection so far. A look is slow, so one serves them all."""
        waiting = list(self._connections.values())
        async with self._tracing:
            if any(not connection.source for connection in waiting):
                untraced = [each for each in self._connections.values() if not each.source]
                owners = await asyncio.to_thread(self._owners)
                for connection in untraced:
                    connection.source = owners.get(connection.ports, CLIENTS)

    def _owners(self) -> dict[tuple[int, int], str]:
        owners: dict[tuple[int, int], str] = {}
        for name, pid in self._pids().items():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                # A router's DynamoDB port is cut off with it.
                own = [process, *(process.children() if name.startswith("router") else ())]
                sockets = [each for one in own for each in one.net_connections("tcp")]
                owners |= {(s.laddr[1], s.raddr[1]): name for s in sockets if s.laddr and s.raddr}
        return owners

    async def _close(self) -> None:
        for server in self._servers:
            server.close()
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)
        await self._loop.shutdown_default_executor()
