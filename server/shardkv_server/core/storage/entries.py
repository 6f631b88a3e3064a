"""A partition's log, as much of it as the node retains."""

from bisect import bisect_left
from collections.abc import Iterable

from msgspec import Struct

_ENTRY_OVERHEAD_BYTES = 200  # What Python spends on holding one.


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """Two entries of a partition with one index and epoch are the same, as are all before them."""

    index: int
    epoch: int
    version: int  # Its stamp. No row so far has a higher version.
    payload: bytes  # Empty in the first entry of an epoch.
    # Of this payload and those before it, or 0 if unknown. It is what tells two entries apart if a
    # primary is put back in time with its memory, and so uses an index and epoch again.
    checksum: int = 0
    ceiling: int = 0  # Once it has committed, every later primary starts above this.
    # What applying it stores beyond its payload. A few bytes can put a large row into the history,
    # and a follower must not be sent more at once than it can apply.
    stored_bytes: int = 0

    @property
    def size_bytes(self) -> int:
        return max(len(self.payload), self.stored_bytes // 2) + _ENTRY_OVERHEAD_BYTES


class EntryLog:
    """The entries after a base. The base and all before it are committed."""

    def __init__(self, base_index: int, base_epoch: int) -> None:
        self.base_index = self.last_index = base_index
        self._base_epoch = base_epoch
        self._entries: list[Entry] = []
        self._offsets = [0]  # The running size, from the base on.

    @property
    def last(self) -> tuple[int, int]:
        """The last entry's epoch and index, by which one log is further than another."""
        return self.epoch_at(self.last_index), self.last_index

    def epoch_at(self, index: int) -> int:
        if index == self.base_index:
            return self._base_epoch
        return self._entries[index - self.base_index - 1].epoch

    def holds(self, index: int, epoch: int) -> bool:
        if index < self.base_index:  # Forgotten, but epochs never fall along a log.
            return epoch <= self._base_epoch
        return index <= self.last_index and self.epoch_at(index) == epoch

    def checksum_at(self, index: int) -> int:
        is_kept = self.base_index < index <= self.last_index
        return self._entries[index - self.base_index - 1].checksum if is_kept else 0

    def contradicts(self, index: int, checksum: int) -> bool:
        return self.checksum_at(index) not in (0, checksum) and checksum != 0

    def has(self, entry: Entry) -> bool:
        return self.holds(entry.index, entry.epoch) and not self.contradicts(
            entry.index, entry.checksum
        )

    def between(self, after: int, through: int) -> list[Entry]:
        return self._entries[after - self.base_index : through - self.base_index]

    def bytes_between(self, after: int, through: int) -> int:
        base, offsets = self.base_index, self._offsets
        start = offsets[after - base if after > base else 0]
        return offsets[through - base if through > base else 0] - start

    def following(self, after: int, bytes_max: int) -> list[Entry]:
        """The entries after an index, up to the first that reaches `bytes_max`."""
        first = after - self.base_index
        return self._entries[first : bisect_left(self._offsets, self._offsets[first] + bytes_max)]

    def write(self, entries: Iterable[Entry]) -> None:
        """Add entries, each replacing whatever was at its index or later."""
        for entry in entries:
            if entry.index <= self.last_index:
                kept = entry.index - self.base_index - 1
                del self._entries[kept:], self._offsets[kept + 1 :]
            self._entries.append(entry)
            self._offsets.append(self._offsets[-1] + entry.size_bytes)
            self.last_index = entry.index

    def forget_through(self, index: int) -> None:
        if (count := index - self.base_index) > 0:
            self._base_epoch, self.base_index = self.epoch_at(index), index
            del self._entries[:count], self._offsets[:count]
