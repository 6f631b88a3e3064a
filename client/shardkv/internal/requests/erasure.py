"""Deleting an interval of positions on the nodes, a page at a time.

Each step goes to whoever owns its first position now, so splits, merges, moves and failovers
change nothing.
"""

import asyncio

from shardkv.internal.requests.calls import layout_of
from shardkv.internal.requests.dispatcher import Dispatcher
from shardkv.internal.scans.plan import ScanPlan, plan_scan
from shardkv.values import RangeOptions, ScanOptions
from shardkv_proto.errors import Error, InvalidRequest, OutcomeUnknown, PartialWrite
from shardkv_proto.keys import END
from shardkv_proto.operations import UNCONDITIONAL, Kind
from shardkv_proto.ranges import Erase, Erased
from shardkv_proto.records import Table

STEPS_IN_FLIGHT_MAX = 4


def plan_erasure(table: Table, options: RangeOptions, everything: bool) -> ScanPlan:
    if unknown := options.keys() - RangeOptions.__annotations__.keys():
        raise TypeError(f"delete_range has no option {min(unknown)!r}")
    if options.get("starts_with") in ("", b""):  # Most likely a variable that was never set.
        raise InvalidRequest("every value starts with nothing: leave that bound out if it is meant")
    plan = plan_scan(table, ScanOptions(**options))
    is_narrowed = (plan.start, plan.end, plan.where) != (b"", END, b"")
    if is_narrowed and everything:
        raise InvalidRequest("ask for every row, or give a prefix, bound or filter, but not both")
    if not is_narrowed and everything is not True:
        raise InvalidRequest(
            "with no prefix, bound or filter this would delete every row: "
            "if that is meant, give everything=True, or --all on the command line"
        )
    return plan


async def erase(dispatcher: Dispatcher, plan: ScanPlan) -> int:
    """After an error no step begins, and those under way end, so that the count is right."""
    layout = layout_of(dispatcher.network.feed.map, plan.table)
    partitions = iter(layout.overlapping(plan.start, plan.end))
    deleted = 0
    errors: list[Error] = []

    async def erase_partitions() -> None:
        nonlocal deleted
        for partition in partitions:
            start, end = max(plan.start, partition.start), min(plan.end, partition.end)
            body = Erase(end, plan.where).encode()
            while start < end and not errors:
                step = (start, Kind.ERASE, body, UNCONDITIONAL)
                (result,) = await dispatcher.write_many(plan.table, [step])
                if isinstance(result, Error):
                    errors.append(result)
                else:
                    erased = Erased.decode(result.value)
                    deleted, start = deleted + erased.count, erased.resume

    await asyncio.gather(*(erase_partitions() for _ in range(STEPS_IN_FLIGHT_MAX)))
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
