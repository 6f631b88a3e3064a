"""Checking writes to a table that has salted keys, or holds counters."""

from msgspec.structs import replace

from shardkv_proto.counters import only_counts
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.tree import encode_tree
from shardkv_proto.expressions.updates import decode_update
from shardkv_proto.operations import UNCONDITIONAL, Kind, Write
from shardkv_proto.ranges import Erase
from shardkv_proto.records import Table
from shardkv_proto.salts import salt_of, salted, unsalted
from shardkv_proto.schema import HASH_BYTES
from shardkv_server.core.requests.admission import check_write
from shardkv_server.core.runtime import Context

BATCHED_KEYS_MAX = 50_000
MISPLACED = "the key is salted, and the position is not in its bucket"


def note_batch(context: Context, table: Table, position: bytes) -> None:
    """Remember the latest keys that had atomic batches, which salting them would break."""
    key = table.id, position[:HASH_BYTES]
    context.batched[key] = None
    context.batched.move_to_end(key)
    if len(context.batched) > BATCHED_KEYS_MAX:
        context.batched.popitem(last=False)


def admit(table: Table, write: Write, atomic: bool) -> Write:
    """As `check_write`. Returns the write to evaluate: an add makes the counter if need be."""
    if write.kind == Kind.ERASE:
        check_write(table.schema, write)
        if table.counters and Erase.decode(write.position, write.body).where:
            raise InvalidRequest("counters are deleted by key, since a stripe holds no total")
        return write
    plain = unsalted(table.salts, write.position)
    check_write(table.schema, replace(write, position=plain))
    if atomic and table.counters:
        raise InvalidRequest(f"{table.name!r} is a counter table, which takes no atomic batch")
    if salt_of(table.salts, plain):
        if atomic:
            raise InvalidRequest("an atomic batch needs one owner, which a salted key lacks")
        is_stripe = table.counters and write.position != plain
        if not is_stripe and write.position != salted(table.salts, plain):
            raise InvalidRequest(MISPLACED)
    return _for_counter(table, write) if table.counters else write


def _for_counter(table: Table, write: Write) -> Write:
    is_plain = write == Write(write.ordinal, write.position, write.kind, write.body, UNCONDITIONAL)
    if is_plain and write.kind in (Kind.DELETE, Kind.LOAD):
        return write
    if is_plain and write.kind == Kind.UPDATE:
        update = decode_update(table.schema, write.body)
        if only_counts(update):
            return replace(write, body=encode_tree(replace(update, upsert=True)))
    raise InvalidRequest(
        f"{table.name!r} is a counter table: its only writes are adds and deletes, "
        "with no condition, expiry or old row, and it adds ints and floats to top-level fields"
    )
