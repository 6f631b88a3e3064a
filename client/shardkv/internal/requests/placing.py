"""A caller's table, as the map has it now. It may have been salted, rekeyed or swapped since.

Callers encode plain positions, and a call turns those into stored ones each time that it is sent.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from shardkv_proto.cluster.clustermap import ClusterMap, Layout
from shardkv_proto.encoding.salts import salted
from shardkv_proto.errors import InvalidRequest, NotFound, Unavailable
from shardkv_proto.records import Table

T = TypeVar("T")


class Resalted(Unavailable):
    """The request named stored positions, or an index, of a layout that has been replaced."""

    def __init__(self, message: str = "the table's salts changed meanwhile; try again") -> None:
        super().__init__(message)


class Swapped(Unavailable):
    """Another table took the name part-way through a job that is of one table, such as a scan."""

    def __init__(self, name: str) -> None:
        super().__init__(f"another table was renamed to {name!r} meanwhile")


def any_layout_of(map: ClusterMap, table: Table) -> Layout:
    """A table's partitions now. A handle follows its name, to a table that was made again with the
    same key, or that was given the name.
    """
    now = map.tables.get(table.name)
    is_same = (
        now
        and now.counters == table.counters
        and (
            now.id == table.id
            or now.schema == table.schema
            or now.renamed.revision > table.renamed.revision
        )
    )
    layout = map.layout(now.layout) if now and is_same else None
    if layout is None:
        moved = map.table_with_id(table.id)
        fate = f"renamed to {moved.name!r}" if moved else "dropped"
        raise NotFound(f"table {table.name!r} has been {fate}")
    return layout


def renamed_at(map: ClusterMap, table: Table) -> int:
    """While this stays the same, no rename has given the name to another table."""
    return map.tables.get(table.name, table).renamed.revision


def layout_of(map: ClusterMap, table: Table) -> Layout:
    """Likewise, if its key is still the same."""
    layout = any_layout_of(map, table)
    if layout.table.schema != table.schema:
        raise _rekeyed(layout.table)
    return layout


def place(opened: Table, now: Table, plain: bytes) -> bytes:
    """Where a row is kept now. A key still names it while the key has the same columns."""
    old, new = opened.schema, now.schema
    if old != new:
        if {(c.name, c.type) for c in old.columns} != {(c.name, c.type) for c in new.columns}:
            raise _rekeyed(now)
        plain = new.position(new.key_of(dict(zip(old.names, old.decode(plain), strict=True))))
    return salted(now.salts, plain)


async def across_salting(attempt: Callable[[], Awaitable[T]]) -> T:
    """Begin again each time that the map shows other salts."""
    while True:
        with suppress(Resalted):
            return await attempt()


async def of_one_table(map: ClusterMap, table: Table, attempt: Callable[[], Awaitable[T]]) -> T:
    """Begin again if another table was given the name meanwhile."""
    while True:
        before, result = renamed_at(map, table), await attempt()
        if renamed_at(map, table) == before:
            return result


def _rekeyed(table: Table) -> InvalidRequest:
    columns = ", ".join(map(str, table.schema.columns))
    return InvalidRequest(
        f"table {table.name!r} now has the {table.schema.method} key ({columns}): "
        "open it again with db.table()"
    )
