"""Finding a row by a unique index, inside a transaction.

A row that has the value is the only one, for as long as it stays unchanged. So only when none has
it is the entry validated too: no other row may have claimed the value since.
"""

from collections.abc import Iterator

from shardkv.internal.connection import Connection
from shardkv.internal.indexes import catalog
from shardkv.internal.indexes.plan import QueryPlan, check_options, plan_query
from shardkv.internal.requests.drafts import key_values
from shardkv.internal.requests.placing import Resalted, layout_of
from shardkv.internal.transactions.attempt import Attempt, check_present
from shardkv.internal.transactions.scans import as_scanned
from shardkv.values import QueryOptions, Row, row_of
from shardkv_proto.encoding.indexes import Index, owners_in
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.encoding.salts import unsalted
from shardkv_proto.errors import Conflict, InvalidRequest
from shardkv_proto.records import Table

_OPTIONS = {"prefix", "where", "fields", "limit", "reverse", "wait"}


async def look_up(attempt: Attempt, table: Table, index: Index, entry: bytes, count: int) -> bytes:
    """The stored row that has an entry after the first `count` writes, or empty bytes."""
    own = attempt.written(table)
    await attempt.read(table, attempt.unread(table, own, count))
    if stored := _holder(attempt, table, index, entry, own, count):
        return stored
    cluster_map = attempt.dispatcher.network.feed.map
    try:
        entries = catalog.entries_table(cluster_map, table, index)
        was_read = attempt.has_read(entries, entry)
        owners = owners_in(await attempt.get(entries, entry))
        catalog.current(cluster_map, table, index)  # The entry may be a namesake's.
    except Resalted:
        raise Conflict(
            f"table {table.name!r} was salted, rekeyed or renamed during the transaction"
        ) from None
    # Even those that it has overwritten, since a node relies on that if it takes their value.
    named = [unsalted(table.salts, owner.position) for owner in owners]
    await attempt.read(table, [each for each in named if not attempt.has_read(table, each)])
    stored = _holder(attempt, table, index, entry, named, count)
    if stored and not was_read:
        attempt.forget(entries, entry)
    return stored


def _holder(
    attempt: Attempt, table: Table, index: Index, entry: bytes, positions: list[bytes], count: int
) -> bytes:
    for position in positions:
        stored = attempt.row(table, position, count)
        if stored and entry in index.entries(position, fields_of(stored)):
            return stored
    return b""


def _check_unique(index: Index) -> None:
    if not index.unique:
        raise InvalidRequest(
            f"a transaction cannot query index {index.name!r}, since it is not unique: query it "
            "first, and then get the rows by key inside the transaction"
        )


def _plan(table: Table, index: Index, options: QueryOptions) -> QueryPlan:
    _check_unique(index)
    given = {name for name, value in options.items() if value is not None and value is not False}
    plan, prefix = plan_query(table, index, options), options.get("prefix")
    values = () if prefix is None else key_values(prefix)
    if given - _OPTIONS or not plan.one_value or any(value is None for value in values):
        on = ", ".join(column.name for column in index.columns)
        raise InvalidRequest(
            f"a transaction looks up one value of index {index.name!r}: give all of ({on}) as the "
            "prefix, with no None, and beside it only `where` and `fields`"
        )
    return plan


class Lookup:
    """As `QueryReader`, for at most one row. It sees the writes that were made before it."""

    cursor = None

    def __init__(self, attempt: Attempt, table: Table, name: str, options: QueryOptions) -> None:
        check_present(options.get("stale"), options.get("at"))
        check_options(options)
        attempt.written(table)  # Which refuses a table that it cannot use.
        for index in attempt.dispatcher.network.feed.map.tables.get(table.name, table).indexes:
            if index.name == name:
                _plan(table, index, options)
        self.rows: Iterator[Row] = iter(())
        self.ended = False
        self._attempt, self._table, self._name, self._options = attempt, table, name, options
        self._count = len(attempt.writes)

    async def fetch(self, connection: Connection) -> None:
        index = await catalog.find_ready(connection, self._table, self._name)
        plan = _plan(layout_of(connection.feed.map, self._table).table, index, self._options)
        stored = await look_up(self._attempt, plan.table, index, plan.start, self._count)
        if plan.limit != 0 and (stored := as_scanned(stored, plan.where, plan.fields)):
            self.rows = iter([row_of(stored)])
        self.ended = True
