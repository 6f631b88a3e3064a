"""Reading a local index: for a query, and to check it. All of it may raise `Damaged`."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from shardkv_proto.cluster.clustermap import Layout
from shardkv_proto.encoding.indexes import Bounds, Index, count_elements
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.expressions.conditions import Predicate
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_proto.records import StorageId
from shardkv_proto.requests import Interval
from shardkv_server.core.features.local_index.entries import Entries, keys_of
from shardkv_server.core.partition.rows import STEP_WEIGHT, cut
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.storage.sections import ENTRIES, PREFIX_BYTES, ROWS
from shardkv_server.core.storage.store import PAGE_ITEMS, Item, Page, Span

QUERY_ENTRIES_MAX = 4_000  # Looked at for one page, those of rows that were not asked for included.
QUERY_WEIGHT_MAX = 10_000  # Of their rows.


class IndexReader:
    def __init__(self, entries: Entries, layout: Layout, index: Index) -> None:
        self._entries, self._store, self._cache = entries, entries.store, entries.cache
        self._layout, self._index = layout, index
        self._rows, self._prefix = ROWS.of(layout.table.layout), ENTRIES.of(index.id)
        self.examined = 0  # The rows that its queries have read.

    def query(
        self,
        wanted: Span,
        bounds: Bounds,
        intervals: Sequence[Interval],
        where: Predicate | None,
        hides: Callable[[bytes, bytes], bool] | None,
    ) -> Page:
        """Keys of entries, each with the row that bears it out, for the rows in some intervals."""
        store, index, cache, limit = self._store, self._index, self._cache, wanted.items_max
        edges = [edge for interval in intervals for edge in interval]
        start, end = self._prefix + wanted.start, self._prefix + wanted.end
        span = Span(start, end, wanted.reverse, min(4 * limit, PAGE_ITEMS))
        hits: list[Item] = []
        room, entries_left = BATCH_BYTES_MAX, QUERY_ENTRIES_MAX
        weight_max = cache.elements + QUERY_WEIGHT_MAX
        while True:
            items, rest = store.page(span)
            for key, position in items:
                if bisect_right(edges, position) % 2 and (
                    stored := store.get(self._rows + position)
                ):
                    entry, room = key[PREFIX_BYTES:], room - len(stored)
                    self.examined += 1
                    if index.on_elements:
                        matches = cache.first(index, position, stored, bounds) == entry
                        matches = matches and (not where or where(fields_of(stored)))
                    else:
                        matches = entry in index.entries(position, fields := fields_of(stored))
                        matches = matches and (not where or where(fields))
                    if matches and not (hides and hides(position, stored)):
                        hits.append((key, stored))
                    if len(hits) == limit or room <= 0 or cache.elements > weight_max:
                        return Page(hits, key if span.reverse else key + b"\0")
            entries_left -= span.items_max
            span = span._replace(end=rest) if span.reverse else span._replace(start=rest)
            if span.start >= span.end or entries_left <= 0:
                return Page(hits, rest)
            span = span._replace(items_max=min(4 * span.items_max, PAGE_ITEMS))

    def ghosts(
        self, cursor: bytes, node: StorageId, repair: bool
    ) -> tuple[list[bytes], int, bytes | None]:
        """In a page of entries: the positions of those that no row has, and how many are of rows
        that this node leads. Also where to go on, if anywhere.
        """
        store, cache, keys = self._store, self._cache, keys_of(self._index.id)
        items, rest = store.page(Span(self._prefix + cursor, keys[1]))
        ghosts, count, room, weight_max = [], 0, BATCH_BYTES_MAX, cache.elements + STEP_WEIGHT
        for key, position in items:
            if room <= 0 or cache.elements >= weight_max:
                rest = key
                break
            stored = store.get(self._rows + position)
            room -= len(stored or b"")
            count += self._layout.at(position).primary == node
            if not cache.has(self._index, position, stored, key[PREFIX_BYTES:]):
                ghosts.append((key, position))
        if self._entries.deletions.overlap(keys):  # They are known of, and on their way out.
            ghosts = []
        for key, _ in ghosts if repair else ():
            store.put(key, None)
        positions = [position for _, position in ghosts]
        return positions, count, rest[PREFIX_BYTES:] if rest < keys[1] else None

    def missing(self, copy: Copy, cursor: bytes, repair: bool) -> tuple[list[bytes], bytes]:
        """In a page of rows: the position for each entry that is missing, and where to go on."""
        store, index, found = self._store, self._index, []
        page = copy.page(Span(copy.prefix + cursor, copy.end))
        (items, rest), _ = cut(page, lambda stored: count_elements([index], stored))
        for key, stored in items:
            for entry in index.entries(position := key[PREFIX_BYTES:], fields_of(stored)):
                if store.get(self._prefix + entry) != position:
                    found.append(position)
                    if repair:
                        store.put(self._prefix + entry, position)
        return found, rest[PREFIX_BYTES:]
