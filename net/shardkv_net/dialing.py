"""Opening a wire to a server, and saying in a user's words why that failed."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.msgpack import decode

from shardkv_net.addresses import split_address
from shardkv_net.credentials import MEMBER_NAME, Credentials
from shardkv_net.sockets import connect, hand_over, patience
from shardkv_net.wire import KNOCK, Broken, Wire, frame, reason_for
from shardkv_proto import protocol
from shardkv_proto.errors import UNDECODABLE
from shardkv_proto.requests import Greeting, Hello

GREETING_SECONDS = 5.0
# Between rounds of dialing, doubled after each that fails.
PAUSE_SECONDS_MIN = 0.02
PAUSE_SECONDS_MAX = 0.5

_OUT_OF_DATE = (9, 10)  # OpenSSL's codes for a certificate that is not yet, or no longer, valid.


class Untrusted(Broken):
    """One end will not deal with the other, so trying again is no use."""


class Rejected(Untrusted):
    """The server has said so itself."""


class Incompatible(Rejected):
    """The two releases share no protocol."""


@asynccontextmanager
async def dial(
    address: str, credentials: Credentials, service: str, within_s: float = GREETING_SECONDS
) -> AsyncIterator[tuple[Wire, Greeting]]:
    """Connect, say hello, and be welcomed. Raises `Broken`."""
    wire, tls = Wire(), credentials.calling
    name = MEMBER_NAME if tls else None
    try:
        try:
            with await connect(*split_address(address)) as connection:
                connection.send(KNOCK)
                knocked = hand_over(connection)
            async with patience(within_s):
                loop = asyncio.get_running_loop()
                await loop.create_connection(
                    lambda: wire, sock=knocked, ssl=tls, server_hostname=name
                )
                wire.send(frame(Hello(service, dict(credentials.metadata))))
                greeting = decode(await wire.read(), type=Greeting)
        except (OSError, UnicodeError, *UNDECODABLE) as error:
            raise _failure(error) from None
        if greeting.refusal:
            raise _refusal(greeting)
        yield wire, greeting
    finally:
        wire.abort()


def _failure(error: Exception) -> Broken:
    match error:
        case ssl.SSLCertVerificationError() if error.verify_code in _OUT_OF_DATE:
            return Untrusted("its certificate has expired, or a clock is wrong")
        case ssl.SSLCertVerificationError():
            return Untrusted(
                "its certificate is not from the authority given: is this the right ca.pem?"
            )
        case ssl.SSLError(reason="WRONG_VERSION_NUMBER"):
            return Untrusted("it does not use TLS: unset SHARDKV_CA, or leave out --tls")
    return Broken(reason_for(error))


def _refusal(greeting: Greeting) -> Broken:
    if problem := protocol.mismatch(protocol.OURS, greeting.protocol):
        return Incompatible(problem)
    return Rejected(greeting.refusal) if greeting.is_denied else Broken(greeting.refusal)
