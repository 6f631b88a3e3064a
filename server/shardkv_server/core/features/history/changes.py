"""A page of the feed: the records of some intervals of a layout, between two places."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from shardkv_proto.encoding.keys import END
from shardkv_proto.limits import BATCH_ITEMS_MAX
from shardkv_proto.operations import ChangeKind, RowChanged
from shardkv_proto.requests import Interval
from shardkv_server.core.features.history.past import Past
from shardkv_server.core.partition.history import CopyHistory
from shardkv_server.core.partition.history_records import decode_record
from shardkv_server.core.runtime import Steps
from shardkv_server.core.storage.sections import (
    VERSION_BYTES,
    position_in_history,
    version_in_history,
)
from shardkv_server.core.storage.store import Span

STEP_RECORDS = 500
STEPS_MAX = 16  # For one page, however few of the records are wanted.
POSITION_BYTES_MAX = len(END) - VERSION_BYTES  # More than any has, and little enough for a key.

Place: TypeAlias = tuple[int, bytes]  # A version, and a position or `END`.


class ChangePage(NamedTuple):
    changes: list[RowChanged]
    reached: Place
    steady_ms: int  # Of its first change, if it has one.


def read_changes(
    history_at: Callable[[bytes], CopyHistory],
    intervals: Sequence[Interval],
    after: Place,
    through: int,
    bytes_max: int,
) -> Steps[ChangePage]:
    """The partitions are closed through that version. Raises `Damaged`."""
    edges = [edge for interval in intervals for edge in interval]
    any_history, past = history_at(edges[0]), Past()
    if after[1] >= END:
        cursor = any_history.key(after[0] + 1)
    else:
        cursor = any_history.key(after[0], after[1][:POSITION_BYTES_MAX]) + b"\0"
    end, first_ms = any_history.key(through + 1), 0
    changes: list[RowChanged] = []
    while cursor < end:
        items, cursor = any_history.page(Span(cursor, end, items_max=STEP_RECORDS))
        for key, stored in items:
            position = position_in_history(key)
            if bisect_right(edges, position) % 2 == 0:
                continue
            version, record = version_in_history(key), decode_record(stored)
            new, first_ms = record.new, first_ms or record.steady_ms
            if not new and record.kind == ChangeKind.INSERT:
                new = yield from past.row(history_at(position), position, version)
            changes.append(RowChanged(version, position, record.kind, record.old, new))
            bytes_max -= len(position) + len(record.old) + len(new)
            if bytes_max <= 0 or len(changes) == BATCH_ITEMS_MAX or past.steps >= STEPS_MAX:
                return ChangePage(changes, (version, position), first_ms)
        past.steps += 1
        if cursor < end and items and past.steps >= STEPS_MAX:
            key = items[-1][0]
            place = version_in_history(key), position_in_history(key)
            return ChangePage(changes, place, first_ms)
        if cursor < end:
            yield
    return ChangePage(changes, (through, END), first_ms)
