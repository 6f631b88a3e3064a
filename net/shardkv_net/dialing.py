"""Opening a wire to a server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.msgpack import decode

from shardkv_net.credentials import MEMBER_NAME, Credentials
from shardkv_net.sockets import connect, hand_over, patience
from shardkv_net.transport import split_address
from shardkv_net.wire import KNOCK, Broken, Wire, frame, reason_for
from shardkv_proto.errors import UNDECODABLE
from shardkv_proto.requests import Greeting, Hello

GREETING_SECONDS = 5.0


@asynccontextmanager
async def dial(
    address: str, credentials: Credentials, service: str
) -> AsyncIterator[tuple[Wire, Greeting]]:
    """Connect, say hello, and hear the greeting. Raises `Broken`."""
    wire = Wire()
    try:
        yield wire, await _open(wire, address, credentials, service)
    finally:
        wire.abort()


async def _open(wire: Wire, address: str, credentials: Credentials, service: str) -> Greeting:
    tls = credentials.calling
    try:
        with await connect(*split_address(address)) as connection:
            connection.send(KNOCK)
            knocked = hand_over(connection)
        async with patience(GREETING_SECONDS):
            await asyncio.get_running_loop().create_connection(
                lambda: wire, sock=knocked, ssl=tls, server_hostname=MEMBER_NAME if tls else None
            )
            wire.send(frame(Hello(service, dict(credentials.metadata))))
            return decode(await wire.read(), type=Greeting)
    except (OSError, UnicodeError, *UNDECODABLE) as error:
        raise Broken(reason_for(error)) from None
