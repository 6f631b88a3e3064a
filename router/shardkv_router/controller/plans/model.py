"""What a plan records of the table that it will make."""

from msgspec import Struct

from shardkv_proto.records import Partitioning
from shardkv_proto.schema import Schema


class Rekey(Struct, frozen=True, kw_only=True, omit_defaults=True):
    layout: int  # That the table has now.
    schema: Schema
    partitioning: Partitioning
    partitions: int
    split_at: tuple[bytes, ...] = ()
    salted: tuple[tuple[bytes, int], ...] = ()  # Each key's prefix, and its number of buckets.
    whole: bytes = b""  # As in `Heir`.
