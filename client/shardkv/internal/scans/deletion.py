"""Deleting an interval of positions on the nodes, a page at a time.

Each step goes to whoever owns its first position now, so splits, merges, moves and failovers
change nothing.
"""

from collections import Counter
from typing import cast

from shardkv.internal.requests.dispatcher import Dispatcher
from shardkv.internal.requests.placing import Resalted, Swapped, layout_of
from shardkv.internal.requests.runtime import side_by_side
from shardkv.internal.scans.buckets import stretches
from shardkv.internal.scans.plan import ScanPlan, plan_scan
from shardkv.values import RangeOptions, ScanOptions
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.ranges import Erase, Erased
from shardkv_proto.encoding.salts import Salt
from shardkv_proto.errors import Error, InvalidRequest, OutcomeUnknown, PartialWrite
from shardkv_proto.operations import Kind
from shardkv_proto.records import Table

STEPS_IN_FLIGHT_MAX = 4


def plan_erasure(table: Table, options: RangeOptions, everything: bool) -> ScanPlan:
    if unknown := options.keys() - RangeOptions.__annotations__.keys():
        raise TypeError(f"delete_range has no option {min(unknown)!r}")
    if options.get("starts_with") in ("", b""):  # Most likely a variable that was never set.
        raise InvalidRequest(
            "an empty starts_with matches every row: if that is meant, leave it out"
        )
    plan = plan_scan(table, cast(ScanOptions, options))
    is_narrowed = (plan.start, plan.end, plan.where) != (b"", END, b"")
    if is_narrowed and everything:
        raise InvalidRequest("ask for every row, or give a prefix, bound or filter, but not both")
    if not is_narrowed and everything is not True:
        raise InvalidRequest(
            "with no prefix, bound or filter this would delete every row: "
            "if that is meant, give everything=True, or --all on the command line"
        )
    return plan


async def erase(dispatcher: Dispatcher, plan: ScanPlan, id: str = "") -> int:
    """After an error no step begins, and those under way end, so that the count is right.

    Once it has deleted a row, it does not go on in another table that is given the name.
    """
    dispatcher = dispatcher.traced(plan.tracer(dispatcher.network, "delete range"))
    deleted, errors = await _erase(dispatcher, plan, id)
    while errors and all(
        isinstance(error, Resalted) or (isinstance(error, Swapped) and not deleted)
        for error in errors
    ):
        rest, errors = await _erase(dispatcher, plan, id)
        deleted += rest
    if not errors:
        return deleted
    in_doubt = any(isinstance(error, OutcomeUnknown) for error in errors)
    if not deleted and not in_doubt:
        raise errors[0]
    more = ", and perhaps more" if in_doubt else ""
    raise PartialWrite(
        f"stopped with {deleted:,} rows deleted{more}: {errors[0]}; run it again for the rest",
        deleted,
    ) from errors[0]


async def _erase(dispatcher: Dispatcher, plan: ScanPlan, id: str) -> tuple[int, list[Error]]:
    """One pass, in the layout that the table has now."""
    layout = layout_of(dispatcher.network.feed.map, plan.table)
    table = layout.table
    pieces = (
        (max(start, partition.start), min(end, partition.end), section.where, stretch.salt)
        for section in plan.sections()
        for stretch in stretches(table.salts, section.start, section.end)
        for start, end in stretch.stored()
        for partition in layout.overlapping(start, end)
    )
    counts: Counter[Salt | None] = Counter()
    errors: list[Error] = []

    async def erase_pieces() -> None:
        for start, end, where, salt in pieces:
            body = Erase(end, where, id).encode()
            while start < end and not errors:
                step = (start, Kind.ERASE, body)
                (result,) = await dispatcher.write_many(table, [step])
                if isinstance(result, Error):
                    errors.append(result)
                else:
                    erased = Erased.decode(result.value)
                    counts[salt] += erased.count
                    start = erased.resume

    await side_by_side(dispatcher.network.loop, erase_pieces, STEPS_IN_FLIGHT_MAX)
    # The stripes of a counter are one row.
    return sum(min(n, 1) if salt and table.counters else n for salt, n in counts.items()), errors
