"""What a backup pulls from a primary, and what a restore tells the controller."""

from typing import TypeAlias

from msgspec import Struct

from shardkv_proto.records import Table

# Positions, each once, with the stored row there, or with empty bytes where a row has gone.
Rows: TypeAlias = list[tuple[bytes, bytes]]


class Pulled(Struct, frozen=True, array_like=True):
    """A page of committed rows, as MessagePack in the one value of a reply.

    If `resume` lies before the pull's start, that hash key must be copied again from there.
    """

    rows: Rows
    added: int  # To the number of rows, which changes to earlier pages may also lower.
    resume: bytes
    mark: tuple[int, ...]  # If it ends within a hash key: the partition, log index and epoch.
    version: int  # The highest that the partition has given out.


class Origin(Struct, frozen=True):
    """A table as a backup found it."""

    table: Table
    boundaries: tuple[bytes, ...]
    mergeable: tuple[bytes, ...]  # Those of them that the controller chose.
    version: int
