"""The server's end of a stream (`shardkv_net.streams`), which keeps within its account.

A handler is a coroutine. An `Error` that it raises is raised in the caller, and it is cancelled if
the caller hangs up or falls silent.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

from msgspec.msgpack import decode

from shardkv_gateway.accepted import AcceptedWire
from shardkv_gateway.budget import ALLOWANCE_BYTES, HELD_BYTES_MAX, OVERLOADED
from shardkv_net.commands import Call
from shardkv_net.wire import frame
from shardkv_proto.errors import UNDECODABLE, Error, InvalidRequest, OutcomeUnknown, Unavailable
from shardkv_proto.limits import MESSAGE_BYTES_MAX, REQUEST_BYTES_MAX
from shardkv_proto.records import Token
from shardkv_proto.requests import Greeting

T = TypeVar("T")

LINGER_SECONDS = 10.0  # For the caller to hang up, once all has been sent.
# A larger message asks for only this much room, so that even the map of a very large cluster is
# sent, if to few at a time.
_ROOM_BYTES_MAX = HELD_BYTES_MAX // 3

Handler: TypeAlias = Callable[["Stream"], Awaitable[None]]


class Stream:
    def __init__(self, wire: AcceptedWire, token: Token | None) -> None:
        self.token = token
        self.address = wire.account.address
        self._wire = wire
        self._held_bytes = 0  # The last message received, while it is worked on.
        self._drained = asyncio.Event()
        wire.on_drained = self._drained.set
        wire.on_dropped = self._dropped

    async def receive(self, type: type[T]) -> T:
        self._release()
        data = await self._wire.read(REQUEST_BYTES_MAX)
        if not self._wire.account.take(len(data)):
            raise Unavailable(OVERLOADED)
        self._held_bytes = len(data)
        try:
            return decode(data, type=type)
        except UNDECODABLE as error:
            raise InvalidRequest(f"the message is malformed: {error}") from None

    def stop_receiving(self) -> None:
        """A handler that will not `receive` again says so, to learn when its caller has gone."""
        self._wire.ignore()

    def send(self, message: object) -> None:
        """A handler that sends many waits in between until the last has `drained`."""
        size_bytes = len(framed := frame(("", message)))
        if size_bytes > MESSAGE_BYTES_MAX:
            raise Error(f"the answer is {size_bytes:,} bytes; the limit is {MESSAGE_BYTES_MAX:,}")
        room_bytes = min(size_bytes, _ROOM_BYTES_MAX)
        if size_bytes > ALLOWANCE_BYTES and not self._wire.account.has_room(room_bytes):
            raise OutcomeUnknown(OVERLOADED)  # Not Unavailable, which says that nothing was done.
        self._wire.send(framed)

    async def drained(self) -> None:
        while self._wire.is_full:
            self._drained.clear()
            await self._drained.wait()

    async def run(self, handler: Handler) -> None:
        self._wire.send(frame(Greeting()))
        try:
            await handler(self)
        except Error as error:
            self._fail(error)
        finally:
            self._release()
        self._wire.on_dropped = None
        self.stop_receiving()
        await self.drained()
        await asyncio.sleep(LINGER_SECONDS)

    def _dropped(self) -> None:
        self._wire.on_dropped = None
        self._fail(Unavailable(OVERLOADED))
        asyncio.get_running_loop().call_later(LINGER_SECONDS, self._wire.abort)

    def _fail(self, error: Error) -> None:
        self._wire.send(frame((type(error).__name__, str(error))))

    def _release(self) -> None:
        self._wire.account.release(self._held_bytes)
        self._held_bytes = 0


async def answer_call(answer: Callable[[Call], Awaitable[bytes]], stream: Stream) -> None:
    call = await stream.receive(Call)
    stream.stop_receiving()
    stream.send(await answer(call))
