"""What a node can say about a copy. Whatever reads all of it yields between pages."""

from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import TypeAlias, TypeVar

from shardkv_proto.counters import striped
from shardkv_proto.errors import Unavailable
from shardkv_proto.heat import Bulk
from shardkv_proto.inquiries import CheckReport, CopyReport, FindSplit, SplitReport
from shardkv_server.core.partition.load import Scale
from shardkv_server.core.partition.scrubber import Scrubber
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.storage.sections import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import Damaged, Item, Span
from shardkv_server.core.storage.tallies import Tally

EVEN_SHARE_MIN = 0.3  # Of the requests, on each side of a split by load.
WEIGH_FOR_S = 0.5
REWEIGH_AT_CHANGE = 0.1  # Of the partition's size.

T = TypeVar("T")
Paged: TypeAlias = Generator[None, None, T]


def report(replica: Replica) -> CopyReport:
    copy, progress, now = replica.copy, replica.copy.progress, replica.copy.context.clock.now()
    size = copy.size if progress.state != "absent" else Tally()
    primary = replica.role if isinstance(replica.role, Primary) else None
    upkeep = replica.upkeep()
    return CopyReport(
        partition=copy.record.id,
        state=progress.state,
        rows=size.count,
        bytes=size.size_bytes,
        counted=copy.is_counted or not copy.is_whole,
        serving=primary is not None and primary.is_serving,
        reads_per_s=round(replica.load.reads.per_s(now), 2),
        writes_per_s=round(replica.load.writes.per_s(now), 2),
        indexes=upkeep.reports() if upkeep else (),
        problem=progress.problem,
        disputed=tuple(primary.comparison.disputed) if primary else (),
    )


def check(scrubber: Scrubber, copy: Copy) -> Paged[CheckReport]:
    yield from scrubber.check(copy.intervals if copy.is_whole else ())
    table = copy.context.map.table_of(copy.record)
    stripes: list[bytes] = []
    with suppress(Damaged):
        for items in _pages(copy) if table and table.counters and copy.is_whole else ():
            assert table
            stripes += striped(table, (key[ROW_PREFIX_BYTES:] for key, _ in items))
            yield
    if not copy.is_whole and not copy.progress.problem:
        raise Unavailable(f"the node has no whole copy of partition {copy.record.id}")
    return CheckReport(copy.size.count, copy.progress.problem, tuple(stripes))


def find_split(replica: Replica, inquiry: FindSplit) -> Paged[SplitReport]:
    if inquiry.by == "load":
        return SplitReport(_load_boundary(replica))
    try:
        return SplitReport((yield from _size_boundary(replica.copy)))
    except Damaged as error:
        raise Unavailable(str(error)) from error


def weigh(replica: Replica) -> Paged[Bulk]:
    """Read on from where the last asking stopped. A partition that stays as it is costs nothing."""
    copy, scale, size = replica.copy, replica.load.scale, replica.copy.size.size_bytes
    if not scale or abs(size - scale.size_bytes) > REWEIGH_AT_CHANGE * size:
        scale = replica.load.scale = Scale(copy.start, size)
    deadline = copy.context.clock.now() + WEIGH_FOR_S
    while copy.is_whole and scale.cursor < copy.end and copy.context.clock.now() < deadline:
        try:
            items, scale.cursor = copy.page(Span(scale.cursor, copy.end))
        except Damaged as error:
            raise Unavailable(str(error)) from error
        for key, stored in items:
            scale.add(key[ROW_PREFIX_BYTES:], len(stored))
        yield
    return scale.largest


def _pages(copy: Copy) -> Iterator[list[Item]]:
    cursor = copy.start
    while cursor < copy.end:
        record = copy.context.map.partitions.get(copy.record.id)
        if not copy.is_whole or record is not copy.record:
            raise Unavailable(f"partition {copy.record.id} changed while it was read")
        items, cursor = copy.page(Span(cursor, copy.end))
        yield items


def _size_boundary(copy: Copy) -> Paged[bytes | None]:
    """The boundary between rows that is nearest to halving the bytes."""
    table = copy.context.map.table_of(copy.record)
    if table is None or not copy.is_counted:
        raise Unavailable(f"the size of partition {copy.record.id} is not known yet")
    half, before = copy.size.size_bytes / 2, 0
    best, best_miss, previous = None, half, None
    for items in _pages(copy):
        for key, stored in items:
            boundary = table.schema.boundary_at(key[ROW_PREFIX_BYTES:])
            if boundary != previous and before:
                if abs(before - half) < best_miss:
                    best, best_miss = boundary, abs(before - half)
                if before >= half:
                    return best
            previous, before = boundary, before + len(stored)
        yield
    return best


def _load_boundary(replica: Replica) -> bytes | None:
    record, load = replica.copy.record, replica.load
    table, middle = replica.copy.context.map.table_of(record), load.middle()
    if table is None or middle is None:
        return None
    boundary = table.schema.boundary_at(middle)
    is_even = EVEN_SHARE_MIN <= load.share_before(boundary) <= 1 - EVEN_SHARE_MIN
    return boundary if is_even and record.start < boundary < record.end else None
