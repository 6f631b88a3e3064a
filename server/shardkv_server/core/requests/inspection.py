"""What a node can say about a copy. Whatever reads all of it yields between pages."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from shardkv_proto.encoding.counters import striped
from shardkv_proto.errors import Unavailable
from shardkv_proto.reports.heat import Bulk
from shardkv_proto.reports.queries import CheckReport, CopyReport, FindSplit, SplitReport
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.load import Scale
from shardkv_server.core.partition.scrubber import Scrubber
from shardkv_server.core.partition.traffic import Traffic
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.runtime import Steps
from shardkv_server.core.storage.sections import PREFIX_BYTES
from shardkv_server.core.storage.store import Damaged, Item, Span
from shardkv_server.core.storage.tallies import Tally

EVEN_SHARE_MIN = 0.3  # Of the requests, on each side of a split by load.
DRAWS_MIN = 100  # For a split by load.
WEIGH_FOR_S = 0.5
REWEIGH_AT_CHANGE = 0.1  # Of the partition's size.


def report(hosted: HostedPartition) -> CopyReport:
    copy, progress, now = hosted.copy, hosted.copy.progress, hosted.copy.runtime.clock.now()
    size = copy.size if progress.state != "absent" else Tally()
    primary = hosted.replica.role if isinstance(hosted.replica.role, Primary) else None
    leader = hosted.leader
    return CopyReport(
        partition=copy.record.id,
        state=progress.state,
        rows=size.count,
        bytes=size.size_bytes,
        counted=copy.is_counted or not copy.is_complete,
        serving=leader is not None and leader.is_serving,
        reads_per_s=round(hosted.load.reads.per_s(now), 2),
        stale_reads_per_s=round(hosted.load.stale_reads.per_s(now), 2),
        writes_per_s=round(hosted.load.writes.per_s(now), 2),
        indexes=tuple(filter(None, (t.report() for t in leader.triggers.values())))
        if leader
        else (),
        problem=progress.problem,
        disputed=tuple(primary.comparison.disputed) if primary else (),
        history_bytes=hosted.state.history.size_bytes,
        horizon=hosted.state.history.horizon,
    )


def check(scrubber: Scrubber, hosted: HostedPartition) -> Steps[CheckReport]:
    copy, history = hosted.copy, hosted.state.history
    yield from scrubber.check(copy.ranges.values() if copy.is_complete else ())
    while copy.is_complete and history.progress.recount_to and history.recount():
        yield
    table = copy.runtime.map.table_of(copy.record)
    stripes: list[bytes] = []
    with suppress(Damaged):
        for items in _pages(copy) if table and table.counters and copy.is_complete else ():
            assert table
            stripes += striped(table, (key[PREFIX_BYTES:] for key, _ in items))
            yield
    if not copy.is_complete and not copy.progress.problem:
        raise Unavailable(f"the node has no complete copy of partition {copy.record.id}")
    return CheckReport(copy.size.count, copy.progress.problem, tuple(stripes))


def find_split(traffic: Traffic, hosted: HostedPartition, query: FindSplit) -> Steps[SplitReport]:
    if query.by == "load":
        return SplitReport(_load_boundary(traffic, hosted.copy))
    try:
        return SplitReport((yield from _size_boundary(hosted.copy)))
    except Damaged as error:
        raise Unavailable(str(error)) from error


def weigh(hosted: HostedPartition) -> Steps[Bulk]:
    """Read on from where the last asking stopped. A partition that stays as it is costs nothing."""
    copy, scale, size = hosted.copy, hosted.load.scale, hosted.copy.size.size_bytes
    if not scale or abs(size - scale.size_bytes) > REWEIGH_AT_CHANGE * size:
        scale = hosted.load.scale = Scale(copy.start, size)
    deadline = copy.runtime.clock.now() + WEIGH_FOR_S
    while copy.is_complete and scale.cursor < copy.end and copy.runtime.clock.now() < deadline:
        try:
            items, scale.cursor = copy.page(Span(scale.cursor, copy.end))
        except Damaged as error:
            raise Unavailable(str(error)) from error
        for key, stored in items:
            scale.add(key[PREFIX_BYTES:], len(stored))
        yield
    return scale.largest


def _pages(copy: Copy) -> Iterator[list[Item]]:
    cursor = copy.start
    while cursor < copy.end:
        record = copy.runtime.map.partitions.get(copy.record.id)
        if not copy.is_complete or record is not copy.record:
            raise Unavailable(f"partition {copy.record.id} changed while it was read")
        items, cursor = copy.page(Span(cursor, copy.end))
        yield items


def _size_boundary(copy: Copy) -> Steps[bytes | None]:
    """The boundary between rows that is nearest to halving the bytes."""
    table = copy.runtime.map.table_of(copy.record)
    if table is None or not copy.is_counted:
        raise Unavailable(f"the size of partition {copy.record.id} is not known yet")
    half, before = copy.size.size_bytes / 2, 0
    best, best_miss, previous = None, half, None
    for items in _pages(copy):
        for key, stored in items:
            boundary = table.schema.boundary_at(key[PREFIX_BYTES:])
            if boundary != previous and before:
                if abs(before - half) < best_miss:
                    best, best_miss = boundary, abs(before - half)
                if before >= half:
                    return best
            previous, before = boundary, before + len(stored)
        yield
    return best


def _load_boundary(traffic: Traffic, copy: Copy) -> bytes | None:
    """At the median of the sampled requests, if that shares them out evenly enough."""
    record, table = copy.record, copy.runtime.map.table_of(copy.record)
    touches = traffic.touches(copy.runtime.clock.now(), record.layout)
    draws = sorted(
        (t.position, t.weight) for t in touches if record.start <= t.position < record.end
    )
    if table is None or len(draws) < DRAWS_MIN:
        return None
    sums = list(accumulate(weight for _, weight in draws))
    boundary = table.schema.boundary_at(draws[bisect_left(sums, sums[-1] / 2)][0])
    share = sum(weight for position, weight in draws if position < boundary) / sums[-1]
    is_even = EVEN_SHARE_MIN <= share <= 1 - EVEN_SHARE_MIN
    return boundary if is_even and record.start < boundary < record.end else None
