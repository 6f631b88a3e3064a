"""Checking entries against their rows, without encoding a whole list again for each element."""

from collections.abc import Callable

from xxhash import xxh3_64_digest, xxh3_128_digest

from shardkv_proto.encoding.indexes import Bounds, Index, count_elements
from shardkv_proto.encoding.rows import fields_of

CACHE_BYTES_MAX = 8 << 20
_ITEM_OVERHEAD_BYTES = 250  # What Python spends on holding one.


class EntryCache:
    """It goes by a hash of the stored row, which holds the key, and so is never out of date."""

    def __init__(self) -> None:
        self.elements = 0  # Encoded so far, by which a caller bounds its step.
        self._known: dict[tuple[int, bytes, bytes], bytes] = {}
        self._size_bytes = 0

    def has(self, index: Index, position: bytes, stored: bytes | None, entry: bytes) -> bool:
        """Whether a row bears an entry out."""
        if not stored:
            return False
        if not index.on_elements:
            return entry in index.entries(position, fields_of(stored))

        def hashes() -> bytes:
            return b"".join(map(xxh3_64_digest, index.entries(position, fields_of(stored))))

        return xxh3_64_digest(entry) in self._recall(index, stored, b"", hashes)

    def first(self, index: Index, position: bytes, stored: bytes, bounds: Bounds) -> bytes:
        """As `Index.first_entry`."""

        def entry() -> bytes:
            return index.first_entry(position, fields_of(stored), bounds)

        return self._recall(index, stored, bounds.digest, entry)

    def _recall(
        self, index: Index, stored: bytes, question: bytes, work_out: Callable[[], bytes]
    ) -> bytes:
        key = index.id, xxh3_128_digest(stored), question
        if (answer := self._known.get(key)) is None:
            if self._size_bytes > CACHE_BYTES_MAX:
                self._known, self._size_bytes = {}, 0
            answer = self._known[key] = work_out()
            self._size_bytes += _ITEM_OVERHEAD_BYTES + len(answer)
            self.elements += count_elements([index], stored)
        return answer
