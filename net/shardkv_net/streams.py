"""The caller's end of a stream: messages both ways, on a wire of their own.

The server sends pairs: `["", message]`, or an error's name and text, which is its last. It is
always the caller that hangs up, so nothing that the server said is lost to a reset.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

from msgspec import Raw
from msgspec.msgpack import decode

from shardkv_net.credentials import Credentials
from shardkv_net.dialing import dial
from shardkv_net.wire import Broken, Wire, frame
from shardkv_proto.errors import UNDECODABLE, InvalidRequest, error_named
from shardkv_proto.limits import MESSAGE_BYTES_MAX, REQUEST_BYTES_MAX
from shardkv_proto.protocol import Service

T = TypeVar("T")

# Less patient than a session: failover waits on these, and a new stream costs little.
OPEN_SECONDS = 2.0
SILENCE_BEATS_MAX = 2


class Stream:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def send(self, message: object) -> None:
        if len(framed := frame(message)) > REQUEST_BYTES_MAX:
            raise InvalidRequest(
                f"the request is {len(framed):,} bytes; the limit is {REQUEST_BYTES_MAX:,}"
            )
        self._wire.send(framed)

    async def receive(self, type: type[T]) -> T:
        """Raises `Broken`, or the `Error` that the server raised."""
        data = await self._wire.read(MESSAGE_BYTES_MAX)
        try:
            error_name, message = decode(data, type=tuple[str, Raw])
            if error_name:
                raise error_named(error_name, decode(message, type=str))
            return decode(message, type=type)
        except UNDECODABLE as error:
            raise Broken(f"a message is malformed: {error}") from None


@asynccontextmanager
async def open_stream(
    address: str, credentials: Credentials, service: Service
) -> AsyncIterator[Stream]:
    """Raises `Broken`."""
    async with dial(address, credentials, service, OPEN_SECONDS) as (wire, _):
        with wire.kept_alive(SILENCE_BEATS_MAX):
            yield Stream(wire)
