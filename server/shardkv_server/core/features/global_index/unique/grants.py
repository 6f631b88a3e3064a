"""Which entries have been claimed lately, for transactions that found a value free.

The entry itself cannot say: it may have come and gone, and it changes with each confirmation and
removal, which concern no reader. This is only in memory. What it does not know is a conflict.
"""

from xxhash import xxh3_64_intdigest

from shardkv_server.core.partition.leader import Leader

GRANTS_KEPT = 50_000  # At least, and up to twice as many.


class Grants:
    def __init__(self) -> None:
        # By a hash of the index and the entry: the version of its last grant.
        self._newer: dict[int, int] = {}
        self._older: dict[int, int] = {}
        self._forgotten = 0  # The highest version that is in neither.

    def add(self, index: int, entries: list[bytes], version: int) -> None:
        if len(self._newer) >= GRANTS_KEPT:
            self._forgotten = max([self._forgotten, *self._older.values()])
            self._older, self._newer = self._newer, {}
        self._newer.update({xxh3_64_intdigest(entry, index): version for entry in entries})

    def has_any_since(self, leader: Leader, taken_over: int, entry: bytes, stamp: int) -> bool:
        """`taken_over` is the version that the leader inherited."""
        key = xxh3_64_intdigest(entry, leader.table.layout)
        unknown = min(self._forgotten, leader.primary.version)
        last = self._newer.get(key) or self._older.get(key, unknown)
        return max(last, taken_over) > stamp
