"""What a scan's options mean: intervals of positions, and a filter for the rest."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64_digest

from shardkv.expressions import F, Field, comparison, condition_of, several
from shardkv.internal.history.instants import At, Instant, check_at, fixed_version, resolve
from shardkv.internal.requests.calls import Network
from shardkv.internal.requests.drafts import key_values
from shardkv.internal.requests.runtime import MapSource
from shardkv.internal.requests.tracing import Tracer
from shardkv.internal.scans.cursor import Cursors, Past
from shardkv.internal.scans.narrowing import Narrowing, Part, narrow
from shardkv.internal.scans.shapes import BOUNDS, tracer_for
from shardkv.values import ScanOptions
from shardkv_proto.encoding.keys import END, after_prefix
from shardkv_proto.encoding.scalars import native
from shardkv_proto.encoding.schema import HASH_BYTES, Column, Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import encode_filter
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.projections import encode_projection
from shardkv_proto.expressions.tree import Condition, encode_tree
from shardkv_proto.limits import KEY_BYTES_MAX, SCAN_FIELDS_MAX
from shardkv_proto.records import Table
from shardkv_proto.reports.slow import Kind

PAGE_ROWS_DEFAULT = 100
SEGMENTS_MAX = 1_000_000

# Longer than any position, so a bound cut here still compares the same way with every one.
_BOUND_BYTES_MAX = HASH_BYTES + KEY_BYTES_MAX + 1

# A node compiles the filter for each interval. Past this in all, one wide interval costs less.
_FILTERS_BYTES_MAX = 2 << 20


class Section(NamedTuple):
    """An interval of positions to read, and the filter for its rows."""

    start: bytes
    end: bytes
    where: bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class ScanPlan:
    table: Table
    start: bytes
    end: bytes
    reverse: bool
    options: ScanOptions
    prefix: Sequence[object]
    condition: Condition | None
    where: bytes  # The condition, encoded.
    fields: bytes
    limit: int | None
    stale: bool
    cursors: Cursors
    after: bytes  # The position that the caller's cursor named, if any.
    at: At | None  # As the caller gave it.
    past: Past | None  # From the cursor, or else from `at` once the plan is `pinned`.
    is_whole: bool  # It has no prefix or bound, and so makes sense under any key.

    @property
    def version(self) -> int:
        return self.past.version if self.past else 0

    def sections(self, schema: Schema | None = None) -> list[Section]:
        """Those parts of [start, end), in order, where the filter allows a row under this key."""
        whole = [Section(self.start, self.end, self.where)] if self.start < self.end else []
        if self.condition is None or self.table.index_of:
            return whole
        schema = schema or self.table.schema
        given = self.prefix if len(self.prefix) >= len(schema.hashed) else ()
        hashed = 0 if given else len(schema.hashed)
        columns = [Part(Path((c.name,)), c.type, c.descending) for c in schema.columns]
        narrowing = Narrowing(self.condition, columns[len(given) :])
        allowed, base = narrowing.allowed(), schema.prefix(given) if given else b""
        if any(len(each.fixed) < hashed for each in allowed):
            return whole
        sections, size_bytes = [], 0
        for each in allowed:
            bounds = each.behind(xxh3_64_digest(b"".join(each.fixed[:hashed])) if hashed else base)
            low, high = (bound[:_BOUND_BYTES_MAX] if bound < END else END for bound in bounds)
            if (start := max(low, self.start)) < (end := min(high, self.end)):
                where = self.where
                if len(allowed) > 1 and size_bytes <= _FILTERS_BYTES_MAX:
                    where = encode_tree(narrowing.trimmed(each.fixed))
                    size_bytes += len(where)
                sections.append(Section(start, end, where))
        sections.sort()
        if size_bytes > _FILTERS_BYTES_MAX:
            return [Section(sections[0].start, sections[-1].end, self.where)]
        return sections

    def tracer(self, network: Network, kind: Kind) -> Tracer:
        options: Mapping[str, Any] = {**self.options, "prefix": self.prefix}
        if len(self.prefix) < len(self.table.schema.hashed):  # They are in the condition.
            options = {**options, **dict.fromkeys(["prefix", *BOUNDS])}
        tracer = tracer_for(network, kind, self.table, options, self.condition, where=self.where)
        tracer.expect(self.limit)
        return tracer

    def pinned(self, feed: MapSource) -> "ScanPlan":
        """With the version and the table that it reads, if it is of the past."""
        table, past = self.table, self.past
        if isinstance(self.at, Instant) or (self.at is not None and not past):
            table, version = resolve(feed, table, self.at)
            past = past or Past(version, table.id)
        if not past or (past == self.past and past.table == self.table.id):
            return self
        return replace(self, table=msgspec.structs.replace(table, id=past.table), past=past)


def plan_scan(table: Table, options: ScanOptions) -> ScanPlan:
    if unknown := options.keys() - ScanOptions.__annotations__.keys():
        raise TypeError(f"a scan has no option {min(unknown)!r}")
    schema = table.schema
    given = options.get("prefix")
    prefix = () if given is None else key_values(given)
    bounds = bounds_of(options)
    _check(schema, prefix, bounds)
    encoded_prefix = b"".join(map(Column.encode, schema.columns, prefix))

    conditions = []
    if len(prefix) >= len(schema.hashed):
        start, end = _interval(schema, prefix, bounds)
    else:  # Hashing has scattered these values, so every row must be looked at.
        start, end = b"", END
        conditions = [F(name) == value for name, value in zip(schema.names, prefix, strict=False)]
        conditions += [comparison(F(schema.names[len(prefix)]), *bound) for bound in bounds]

    reverse = bool(options.get("reverse"))
    cursors = Cursors(table, encoded_prefix, reverse)
    cursor = options.get("cursor")
    after, past = (b"", None) if cursor is None else cursors.decode(cursor)
    _check_instant(options, after, past)
    if (row := row_to_follow(options)) is not None:
        after = schema.position(schema.key_of(row))
    low, high = segment_of(options)
    start, end = max(start, low), min(end, high)
    if after and reverse:
        end = min(end, after)
    elif after:
        start = max(start, after + b"\x00")

    condition = condition_of(options.get("where"), *conditions)
    return ScanPlan(
        table=table,
        start=start,
        end=end,
        reverse=reverse,
        options=options,
        prefix=tuple(prefix),
        condition=condition,
        where=encode_filter(condition),
        fields=encode_projection(paths_of(options.get("fields"))),
        limit=limit_of(options.get("limit")),
        stale=bool(options.get("stale")),
        cursors=cursors,
        after=after,
        at=options.get("at"),
        past=past,
        is_whole=not (prefix or bounds) and row is None,
    )


def _check_instant(options: ScanOptions, after: bytes, past: Past | None) -> None:
    at = options.get("at")
    if at is not None or past:
        check_at(past.version if past and at is None else at, stale=options.get("stale"))
    # A time ago is another instant each time that it is given, so it yields to the cursor.
    if at is not None and (fixed_version(at) not in (None, past.version) if past else after):
        raise InvalidRequest("the cursor is from a scan of another instant")


def row_to_follow(options: ScanOptions) -> Mapping[str, Any] | None:
    row = options.get("after")
    if row is not None and (not isinstance(row, Mapping) or options.get("cursor") is not None):
        raise InvalidRequest("`after` is a row, or its key as a mapping, in place of a cursor")
    return row


def segment_of(options: ScanOptions) -> tuple[bytes, bytes]:
    """An even share of all positions, and so of the rows if they are placed by a hash."""
    match segment := options.get("segment"):
        case None:
            return b"", END
        case (int(number), int(count)) if 0 <= number < count <= SEGMENTS_MAX:
            low, high = (((each << 64) // count).to_bytes(9)[1:] for each in (number, number + 1))
            return low if number else b"", high if number + 1 < count else END
    raise InvalidRequest(
        f"a segment must be (number, count), with 0 <= number < count <= {SEGMENTS_MAX:,}, "
        f"not {segment!r}"
    )


def plan_page(table: Table, options: ScanOptions) -> ScanPlan:
    plan = plan_scan(table, options)
    return replace(plan, limit=page_limit(plan.limit))


def page_limit(limit: int | None) -> int:
    if limit == 0:
        raise InvalidRequest("a page holds at least one row")
    return limit or PAGE_ROWS_DEFAULT


def bounds_of(options: ScanOptions) -> list[tuple[str, Any]]:
    return [
        (operator, value)
        for name, operator in BOUNDS.items()
        if (value := options.get(name)) is not None
    ]


def _check(schema: Schema, prefix: Sequence[object], bounds: list[tuple[str, Any]]) -> None:
    if len(prefix) > len(schema.columns):
        raise schema.wrong_arity(len(prefix))
    if bounds and len(prefix) == len(schema.columns):
        raise InvalidRequest("the prefix gives the whole key, so no column is left for a bound")
    for operator, value in bounds:
        column = schema.columns[len(prefix)]
        if operator == "starts_with" and column.type not in ("str", "bytes"):
            raise InvalidRequest(f"starts_with needs a str or bytes column, not {column}")
        column.encode(value)


def _interval(
    schema: Schema, prefix: Sequence[object], bounds: list[tuple[str, Any]]
) -> tuple[bytes, bytes]:
    base = schema.prefix(prefix)
    start, end = base, after_prefix(base)
    for operator, value in bounds:
        column = schema.columns[len(prefix)]
        # Two more bytes, since a terminator may yet be taken off.
        first = (base + column.encode(value))[: _BOUND_BYTES_MAX + 2]
        start, end = narrow(start, end, operator, first, column.descending)
    return start, end


def paths_of(fields: Iterable[Field] | None) -> list[Path]:
    if fields is None:
        return []
    if not (paths := several(fields, SCAN_FIELDS_MAX)):
        raise InvalidRequest("`fields` is a list of one or more names")
    return paths


def limit_of(limit: int | None) -> int | None:
    if limit is not None and (type(limit := native(limit)) is not int or limit < 0):
        raise InvalidRequest(f"a limit must be a whole number, 0 or more, not {limit!r}")
    return limit
