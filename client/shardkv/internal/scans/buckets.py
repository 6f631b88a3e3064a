"""Reading plain positions in order from a table whose salted keys lie elsewhere, in buckets."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from shardkv.internal.requests.dispatcher import Dispatcher, unwrap
from shardkv.internal.requests.placing import across_salting, as_of, layout_of
from shardkv_proto.encoding.counters import total_of
from shardkv_proto.encoding.keys import after_prefix
from shardkv_proto.encoding.rows import encode_fields, fields_of, stored_row, version_of
from shardkv_proto.encoding.salts import Salt
from shardkv_proto.encoding.schema import HASH_BYTES
from shardkv_proto.errors import Error
from shardkv_proto.expressions.conditions import compile_where
from shardkv_proto.expressions.paths import Path
from shardkv_proto.expressions.projections import decode_projection, encode_projection, project
from shardkv_proto.records import Table
from shardkv_proto.requests import Reply, Scan


class Stretch(NamedTuple):
    """Plain positions that are all of one salted key, or are all kept where they are."""

    start: bytes
    end: bytes
    salt: Salt | None = None

    def stored(self) -> list[tuple[bytes, bytes]]:
        salt = self.salt
        if salt is None:
            return [(self.start, self.end)]
        ends = salt.spread(self.end)
        if not self.end.startswith(salt.prefix):
            ends = list(map(after_prefix, salt.spread(salt.prefix)))
        return list(zip(salt.spread(self.start), ends, strict=True))


def stretches(salts: Sequence[Salt], start: bytes, end: bytes) -> list[Stretch]:
    """An interval in order, less the buckets that lie within it."""
    zones = [(p, salt) for salt in salts for p in (salt.prefix, *salt.spread(salt.prefix))]
    found = []
    for prefix, salt in sorted(zones, key=itemgetter(0)):
        past = after_prefix(prefix)
        found.append(Stretch(start, min(end, prefix)))
        if prefix == salt.prefix:
            found.append(Stretch(max(start, prefix), min(end, past), salt))
        start = max(start, past)
    return [each for each in (*found, Stretch(start, end)) if each.start < each.end]


def stored_intervals(salts: Sequence[Salt], start: bytes, end: bytes) -> list[tuple[bytes, bytes]]:
    return sorted(each for stretch in stretches(salts, start, end) for each in stretch.stored())


async def read_page(
    dispatcher: Dispatcher, table: Table, scan: Scan, *, any_key: bool = False
) -> Reply | Error:
    """As the dispatcher's, but in plain positions. It may hold more rows than the limit.

    With `any_key`, the positions need not be of the key that `table` has.
    """
    try:
        return await across_salting(partial(_read_page, dispatcher, table, scan, any_key))
    except Error as error:
        return error


async def _read_page(dispatcher: Dispatcher, table: Table, scan: Scan, any_key: bool) -> Reply:
    if not any_key:
        layout_of(dispatcher.network.feed.map, table, scan.at)
    table = as_of(dispatcher.network.feed.map, table, scan.at)
    if not table.salts:
        return unwrap(await dispatcher.read_page(table, scan))
    left = stretches(table.salts, scan.start, scan.end)
    if not left:
        return Reply(resume=scan.start if scan.reverse else scan.end)
    stretch = left[-1 if scan.reverse else 0]
    if stretch.salt:
        return await _merge(dispatcher, table, scan, stretch, stretch.salt)
    part = replace(scan, start=stretch.start, end=stretch.end)
    return unwrap(await dispatcher.read_page(table, part))


async def _merge(
    dispatcher: Dispatcher, table: Table, scan: Scan, stretch: Stretch, salt: Salt
) -> Reply:
    """A page from each bucket, cut where the first of them stopped."""
    each = replace(scan, count_only=False)  # A count cannot be cut.
    if table.counters:  # Only the total can be filtered.
        each = replace(each, where=b"", fields=b"")
    elif scan.count_only:
        each = replace(each, fields=encode_projection([Path((table.schema.names[0],))]))
    parts = [replace(each, start=start, end=end) for start, end in stretch.stored()]
    pages = [dispatcher.read_page(table, part) for part in parts]
    replies, home = [unwrap(await page) for page in pages], salt.prefix[:HASH_BYTES]
    stops = [
        stretch.end if reply.resume == part.end else home + reply.resume[HASH_BYTES:]
        for part, reply in zip(parts, replies, strict=True)
    ]
    resume = max(stops) if scan.reverse else min(stops)
    rows = [
        (plain, stored)
        for reply in replies
        for position, stored in zip(reply.positions, reply.values, strict=True)
        if ((plain := home + position[HASH_BYTES:]) >= resume) == scan.reverse
    ]
    rows.sort(reverse=scan.reverse)
    if table.counters:
        rows = _totals(table, scan, rows)
    positions, values = [plain for plain, _ in rows], [stored for _, stored in rows]
    return Reply(positions=positions, values=values, count=len(rows), resume=resume)


def _totals(
    table: Table, scan: Scan, stripes: list[tuple[bytes, bytes]]
) -> list[tuple[bytes, bytes]]:
    where, paths, rows = compile_where(scan.where), decode_projection(scan.fields), []
    for plain, own in groupby(stripes, key=itemgetter(0)):
        total = total_of(table.schema, [stored for _, stored in own])
        fields = fields_of(total)
        if where is None or where(fields):
            wanted = project(fields, paths) if paths else fields
            rows.append((plain, stored_row(version_of(total), encode_fields(wanted))))
    return rows
