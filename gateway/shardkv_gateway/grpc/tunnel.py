"""A gRPC connection, whose bytes are passed on unread to the server on loopback.

gRPC does not tell how much of a request it has buffered. It takes no more than a small window of
one until a call asks for it, so whatever passes while calls are reading is charged to the account.
"""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import grpc

from shardkv_gateway.budget import ALLOWANCE_BYTES, PROGRESS_BYTES_MIN, Account
from shardkv_proto.limits import ROW_BYTES_MAX

COPIES = 2  # Of a message in memory: gRPC's, and ours.
_FRAMING_BYTES_MAX = 1 << 10  # What passes with a message: headers, and frames of HTTP/2 and TLS.
_PIECE_BYTES = 32 << 10
_TURN_SECONDS = 0.25
# Room for requests is taken this much at a time. In smaller steps a crowd would share it all out
# with no request whole.
_STEP_BYTES = ROW_BYTES_MAX + (64 << 10)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class Tunnel:
    def __init__(self, account: Account) -> None:
        self.account = account
        self.calls = 0
        self._turn = asyncio.Lock()
        self._readers = 0
        self._unread_bytes = 0
        self._unsent_bytes = 0

    async def run(self, caller: socket.socket, server: socket.socket) -> None:
        """Until either end hangs up."""
        inward = asyncio.create_task(self._copy(caller, server, is_inward=True))
        try:
            await self._copy(server, caller, is_inward=False)
        finally:
            inward.cancel()
            await asyncio.wait([inward])

    async def read(self, context: Context) -> Any:
        """A call's next message."""
        self._readers += 1
        try:
            message = await context.read()
            if isinstance(message, bytes):
                read_bytes = len(message) + len(message) // 64 + _FRAMING_BYTES_MAX
                self._unread_bytes = max(0, self._unread_bytes - read_bytes)
            return message
        finally:
            self._readers -= 1
            if not self._readers:
                self._unread_bytes = 0
            self._recount()

    async def read_in_turn(self, context: Context) -> Any:
        """Large requests that arrived side by side could fill the room with none of them whole.

        So a call waits for those before it, for as long as they are arriving.
        """
        while True:
            moved_bytes = self.account.moved_bytes
            try:
                async with asyncio.timeout(_TURN_SECONDS):
                    await self._turn.acquire()
                break
            except TimeoutError:
                is_moving = self.account.moved_bytes - moved_bytes >= PROGRESS_BYTES_MIN
                if not (is_moving or self.account.is_held_up):
                    return await self.read(context)
        try:
            return await self.read(context)
        finally:
            self._turn.release()

    @contextmanager
    def sending(self, size_bytes: int) -> Iterator[None]:
        self._unsent_bytes += size_bytes
        try:
            self._recount()
            yield
        finally:
            self._unsent_bytes -= size_bytes
            self._recount()

    async def _copy(self, source: socket.socket, sink: socket.socket, *, is_inward: bool) -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while data := await loop.sock_recv(source, _PIECE_BYTES):
                self.account.moved_bytes += len(data)
                if is_inward and self._readers:
                    await self._admit(len(data))
                await loop.sock_sendall(sink, data)
                del data  # Or an idle connection would keep it.
        if is_inward:
            self.account.cut()

    async def _admit(self, size_bytes: int) -> None:
        account = self.account
        if _room_for(self._unread_bytes + size_bytes) > _room_for(self._unread_bytes):
            account.is_held_up = True
            has_room = await account.wait_to_take(COPIES * _STEP_BYTES)
            account.is_held_up = False
            if not has_room:
                raise ConnectionAbortedError
            account.release(COPIES * _STEP_BYTES)
        if self._readers:
            self._unread_bytes += size_bytes
            self._recount()

    def _recount(self) -> None:
        self.account.set_buffered(COPIES * _room_for(self._unread_bytes) + self._unsent_bytes)


def _room_for(unread_bytes: int) -> int:
    return -(-unread_bytes // _STEP_BYTES) * _STEP_BYTES if unread_bytes > ALLOWANCE_BYTES else 0
