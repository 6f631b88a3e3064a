"""A node's two files, in memory. `tests/node/test_store.py` holds the data file to LMDB's ways."""

from itertools import islice

from sortedcontainers import SortedDict

from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import Damaged, fill_page
from shardkv_server.core.storage.tallies import checksum_of


class MemoryDisk:
    def __init__(self):
        self.records = SortedDict()
        self.damaged = set()

    @classmethod
    def replacement(cls):
        disk = cls()
        disk.records[sections.GENERATION] = sections.NO_GENERATION
        return disk

    def get(self, key):
        if key in self.damaged:
            raise Damaged(key)
        return self.records.get(key)

    def measure(self, key):
        value = self.records.get(key)
        return None if value is None else (len(value), checksum_of(key + value))

    def page(self, span):
        keys = self.records.irange(span.start, span.end, (True, False), span.reverse)
        read = self.get if span.checked else self.records.get
        return fill_page(span, ((key, read(key)) for key in keys))

    def keys(self, span):
        keys = self.records.irange(span.start, span.end, (True, False), span.reverse)
        return list(islice(keys, span.items_max))

    def commit(self, changes):
        for key, value in changes:
            self.damaged.discard(key)
            if value is None:
                self.records.pop(key, None)
            else:
                self.records[key] = value


class MemoryLog:
    def __init__(self):
        self.stored = {}

    def batches(self):
        return list(self.stored.items())

    def write(self, write):
        self.stored[write.sequence] = write.data
        while (oldest := next(iter(self.stored))) < write.keep_from:
            del self.stored[oldest]
