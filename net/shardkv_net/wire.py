"""A connection that carries frames: four bytes of length, and that much MessagePack."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, cast

from msgspec.msgpack import Encoder

from shardkv_proto.errors import UNDECODABLE

KNOCK = b"S"  # A caller's first byte, before any TLS. No gRPC connection begins with it.
FIRST_FRAME_BYTES_MAX = 16 << 10
REFUSED = "connection refused"

# At each beat, both ends send an empty frame. Silence is counted in beats, which a frozen process
# does not get, so it never blames its peer for time that it spent not listening.
BEAT_SECONDS = 1.0
SERVER_SILENCE_BEATS_MAX = 3

TURN_FRAMES_MAX = 64  # Then other wires have their turn, so that no flood holds the loop.

_TURN = range(TURN_FRAMES_MAX)
_LENGTH_BYTES = 4
_BEAT = bytes(_LENGTH_BYTES)
_encode_into = Encoder().encode_into


def frame(message: object) -> bytearray:
    framed = bytearray(_LENGTH_BYTES)
    _encode_into(message, framed, _LENGTH_BYTES)
    framed[:_LENGTH_BYTES] = (len(framed) - _LENGTH_BYTES).to_bytes(_LENGTH_BYTES)
    return framed


class Broken(Exception):
    """A connection could not be made, or has ended. The message says why."""


class Wire(asyncio.Protocol):
    """`read` frames one at a time, or `carry` them all. Sending on a broken wire does nothing."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.is_full = False  # The other end is behind, and what is sent now waits in memory.
        self.on_drained: Callable[[], None] | None = None
        self.on_broken: Callable[[], object] | None = None
        self._unread: bytes | bytearray = b""
        self._dropping_bytes = 0  # What has yet to arrive of a frame that is not wanted.
        self._lacking_bytes = _LENGTH_BYTES  # Before the next frame can be whole.
        self._frame_bytes_max = FIRST_FRAME_BYTES_MAX
        self._receive: Callable[[memoryview], None] | None = None
        self._is_connected = False
        self._is_paused = True
        self._awaits_turn = False
        self._silent_beats = 0
        self._trouble = ""
        self._stirred = asyncio.Event()

    @property
    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size() if self.is_full else 0

    def send(self, framed: bytes | bytearray) -> None:
        if not self._transport.is_closing():
            self._transport.write(framed)

    async def read(self, frame_bytes_max: int = FIRST_FRAME_BYTES_MAX) -> bytes:
        first: list[bytes] = []

        def receive(message: memoryview) -> None:
            first.append(bytes(message))
            self._stirred.set()
            self.pause()

        self._receive, self._frame_bytes_max = receive, frame_bytes_max
        self.resume()
        while not first:
            await self._stir()
        return first[0]

    async def carry(
        self, receive: Callable[[memoryview], None], frame_bytes_max: int, silence_beats_max: int
    ) -> NoReturn:
        """Hand over each frame until the wire breaks, which one that cannot be decoded does."""
        self._receive, self._frame_bytes_max = receive, frame_bytes_max
        with self.kept_alive(silence_beats_max):
            self.resume()
            while True:
                await self._stir()

    def ignore(self) -> None:
        """Go on reading, only to hear the other end's beats, and its hanging up."""
        self._receive = lambda _: None
        self.resume()

    @contextmanager
    def kept_alive(self, silence_beats_max: int) -> Iterator[None]:
        beating = asyncio.create_task(self._beat(silence_beats_max))
        try:
            yield
        finally:
            beating.cancel()

    def pause(self) -> None:
        """Hand over no more frames, which soon makes the other end wait."""
        self._is_paused = True

    def resume(self) -> None:
        self._is_paused = False
        if not self._transport.is_closing():
            self._transport.resume_reading()
        self._deliver()

    def close(self) -> None:
        """Once all that has been sent has left."""
        self._transport.close()

    def abort(self, reason: str = "the connection was closed") -> None:
        self._break(reason)
        if self._is_connected:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self._is_connected = cast(asyncio.Transport, transport), True

    def connection_lost(self, error: Exception | None) -> None:
        self._break(reason_for(error) if error else "the other end hung up")

    def data_received(self, data: bytes) -> None:
        self._silent_beats = 0
        if self._dropping_bytes:
            dropped_bytes = min(self._dropping_bytes, len(data))
            self._dropping_bytes -= dropped_bytes
            data = data[dropped_bytes:]
        is_waiting = self._is_paused or self._awaits_turn
        if self._unread:
            self._unread += data
        else:
            self._unread = bytearray(data) if is_waiting else data
        self._lacking_bytes -= len(data)
        if is_waiting:
            self._transport.pause_reading()
        else:
            self._deliver()

    def pause_writing(self) -> None:
        self.is_full = True

    def resume_writing(self) -> None:
        self.is_full = False
        if self.on_drained:
            self.on_drained()

    def _break(self, reason: str) -> None:
        """Let go of everything at once: the garbage collector may not come by for long."""
        self._trouble = self._trouble or reason
        self._unread, self._receive, self.on_drained = b"", None, None
        self._stirred.set()
        on_broken, self.on_broken = self.on_broken, None
        if on_broken:
            on_broken()

    async def _stir(self) -> None:
        if self._trouble:
            raise Broken(self._trouble)
        self._stirred.clear()
        await self._stirred.wait()

    def _deliver(self) -> None:
        if self._lacking_bytes > 0 or self._is_paused or self._awaits_turn:
            return
        unread, start, end = memoryview(self._unread), 0, 0
        self._unread = b""
        try:
            for _ in _TURN:
                end = start + _LENGTH_BYTES
                if end > len(unread) or self._is_paused or not self._receive:
                    break
                end += int.from_bytes(unread[start:end])
                if end - start > max(self._frame_bytes_max, _LENGTH_BYTES):
                    self.abort(f"a message is past the limit of {self._frame_bytes_max:,} bytes")
                elif end > len(unread):
                    if not self._expect(end - start):
                        self._dropping_bytes, start = end - len(unread), len(unread)
                        end = start
                    break
                else:
                    message, start = unread[start + _LENGTH_BYTES : end], end
                    if message:
                        self._receive(message)
                    if end == len(unread):  # As it nearly always is.
                        self._lacking_bytes = _LENGTH_BYTES
                        return
            else:
                self._awaits_turn = True
                asyncio.get_running_loop().call_soon(self._take_turn)
        except UNDECODABLE as error:
            self.abort(f"a message is malformed: {error}")
        except Exception:
            self.abort("a message could not be handled")
            raise
        is_kept = start < len(unread) and not self._trouble
        self._unread = bytearray(unread[start:]) if is_kept else b""
        self._lacking_bytes = max(end, start + _LENGTH_BYTES) - len(unread)

    def _take_turn(self) -> None:
        self._awaits_turn = False
        if not self._is_paused:
            self.resume()

    def _expect(self, frame_bytes: int) -> bool:
        """Whether to keep a frame that has begun to arrive."""
        return True

    async def _beat(self, silence_beats_max: int) -> None:
        while self._silent_beats <= silence_beats_max:
            if not self.is_full:
                self.send(_BEAT)
            unsent_bytes = self.unsent_bytes
            self._silent_beats += 1
            await asyncio.sleep(BEAT_SECONDS)
            # A paused wire hears nothing, so the other end need only take what it is sent.
            if self._is_paused and not 0 < unsent_bytes == self.unsent_bytes:
                self._silent_beats = 0
        self.abort("no answer")


def reason_for(error: Exception) -> str:
    match error:
        case ConnectionRefusedError():
            return REFUSED
        case socket.gaierror() | UnicodeError():
            return "the host name does not resolve"
        case ssl.SSLError(reason="TLSV13_ALERT_CERTIFICATE_REQUIRED"):
            return "it is a peer port, which takes only nodes and routers"
        case TimeoutError():
            return "no answer"
    return str(error) or type(error).__name__
