"""What a read has noted for a transaction, as bytes that its caller keeps until the commit.

A token is no secret, and grants nothing: the nodes judge it as they do any client's notes. Its
checksum covers the cluster's id, so one from another cluster is refused just as a damaged one is.
"""

from contextlib import suppress
from typing import Annotated, TypeAlias

from msgspec import Meta
from msgspec.msgpack import Decoder, encode
from xxhash import xxh3_64_digest

from shardkv.internal.transactions.attempt import Attempt
from shardkv_proto.errors import UNDECODABLE, InvalidRequest
from shardkv_proto.limits import TRANSACTION_READS_MAX
from shardkv_proto.operations import Version
from shardkv_proto.transactions import Noted

_Notes: TypeAlias = Annotated[list[tuple[Noted, Version]], Meta(max_length=TRANSACTION_READS_MAX)]

_CHECKSUM_BYTES = 8
_decode = Decoder(_Notes).decode


def token_of(attempt: Attempt) -> bytes:
    body = encode(list(attempt.notes()))
    return _checksum(attempt, body) + body


def add_token(attempt: Attempt, token: bytes) -> None:
    checksum, body = token[:_CHECKSUM_BYTES], token[_CHECKSUM_BYTES:]
    if not token:  # Or the transaction would quietly not depend on that read.
        raise InvalidRequest("a read token is empty: make the read with `for_transaction`")
    with suppress(*UNDECODABLE):
        if checksum == _checksum(attempt, body):
            attempt.adopt(_decode(body))
            return
    raise InvalidRequest("a read token is damaged, or is from another cluster")


def _checksum(attempt: Attempt, body: bytes) -> bytes:
    cluster = attempt.dispatcher.network.feed.map.cluster
    assert cluster
    return xxh3_64_digest(cluster.id.encode() + body)
