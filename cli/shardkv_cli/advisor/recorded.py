"""What a live table's recorded traffic and history say of how it is read and written."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import accumulate
from random import Random
from typing import TYPE_CHECKING, Any

from shardkv_cli.advisor.model import History, Pattern
from shardkv_proto.encoding.keys import KeyValue
from shardkv_proto.errors import HistoryGone, InvalidRequest
from shardkv_proto.records import Table
from shardkv_proto.reports.heat import WRITES, Touch

if TYPE_CHECKING:
    import shardkv

_HISTORY_ATTEMPTS = 5
_TRIM_MARGIN_US = 500_000
WRITES_REPLAYED = 4_000
WRITES_MIN = 30
_SPAN_MIN_S = 2.0
_TOGETHER_S = 0.05


def patterns_of(table: Table, touches: Sequence[Touch], *, guess: bool) -> list[Pattern]:
    """Gets and scans by their share of the reads. With `guess`, a key is ordered for a reason."""
    schema, names = table.schema, tuple(table.schema.names)
    reads: Counter[bool] = Counter()
    for touch in touches:
        if touch.operation not in WRITES:
            reads["scan" in touch.operation] += round(touch.weight)
    if guess and schema.ordered and not reads.total():
        reads[True] = 1
    patterns = []
    if reads[False]:
        patterns.append(Pattern("lookup", names, weight=reads[False] / reads.total()))
    if reads[True] and schema.ordered:  # A scan's bounds are not recorded, so take the usual.
        by_time = schema.columns[0].type == "timestamp"
        fixed = len(schema.hashed) or (0 if by_time else min(len(names) - 1, 1))
        weight = reads[True] / reads.total()
        patterns.append(Pattern("scan", names[:fixed], names[fixed], weight=weight))
    return patterns


def history_of(table: "shardkv.Table[Any]") -> History:
    """The fields that updates have changed, as far back as the table's history goes."""
    since: timedelta | int = timedelta(milliseconds=table.record.history_ms)
    changed: set[str] = set()
    updates = 0
    for _ in range(_HISTORY_ATTEMPTS):
        try:
            with table.changes(since=since, follow=False) as feed:
                for change in feed:
                    if change.kind == "update" and (old := change.old) and (new := change.new):
                        updates += 1
                        changed.update(n for n in {*old, *new} if _differ(old.get(n), new.get(n)))
            break
        except HistoryGone as error:  # The table is younger, or its oldest past has just gone.
            since = error.version + (_TRIM_MARGIN_US if isinstance(since, int) else 0)
    return History(updates, frozenset(changed))


def _differ(old: object, new: object) -> bool:
    return old != new and repr(old) != repr(new)  # NaN is unequal to itself.


def written_keys(table: Table, touches: Sequence[Touch]) -> list[tuple[KeyValue, ...]]:
    """The keys of equally spaced writes, oldest first. Empty if too few were recorded."""
    writes = [touch for touch in touches if touch.operation in WRITES]
    if len(writes) < WRITES_MIN:
        return []
    # A batch is sampled one partition after another, but its rows were written together.
    dice = Random(0)
    writes.sort(key=lambda touch: dice.uniform(0, _TOGETHER_S) - touch.age_s)
    step = sum(touch.weight for touch in writes) / min(len(writes), WRITES_REPLAYED)
    keys: list[tuple[KeyValue, ...]] = []
    for touch, total in zip(writes, accumulate(t.weight for t in writes), strict=True):
        with suppress(InvalidRequest):
            keys += [table.schema.decode(touch.position)] * (round(total / step) - len(keys))
    return keys


def rate_of(touches: Sequence[Touch]) -> float:
    ages = [touch.age_s for touch in touches]
    span_s = max(max(ages, default=0) - min(ages, default=0), _SPAN_MIN_S)
    return sum(touch.weight for touch in touches) / span_s
