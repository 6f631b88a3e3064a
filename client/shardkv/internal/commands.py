"""Commands and their answers as JSON, with errors carried by name."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec

from shardkv_proto.errors import Error, InvalidRequest, error_named
from shardkv_proto.v1 import cluster_pb2 as pb

T = TypeVar("T")


async def answer(
    command: pb.Command, type: Any, handler: Callable[[Any], Awaitable[object]]
) -> pb.Answer:
    """Decode a command as one of the union `type`, and encode what the handler makes of it."""
    try:
        decoded = msgspec.json.decode(command.json, type=type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return refusal(InvalidRequest(f"the command is malformed: {error}"))
    try:
        return pb.Answer(json=msgspec.json.encode(await handler(decoded)))
    except Error as error:
        return refusal(error)


def refusal(error: Error) -> pb.Answer:
    return pb.Answer(error=type(error).__name__, message=str(error))


def read_answer(answer: pb.Answer, type: type[T]) -> T:
    """Decode an answer, or raise the error that it names."""
    if answer.error:
        raise error_named(answer.error, answer.message)
    return msgspec.json.decode(answer.json, type=type)
