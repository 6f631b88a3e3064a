"""Dropping spent tombstones, which each node does for itself, outside the log, and never by age."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from shardkv_server.core.partition.feature import Feature
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.runtime import Runtime, ticks
from shardkv_server.core.storage.prefetch import Gate
from shardkv_server.core.storage.sections import PREFIX_BYTES, TOMBSTONES, id_in, under
from shardkv_server.core.storage.store import Damaged, Span, Store

ROUND_TICKS = ticks(1.0)


class TombstoneCollector:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        gate: Gate,
        copies: Mapping[int, Copy],
        features: Sequence[Feature],
    ) -> None:
        self._runtime, self._store, self._copies, self._features = runtime, store, copies, features
        self._gate = gate
        self._cursor = self._end = TOMBSTONES.keys[1]

    def tick(self) -> None:
        if self._cursor >= self._end and self._runtime.ticks % ROUND_TICKS == 0:
            self._cursor = TOMBSTONES.prefix
        if self._cursor < self._end and self._gate.admits([Span(self._cursor, self._end)]):
            self._step()

    def _step(self) -> None:
        """Look at a page of one layout's."""
        try:
            items, self._cursor = self._store.page(Span(self._cursor, self._end))
        except Damaged as damage:
            self._cursor = max(self._cursor, damage.key) + b"\0"
            for copy in self._copies.values():
                start, end = copy.ranges[TOMBSTONES]
                if start <= damage.key < end:
                    copy.damage(str(damage))
            return
        if not items:
            return
        _, end = under(items[0][0][:PREFIX_BYTES])
        layout = self._runtime.map.layout(id_in(items[0][0]))
        rules = (f.spent_tombstones(layout.table) for f in self._features if layout)
        is_spent = next(filter(None, rules), None)
        self._cursor = min(self._cursor, end) if is_spent else end
        for key, tombstone in takewhile(lambda item: item[0] < end, items if is_spent else ()):
            if is_spent and is_spent(tombstone):
                self._store.put(key, None)
