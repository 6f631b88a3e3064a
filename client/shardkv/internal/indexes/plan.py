"""What a query's options mean: an interval of an index's entries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.msgpack import encode

from shardkv.expressions import condition_of
from shardkv.internal.requests.drafts import key_values
from shardkv.internal.scans.cursor import Cursors
from shardkv.internal.scans.narrowing import Narrowing, Part, narrow
from shardkv.internal.scans.plan import (
    bounds_of,
    limit_of,
    paths_of,
    row_to_follow,
    segment_of,
)
from shardkv.values import Key, QueryOptions
from shardkv_proto.encoding.indexes import (
    POSITION_BYTES_KEPT,
    PRESENT,
    VALUES_BYTES_KEPT,
    Bounds,
    Index,
    shorten,
)
from shardkv_proto.encoding.keys import END, after_prefix
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import encode_filter
from shardkv_proto.expressions.projections import encode_projection
from shardkv_proto.expressions.tree import Condition
from shardkv_proto.limits import ROW_BYTES_MAX
from shardkv_proto.records import Table

_CURSOR_BYTES_MAX = 3 * ROW_BYTES_MAX  # It holds long values in full, and escaped.


class SortKey(NamedTuple):
    """A place in an index's order. Among entries that were shortened alike, these sort rightly."""

    values: bytes  # In full, if the entry has them shortened. Otherwise empty.
    entry: bytes

    @property
    def run(self) -> bytes:
        """What it shares with the entries that are out of order around it, if any can be."""
        return self.values[:VALUES_BYTES_KEPT]

    def encode(self) -> bytes:
        return len(self.entry).to_bytes(2) + self.entry + self.values

    @classmethod
    def decode(cls, data: bytes) -> "SortKey":
        end = 2 + min(int.from_bytes(data[:2]), len(END) - 1)
        return cls(data[end:], data[2:end])


@dataclass(frozen=True, slots=True, kw_only=True)
class QueryPlan:
    table: Table
    index: Index
    bounds: Bounds
    start: bytes  # The entries to read, which may be more.
    end: bytes
    one_value: bool  # Every column is given, so the entries are in order however long they are.
    within: tuple[bytes, bytes]  # The positions of the rows.
    reverse: bool
    condition: Condition | None
    where: bytes  # The condition, encoded.
    fields: bytes
    limit: int | None
    stale: bool
    wait: bool
    cursors: Cursors
    after: SortKey | None  # What the caller's cursor named.

    @property
    def is_exact(self) -> bool:
        """Whether every entry that is read is one that was asked for."""
        low, high = self.bounds.low, self.bounds.high
        short = max(len(low), len(high) if high != END else 0) <= VALUES_BYTES_KEPT
        return self.one_value or (short and not (self.after and self.after.values))

    @property
    def filters_here(self) -> bool:
        """Whether nodes cannot tell how many of the entries that they send give a row."""
        return self.index.scope == "global" and bool(self.where or self.index.on_elements)

    def rest(self, after: SortKey | None) -> tuple[bytes, bytes]:
        """The entries to read for all that follows a sort key."""
        if after is None or not after.entry:
            return self.start, self.end
        if after.run and not self.one_value:
            low, high = after.run, after_prefix(after.run)
        else:
            low, high = after.entry + b"\0", after.entry
        return (
            (self.start, min(self.end, high)) if self.reverse else (max(self.start, low), self.end)
        )


def check_options(options: QueryOptions) -> None:
    if unknown := options.keys() - QueryOptions.__annotations__.keys():
        raise TypeError(f"a query has no option {min(unknown)!r}")
    if options.get("at") is not None:
        raise InvalidRequest("indexes have no history: to read at an instant, scan with `where`")


def plan_query(table: Table, index: Index, options: QueryOptions) -> QueryPlan:
    given = options.get("prefix")
    prefix = () if given is None else key_values(given)
    bounds = bounds_of(options)
    _check(index, prefix, bounds, is_segment=options.get("segment") is not None)
    low = base = index.prefix(prefix) if prefix else b""
    high = after_prefix(base)
    for operator, value in bounds:
        column = index.columns[len(prefix)]
        first = base + index.encode(column, value)
        low, high = narrow(max(low, base + PRESENT), high, operator, first, column.descending)
    condition = condition_of(options.get("where"))
    where = encode_filter(condition)
    if condition is not None:
        first, past = _allowed(index, condition, len(prefix), base)
        low, high = max(low, first), min(high, past)

    within = _within(table, index, options.get("within"))
    if one_value := len(prefix) == len(index.columns):
        start = shorten(base, VALUES_BYTES_KEPT) + within[:POSITION_BYTES_KEPT]
        end = after_prefix(start)
    else:
        start, end = low[:VALUES_BYTES_KEPT], high
        if len(high) > VALUES_BYTES_KEPT:
            end = after_prefix(high[:VALUES_BYTES_KEPT])

    rows, segment = (within, after_prefix(within)), segment_of(options)
    if index.scope == "local":
        rows = max(rows[0], segment[0]), min(rows[1], segment[1])
    else:
        start, end = max(start, segment[0]), min(end, segment[1])

    reverse, cursor = bool(options.get("reverse")), options.get("cursor")
    binding = encode([index.name, index.columns, index.by, base, within])
    cursors = Cursors(table, binding, reverse, _CURSOR_BYTES_MAX)
    after = None if cursor is None else SortKey.decode(cursors.decode(cursor)[0])
    if (row := row_to_follow(options)) is not None:
        after = _sort_key(table, index, row)
    return QueryPlan(
        table=table,
        index=index,
        bounds=Bounds(low, high, reverse),
        start=start,
        end=end if low < high and rows[0] < rows[1] else start,
        one_value=one_value,
        within=rows,
        reverse=reverse,
        condition=condition,
        where=where,
        fields=encode_projection(paths_of(options.get("fields"))),
        limit=limit_of(options.get("limit")),
        stale=bool(options.get("stale")),
        wait=bool(options.get("wait")),
        cursors=cursors,
        after=after,
    )


def _allowed(index: Index, condition: Condition, given: int, base: bytes) -> tuple[bytes, bytes]:
    """One interval with all the values that a filter allows after so many given ones."""
    # Narrower bounds would change at which of its elements a row comes, and so the order.
    if index.on_elements or (index.by == "hash" and not given):
        return b"", END
    columns = [Part(c.path.head, c.type, c.descending, True) for c in index.columns[given:]]
    intervals = sorted(each.behind(base) for each in Narrowing(condition, columns).allowed())
    return (intervals[0][0], intervals[-1][1]) if intervals else (base, base)


def _sort_key(table: Table, index: Index, row: Mapping[str, Any]) -> SortKey:
    found = index.values_of(row)
    if len(found) != 1:
        raise InvalidRequest(f"`after` is a row with exactly one entry in index {index.name!r}")
    entry = index.first_entry(table.schema.position(table.schema.key_of(row)), row, Bounds())
    return SortKey(found[0] if len(found[0]) > VALUES_BYTES_KEPT else b"", entry)


def _check(
    index: Index, prefix: Sequence[object], bounds: list[tuple[str, Any]], *, is_segment: bool
) -> None:
    name, columns = index.name, index.columns
    if len(prefix) > len(columns):
        on = ", ".join(map(str, columns))
        raise InvalidRequest(f"index {name!r} is on ({on}), but {len(prefix)} values were given")
    if index.by == "hash" and not prefix and (bounds or not is_segment):
        raise InvalidRequest(
            f"index {name!r} is placed by a hash of {columns[0].name!r}, so a query must give that "
            "value; for ranges, or for all of it, make an index with --by range"
        )
    if prefix and prefix[0] is None:
        raise InvalidRequest(f"index {name!r} leaves out the rows that have no {columns[0].name!r}")
    if bounds and len(prefix) == len(columns):
        raise InvalidRequest("the prefix gives every column, so none is left for a bound")
    for operator, _ in bounds:
        column = columns[len(prefix)]
        if operator == "starts_with" and column.type not in ("str", "bytes"):
            raise InvalidRequest(f"starts_with needs a str or bytes column, not {column}")


def _within(table: Table, index: Index, key: Key | None) -> bytes:
    """What the positions of the rows that may be returned start with."""
    if key is None:
        return b""
    hashed, values = table.schema.hashed, key_values(key)
    if index.scope != "local" or not hashed:
        raise InvalidRequest("`within` is for a local index, on a table that has a hash key")
    if len(values) != len(hashed):
        raise InvalidRequest(f"`within` takes the hash key, ({', '.join(map(str, hashed))})")
    return table.schema.prefix(values)
