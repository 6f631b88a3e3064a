"""What a backup holds, and what a restore tells the controller."""

from typing import TypeAlias

from msgspec import Struct

from shardkv_proto.records import Table

# Positions, each once, with the stored row there, or with empty bytes where a row has gone.
Rows: TypeAlias = list[tuple[bytes, bytes]]


class Origin(Struct, frozen=True):
    """A table as a backup found it."""

    table: Table
    boundaries: tuple[bytes, ...]
    mergeable: tuple[bytes, ...]  # Those of them that the controller chose.
    version: int
