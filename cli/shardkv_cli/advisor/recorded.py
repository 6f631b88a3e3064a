"""What a live table's recorded traffic says of how it is read and written."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from random import Random

from shardkv_cli.advisor.model import Pattern
from shardkv_proto.encoding.keys import KeyValue
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Table
from shardkv_proto.reports.heat import WRITES, Touch

WRITES_REPLAYED = 4_000
WRITES_MIN = 30
_SPAN_MIN_S = 2.0
_TOGETHER_S = 0.05
_INDEX_WEIGHT = 0.1  # Queries are not recorded, but an index is there for a reason.


def patterns_of(table: Table, touches: Sequence[Touch]) -> list[Pattern]:
    """Gets and scans by their share of the reads, and a pattern for each index."""
    schema, names = table.schema, tuple(table.schema.names)
    reads: Counter[bool] = Counter()
    for touch in touches:
        if touch.operation not in WRITES:
            reads["scan" in touch.operation] += round(touch.weight)
    patterns = []
    if reads[False]:
        patterns.append(Pattern("lookup", names, weight=reads[False] / reads.total()))
    if reads[True] and schema.ordered:  # A scan's bounds are not recorded, so take the usual.
        fixed = len(schema.hashed) or min(len(names) - 1, 1)
        descending, weight = schema.columns[fixed].descending, reads[True] / reads.total()
        patterns.append(Pattern("scan", names[:fixed], names[fixed], descending, weight))
    for index in table.live_indexes:
        *equal, last = (column.name for column in index.columns)
        if equal:
            patterns.append(Pattern("scan", tuple(equal), last, weight=_INDEX_WEIGHT))
        else:
            patterns.append(Pattern("filter", (last,), weight=_INDEX_WEIGHT))
    return patterns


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
