"""The server's end of a wire, which keeps what it buffers within its account."""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable

from shardkv_gateway.budget import ALLOWANCE_BYTES, Account
from shardkv_gateway.tls import ServerTls
from shardkv_net.wire import Wire

# The transport is given a large frame in pieces, so that its progress can be seen.
PIECE_BYTES = 64 << 10
_QUEUED_FRAME_OVERHEAD_BYTES = 400


class AcceptedWire(Wire):
    """A frame for which there is no room is read and dropped, and `on_dropped` is told."""

    def __init__(self, account: Account) -> None:
        super().__init__()
        self.account = account
        self.on_dropped: Callable[[], None] | None = None
        self._queue: deque[memoryview] = deque()
        self._queued_bytes = 0  # A frame counts in full until all of it has left.
        self._first_sent_bytes = 0
        self._awaited_bytes = 0  # The size of the frame that has begun to arrive.
        self._is_closing = False

    @property
    def unsent_bytes(self) -> int:
        return self._queued_bytes - self._first_sent_bytes + super().unsent_bytes

    def send(self, framed: bytes | bytearray) -> None:
        if self._is_closing or self._transport.is_closing():
            return
        if not self.is_full and len(framed) <= PIECE_BYTES:
            self._write(framed)
            return
        self._queue.append(memoryview(framed))
        self._queued_bytes += len(framed) + _QUEUED_FRAME_OVERHEAD_BYTES
        self._write_queued()

    def pause(self) -> None:
        super().pause()
        self.account.is_held_up = not self.is_full

    def close(self) -> None:
        self._is_closing = True
        self._write_queued()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._transport.set_write_buffer_limits(ALLOWANCE_BYTES)

    def resume(self) -> None:
        self.account.set_buffered(self._queued_bytes + self._awaited_bytes)
        super().resume()
        self._recount()

    def data_received(self, data: bytes) -> None:
        self.account.moved_bytes += len(data)
        had_unread = bool(self._unread)
        if self._awaited_bytes and len(data) >= self._lacking_bytes:
            self._awaited_bytes = 0
            self.account.set_buffered(self._queued_bytes)  # Its room passes to the request.
        super().data_received(data)
        if had_unread or self._unread:
            self._recount()

    def resume_writing(self) -> None:
        self.is_full = False
        self._write_queued()
        if not self.is_full and self.on_drained:
            self.on_drained()

    def _write(self, data: bytes | bytearray | memoryview) -> None:
        self._transport.write(data)

    def _finish(self) -> None:
        self._transport.close()

    def _write_queued(self) -> None:
        queue = self._queue
        while queue and not self.is_full and not self._transport.is_closing():
            start, size_bytes = self._first_sent_bytes, len(queue[0])
            piece: bytes | memoryview = queue[0][start : start + PIECE_BYTES]
            self._first_sent_bytes += len(piece)
            if self._first_sent_bytes == size_bytes:
                piece = bytes(piece)  # A view would keep all of the frame.
                queue.popleft()
                self._queued_bytes -= size_bytes + _QUEUED_FRAME_OVERHEAD_BYTES
                self._first_sent_bytes = 0
            self.account.moved_bytes += len(piece)
            self._write(piece)
        if self._is_closing and not queue:  # Later, since the transport may be amid a write.
            asyncio.get_running_loop().call_soon(self._finish)
        self._recount()

    def _expect(self, frame_bytes: int) -> bool:
        is_kept = frame_bytes <= ALLOWANCE_BYTES or self.account.has_room(frame_bytes)
        if is_kept:
            self._awaited_bytes = frame_bytes
            self._recount()
        elif self.on_dropped:
            self.on_dropped()
        return is_kept

    def _break(self, reason: str) -> None:
        super()._break(reason)
        self._queue.clear()
        self._queued_bytes = self._first_sent_bytes = self._awaited_bytes = 0
        self.on_dropped = None

    def _recount(self) -> None:
        self.account.is_held_up = (self._is_paused or self._awaits_turn) and not self.is_full
        unread_bytes = max(len(self._unread), self._awaited_bytes)
        self.account.set_buffered(unread_bytes + self._queued_bytes)


class SecuredWire(AcceptedWire):
    def __init__(self, account: Account, context: ssl.SSLContext) -> None:
        super().__init__(account)
        self._context = context

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._tls = ServerTls(self._context, self._transport)

    def data_received(self, data: bytes) -> None:
        plain, trouble = self._tls.decrypt(data)
        if plain:
            super().data_received(plain)
        if trouble:
            self._transport.close()  # The alert tells the caller why.
            self._break(trouble)

    def _write(self, data: bytes | bytearray | memoryview) -> None:
        self._tls.write(data)

    def _finish(self) -> None:
        self._tls.close()
