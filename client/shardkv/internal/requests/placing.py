"""A caller's table, as the map has it now. It may have been salted, rekeyed or swapped since.

Callers encode plain positions, and a call turns those into stored ones each time that it is sent.

With `at`, it is the table with that id, whatever its name is now, as laid out at that version.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap, Layout
from shardkv_proto.encoding.salts import salted
from shardkv_proto.encoding.versions import describe_version
from shardkv_proto.errors import HistoryGone, InvalidRequest, NotFound, Unavailable
from shardkv_proto.records import Table

T = TypeVar("T")


class Resalted(Unavailable):
    """The request named stored positions, or an index, of a layout that has been replaced."""

    def __init__(
        self, message: str = "a key of the table was salted or unsalted during the call: try again"
    ) -> None:
        super().__init__(message)


class Swapped(Unavailable):
    """Another table took the name part-way through a job that is of one table, such as a scan."""

    def __init__(self, name: str) -> None:
        super().__init__(f"another table was renamed to {name!r} meanwhile")


def any_layout_of(map: ClusterMap, table: Table, at: int = 0) -> Layout:
    """A table's partitions now. A handle follows its name, to a table that was made again with the
    same key, or that was given the name.
    """
    if at:
        return _layout_at(map, table, at)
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
        fate = f"renamed to {moved.name!r}" if moved else how_gone(map)
        raise NotFound(f"table {table.name!r} has been {fate}")
    return layout


def _layout_at(map: ClusterMap, table: Table, at: int) -> Layout:
    layouts = map.layouts_of(_owner(map, table))
    if at < (earliest := layouts[0].table.cutover.version):
        raise history_gone(table, earliest)
    return next(e for e in layouts if not e.table.retired or at <= e.table.retired.ceiling)


def _owner(map: ClusterMap, table: Table) -> Table:
    named = map.tables.get(table.name)
    if owner := named if named and named.id == table.id else map.table_with_id(table.id):
        return owner
    raise NotFound(f"table {table.name!r} has been {how_gone(map)}")


def how_gone(map: ClusterMap) -> str:
    """What became of a table that has left the map."""
    return "dropped, or renamed to a name that this token may not use" if map.limit else "dropped"


def as_of(map: ClusterMap, table: Table, at: int) -> Table:
    """The table's record, with the key and salts that it had at a version, or has now."""
    then = any_layout_of(map, table, at).table
    if not at:
        return then
    return replace(
        _owner(map, table),
        name=table.name,
        layout=then.layout,
        schema=then.schema,
        salts=then.salts,
        partitioning=then.partitioning,
    )


def history_gone(table: Table, earliest: int) -> HistoryGone:
    return HistoryGone(
        f"the history of table {table.name!r} does not go back that far: "
        f"the earliest time left is {describe_version(earliest)}",
        earliest,
    )


def renamed_at(map: ClusterMap, table: Table) -> int:
    """While this stays the same, no rename has given the name to another table."""
    return map.tables.get(table.name, table).renamed.revision


def layout_of(map: ClusterMap, table: Table, at: int = 0) -> Layout:
    """Likewise, if its key is still the same."""
    layout = any_layout_of(map, table, at)
    if layout.table.schema != table.schema:
        raise _rekeyed(table, layout.table)
    return layout


def place(opened: Table, now: Table, plain: bytes) -> bytes:
    """Where a row is kept now. A key still names it while the key has the same columns."""
    old, new = opened.schema, now.schema
    if old != new:
        if {(c.name, c.type) for c in old.columns} != {(c.name, c.type) for c in new.columns}:
            raise _rekeyed(opened, now)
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


def _rekeyed(opened: Table, table: Table) -> InvalidRequest:
    columns = ", ".join(map(str, table.schema.columns))
    if table.retired:
        return InvalidRequest(
            f"at that time, table {opened.name!r} had the {table.schema.method} key ({columns}): "
            "find its rows by a scan with a filter, and no prefix or bound"
        )
    return InvalidRequest(
        f"table {opened.name!r} now has the {table.schema.method} key ({columns}): "
        "open it again with db.table()"
    )
