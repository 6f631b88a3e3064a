"""Calls: a stream that carries one command and its answer. Both are JSON, as over HTTP."""

import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec

from shardkv_net.credentials import Credentials
from shardkv_net.streams import open_stream
from shardkv_net.wire import Broken
from shardkv_proto.cluster.audit import Caller
from shardkv_proto.errors import UNDECODABLE, InvalidRequest, OutcomeUnknown, Unavailable
from shardkv_proto.protocol import Service
from shardkv_proto.records import Token

# Far more than any command holds. One of empty lists would decode to thirty times its size.
COMMAND_VALUES_MAX = 500_000


class Call(msgspec.Struct, frozen=True):
    json: bytes
    cluster: str = ""  # The id of the cluster that it is meant for, if the sender knows one.
    caller: str = ""  # The name of the client's token. The server that it first reaches sets it,
    address: str = ""  # and this, the client's IP address.
    id: str = ""  # Random, and the same on every retry, so that the audit trail has one entry.
    token: Token | None = None  # Set with `caller`. A router holds the command to its limit.

    @property
    def sender(self) -> Caller:
        """A call without an id is taken for a new one."""
        return Caller(self.caller, self.address, self.id or secrets.token_hex(16))


async def send(
    addresses: Iterable[str], credentials: Credentials, service: Service, call: Call, who: str = ""
) -> bytes:
    """The answer of the first server that can be reached, for as long as that shows life.

    Raises what the server raised, `Unavailable` if none got the call, and `OutcomeUnknown` if one
    may have. These name the server as `who`, if it is given.
    """
    failures = []
    for address in dict.fromkeys(addresses):
        is_sent = False
        try:
            async with open_stream(address, credentials, service) as stream:
                stream.send(call)
                is_sent = True
                return await stream.receive(bytes)
        except Broken as error:
            if is_sent:
                raise OutcomeUnknown(f"{who or address} did not answer: {error}") from None
            failures.append(f"{who} at {address} ({error})" if who else f"{address} ({error})")
    raise Unavailable(f"cannot reach {', '.join(failures) or 'a router'}")


def decode(call: Call, type: Any) -> Any:
    """As one of the union `type`."""
    if sum(map(call.json.count, b",[{")) > COMMAND_VALUES_MAX:
        raise InvalidRequest(f"the command is past the limit of {COMMAND_VALUES_MAX:,} values")
    try:
        return msgspec.json.decode(call.json, type=type)
    except UNDECODABLE as error:
        raise InvalidRequest(f"the command is malformed: {error}") from None


async def answer(type: Any, handler: Callable[[Any], Awaitable[object]], call: Call) -> bytes:
    """Decode a command as one of the union `type`, and encode what the handler makes of it."""
    return msgspec.json.encode(await handler(decode(call, type)))
