"""A node's page cache, which holds single records, and the prefetcher that fills it."""

from contextlib import suppress
from random import Random

from shardkv_server.core.storage.prefetch import Prefetcher
from shardkv_server.core.storage.store import Damaged, Span


class PageCache(Prefetcher):
    """It is the core's disk too, and counts the cold records that the core reads."""

    is_needed = True

    def __init__(self, node, evicts):
        self.cold, self.waits, self.is_stuck = set(), 0, False
        self._node, self._evicts, self._random = node, evicts, Random(node.name)

    def evict(self):
        self.cold, self.waits = set(self._node.disk.records), 0

    def get(self, key):
        self._read([key])
        return self._node.disk.get(key)

    def measure(self, key):
        self._read([key])
        return self._node.disk.measure(key)

    def page(self, span):
        page = self._node.disk.page(span)
        self._read([key for key, _ in page.items])
        return page

    def keys(self, span):
        self._read(keys := self._node.disk.keys(span))
        return keys

    def _read(self, keys):
        self.waits += len(self.cold.intersection(keys))
        self.cold.difference_update(keys)

    def start(self, needs, then, purpose):
        # Not once the cluster has healed, when calls must end within a shortened retention.
        if self._evicts and self._node.cluster.is_working and self._random.random() < 0.1:
            self.evict()
        return self._fetch(iter(needs), then)

    def _fetch(self, needs, then):
        with suppress(Damaged):
            for need in needs:
                keys = self._node.disk.keys(need) if isinstance(need, Span) else need
                if not self.cold.isdisjoint(keys):
                    self._node.world.mark("prefetch")
                    self._node.later(self._random.expovariate(50), self._arrive, keys, needs, then)
                    return True
        return False

    def _arrive(self, keys, needs, then):
        if self.is_stuck:
            self._node.later(0.05, self._arrive, keys, needs, then)
            return
        self.cold.difference_update(keys)
        if not self._fetch(needs, then):
            then()
