"""Finding, making and dropping a table's indexes."""

from collections.abc import Iterable

from shardkv.internal.commands import idempotency_token
from shardkv.internal.connection import Connection
from shardkv.internal.requests.placing import Resalted, layout_of, renamed_at
from shardkv_proto import admin
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.indexes import By, Index, Scope, entries_name, parse_index_columns
from shardkv_proto.encoding.text import did_you_mean
from shardkv_proto.errors import ConditionFailed, Error, InvalidRequest, NotFound, Unavailable
from shardkv_proto.records import Table


def define(
    name: str, on: str | Iterable[str], scope: Scope, by: By, asynchronous: bool, unique: bool
) -> Index:
    if not isinstance(name, str):
        raise InvalidRequest(f"an index's name must be a string, not {name!r}")
    if scope not in ("local", "global") or by not in ("range", "hash"):
        raise InvalidRequest("an index's scope is local or global, and it is by range or by hash")
    return Index(
        name=name,
        columns=parse_index_columns(on),
        scope=scope,
        by=by,
        asynchronous=bool(asynchronous),
        unique=bool(unique),
        token=idempotency_token(),
    )


def _is_defined_as(found: Index, wanted: Index) -> bool:
    """By the text of the columns, which in an index from 0.1.0 are never paths."""

    def as_typed(index: Index) -> tuple[object, ...]:
        return (
            index.name,
            *map(str, index.columns),
            index.scope,
            index.by,
            index.asynchronous,
            index.unique,
            index.sparse,
        )

    return as_typed(found) == as_typed(wanted)


async def create(connection: Connection, table: Table, index: Index, exist_ok: bool) -> Index:
    await connection.catch_up()
    table = layout_of(connection.feed.map, table).table
    for found in table.live_indexes if exist_ok else ():
        if _is_defined_as(found, index):
            return found
    index.check(table.schema)
    try:
        await connection.see((await connection.admin(admin.CreateIndex(table.id, index))).revision)
    except ConditionFailed:
        if not exist_ok:
            raise
        await connection.catch_up()
    found = _named(connection.feed.map, table, index.name)
    if not _is_defined_as(found, index):
        raise ConditionFailed(f"index {index.name!r} already exists, with another definition")
    return found


async def until_built(connection: Connection, table: Table, index: Index) -> Index:
    """Takes as long as the build does."""

    def now() -> Index:
        tables = connection.feed.map.tables.values()  # Its table may be renamed meanwhile.
        owner = next((t for t in tables if any(i.id == index.id for i in t.indexes)), table)
        return current(connection.feed.map, owner, index)

    while (index := now()).state == "building":
        await connection.map_changed()
    if index.state == "failed":
        raise InvalidRequest(index.failure)
    return index


async def drop(connection: Connection, table: Table, name: str) -> None:
    await connection.catch_up()
    index = _named(connection.feed.map, table, name)
    await connection.see((await connection.admin(admin.DropIndex(index.id))).revision)


async def find(connection: Connection, table: Table, name: str) -> Index:
    """A map that shows the index as anything but ready may be old, and is brought up to date."""
    indexes = layout_of(connection.feed.map, table).table.indexes
    if not any(index.name == name and index.state == "ready" for index in indexes):
        await connection.catch_up()
    return _named(connection.feed.map, table, name)


async def find_ready(connection: Connection, table: Table, name: str) -> Index:
    index = await find(connection, table, name)
    if index.state == "building":
        raise Unavailable(
            f"index {name!r} is still building: `shardkv index list` shows how far it has got"
        )
    if index.state == "failed":
        raise Error(index.failure)
    return index


def current(cluster_map: ClusterMap, table: Table, index: Index) -> Index:
    """By id: an index made again under the same name is another, and may be building."""
    for each in layout_of(cluster_map, table).table.indexes:
        if each.id == index.id:
            return each
        if (each.name, each.token) == (index.name, index.token):
            raise Resalted
    if renamed_at(cluster_map, table) != table.renamed.revision and any(
        each.name == index.name for each in cluster_map.table(table.name).indexes
    ):
        raise Resalted  # The table that now has the name has an index of its own.
    raise NotFound(f"index {index.name!r} has been dropped")


def entries_table(cluster_map: ClusterMap, table: Table, index: Index) -> Table:
    """The hidden table of a global index that is ready."""
    return cluster_map.tables[entries_name(table.name, current(cluster_map, table, index).name)]


def _named(cluster_map: ClusterMap, table: Table, name: str) -> Index:
    indexes = {index.name: index for index in layout_of(cluster_map, table).table.indexes}
    if not isinstance(name, str) or name not in indexes:
        raise NotFound(f"table {table.name!r} has no index {name!r}{did_you_mean(name, indexes)}")
    return indexes[name]
