"""Commands and their answers as JSON, with errors carried by name."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import grpc
import msgspec

from shardkv_net.credentials import Credentials
from shardkv_net.transport import describe, open_channel, refusal_in
from shardkv_proto.errors import (
    UNDECODABLE,
    Denied,
    Error,
    InvalidRequest,
    OutcomeUnknown,
    Unavailable,
    error_named,
)
from shardkv_proto.v1 import cluster_pb2 as pb
from shardkv_proto.v1.cluster_pb2_grpc import ClusterStub

T = TypeVar("T")

# Far more than any command holds. One of empty lists would decode to thirty times its size.
COMMAND_VALUES_MAX = 500_000


def decode(command: pb.Command, type: Any) -> Any:
    """As one of the union `type`."""
    text = command.json
    if sum(map(text.count, b",[{")) > COMMAND_VALUES_MAX:
        raise InvalidRequest(f"the command is past the limit of {COMMAND_VALUES_MAX:,} values")
    try:
        return msgspec.json.decode(text, type=type)
    except UNDECODABLE as error:
        raise InvalidRequest(f"the command is malformed: {error}") from None


async def answer(
    command: pb.Command, type: Any, handler: Callable[[Any], Awaitable[object]]
) -> pb.Answer:
    """Decode a command as one of the union `type`, and encode what the handler makes of it."""
    try:
        return pb.Answer(json=msgspec.json.encode(await handler(decode(command, type))))
    except Error as error:
        return refusal(error)


def refusal(error: Error) -> pb.Answer:
    return pb.Answer(error=type(error).__name__, message=str(error))


def read_answer(answer: pb.Answer, type: type[T]) -> T:
    """Decode an answer, or raise the error that it names."""
    if answer.error:
        raise error_named(answer.error, answer.message)
    return msgspec.json.decode(answer.json, type=type)


async def send(
    addresses: Iterable[str], command: pb.Command, credentials: Credentials
) -> pb.Answer:
    """Give an admin command to the first server that can be reached.

    Trouble on the way is an answer too: Unavailable if no server got the command, and
    OutcomeUnknown if one may have.
    """
    tried = list(dict.fromkeys(addresses))
    for address in tried:
        async with open_channel(address, credentials) as channel:
            if await connects(channel):
                try:
                    return await ClusterStub(channel).Admin(command, metadata=credentials.metadata)
                except grpc.aio.AioRpcError as error:
                    if reason := refusal_in(error):
                        return refusal(Denied(f"{address}: {reason}"))
                    return refusal(OutcomeUnknown(f"{address}: {describe(error)}"))
    return refusal(Unavailable(f"cannot reach {', '.join(tried) or 'a router'}"))


async def connects(channel: grpc.aio.Channel) -> bool:
    """Connecting first tells a call that was never sent from one that is in doubt."""
    pending = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING)
    while (state := channel.get_state(try_to_connect=True)) in pending:
        await channel.wait_for_state_change(state)
    return state == grpc.ChannelConnectivity.READY
