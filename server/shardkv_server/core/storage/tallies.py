"""Running sums of the data file, by which a walk can tell that a record has been lost or gained.

LMDB has no page checksums, so a damaged tree can hide records that are sound themselves. The keys
are therefore cut into segments, each with a tally that every write keeps up.

A walk only moves a cut. What it has read becomes a segment with the tally that it found, and the
remainder gets the difference, which must be nothing by the end. So writes can go on meanwhile, and
the walk that first parts the children of a split also checks that they add up to their parent.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.msgpack import Decoder, encode
from xxhash import xxh3_64_intdigest

from shardkv_server.core.storage import sections

_MASK = (1 << 64) - 1

checksum_of = xxh3_64_intdigest  # A key followed by its value, as the data file has it.


class Tally(Struct, frozen=True, array_like=True, gc=False):
    """Of some records, in whatever order."""

    count: int = 0
    size_bytes: int = 0
    checksum: int = 0

    @classmethod
    def of(cls, items: Sequence[tuple[bytes, bytes]]) -> "Tally":
        checksum = sum([checksum_of(key + value) for key, value in items])
        return cls(len(items), sum([len(value) for _, value in items]), checksum & _MASK)

    def __add__(self, other: "Tally") -> "Tally":
        checksum = (self.checksum + other.checksum) & _MASK
        return Tally(self.count + other.count, self.size_bytes + other.size_bytes, checksum)

    def __sub__(self, other: "Tally") -> "Tally":
        return self + Tally(-other.count, -other.size_bytes, -other.checksum)


class _Segment(Struct, array_like=True, gc=False):
    end: bytes
    since: bytes  # Where the walk that left this remainder began, or else its own start.
    is_known: bool = True  # Not so before the first walk, nor where one has met damage.
    count: int = 0
    size_bytes: int = 0
    checksum: int = 0

    @property
    def tally(self) -> Tally:
        return Tally(self.count, self.size_bytes, self.checksum)

    def add(self, tally: Tally, sign: int = 1) -> None:
        self.count += sign * tally.count
        self.size_bytes += sign * tally.size_bytes
        self.checksum = (self.checksum + sign * tally.checksum) & _MASK


_decode_segment = Decoder(_Segment).decode


class Tallies:
    def __init__(self, stored: Iterable[tuple[bytes, bytes]]) -> None:
        self._stored = {key[len(sections.TALLIES) :]: data for key, data in stored}
        self._starts = [*self._stored] or [sections.FIRST]
        self._segments = [*map(_decode_segment, self._stored.values())] or [
            _Segment(sections.END, sections.FIRST, is_known=False)
        ]
        self._remainders = {
            start: segment
            for start, segment in zip(self._starts, self._segments, strict=True)
            if segment.since < start
        }
        self._bounds = [sections.END]  # Where a cut is wanted, in order.
        self._wanted = Counter(self._bounds)
        self.losses = 0  # Stretches that could not be read. Nothing else unsettles an interval.

    @property
    def is_unbroken(self) -> bool:
        """Whether no segment is missing."""
        ends = [segment.end for segment in self._segments]
        return [sections.FIRST, *ends] == [*self._starts, sections.END]

    def replace(self, key: bytes, old: tuple[int, int] | None, new: bytes | None) -> None:
        """Follow a write. `old` is the size and the checksum of the value that it replaces."""
        segment = self._segments[bisect_right(self._starts, key) - 1]
        checksum = segment.checksum
        if old:
            segment.count -= 1
            segment.size_bytes -= old[0]
            checksum -= old[1]
        if new is not None:
            segment.count += 1
            segment.size_bytes += len(new)
            checksum += checksum_of(key + new)
        segment.checksum = checksum & _MASK

    def add_run(self, items: Sequence[tuple[bytes, bytes]]) -> Tally:
        """Follow the writing of keys that are new, and in order. Returns their tally."""
        size_bytes = checksum = 0
        for key, value in items:
            size_bytes += len(value)
            checksum += checksum_of(key + value)
        tally = Tally(len(items), size_bytes, checksum & _MASK)
        segment = self._segments[bisect_right(self._starts, items[0][0]) - 1]
        if items[-1][0] < segment.end:
            segment.add(tally)
        else:
            for key, value in items:
                self.replace(key, None, value)
        return tally

    def total(self, start: bytes, end: bytes) -> Tally | None:
        """None until a walk has been over `unsettled`."""
        if self.unsettled(start, end) is not None:
            return None
        total = _Segment(end, start)
        for index in self._overlapping(start, end):
            total.add(self._segments[index].tally)
        return total.tally

    def unsettled(self, start: bytes, end: bytes) -> bytes | None:
        """Where to walk on from, so that a tracked interval gets a total."""
        for index in self._overlapping(start, end):
            segment = self._segments[index]
            if not segment.is_known or self._starts[index] < start or segment.end > end:
                return self._starts[index]
        for at, remainder in self._remainders.items():  # Is what it lacks ours, or a sibling's?
            since, until = remainder.since, remainder.end
            if since < end and start < until and (since < start or end < until):
                return at
        return None

    def track(self, *bounds: bytes) -> None:
        """Have cuts at these keys: at once where there are no records, and else after a walk."""
        for bound in bounds:
            self._wanted[bound] += 1
            if self._wanted[bound] == 1:
                insort(self._bounds, bound)
            index = bisect_right(self._starts, bound) - 1
            segment = self._segments[index]
            if self._starts[index] < bound < segment.end and segment.is_known and not segment.count:
                self._insert(index + 1, bound, _Segment(segment.end, bound))
                segment.end = bound

    def untrack(self, *bounds: bytes) -> None:
        for bound in bounds:
            self._wanted[bound] -= 1
            if not self._wanted[bound]:
                del self._wanted[bound], self._bounds[bisect_left(self._bounds, bound)]

    def clear(self, start: bytes, end: bytes) -> None:
        """The interval has been emptied, whatever its tallies say."""
        for index in self._overlapping(start, end):
            low, high = self._starts[index], self._segments[index].end
            if start <= low and high <= end:
                self._segments[index] = _Segment(high, low)
                self._remainders.pop(low, None)

    # Walks.

    def start_of(self, key: bytes) -> bytes:
        return self._starts[bisect_right(self._starts, key) - 1]

    def stretch(self, cursor: bytes) -> tuple[bytes, bytes]:
        """What a walk reads next. It leaves out whatever another has just been over."""
        index = bisect_left(self._starts, cursor)
        if index == len(self._starts):
            return sections.END, sections.END
        start = self._starts[index]
        return start, min(
            self._segments[index].end, self._bounds[bisect_right(self._bounds, start)]
        )

    def settle(self, start: bytes, end: bytes, found: Tally | None) -> bytes | None:
        """Take what a walk found at the start of a stretch, or None if it could not be read.

        If that ends a segment that does not add up, returns the key from which it may be wrong.
        """
        index = bisect_left(self._starts, start)
        remainder, piece = self._segments[index], _Segment(end, start, found is not None)
        piece.add(found or Tally())
        self.losses += found is None
        remainder.add(piece.tally, -1)
        remainder.is_known &= piece.is_known
        self._segments[index] = piece
        self._remainders.pop(start, None)
        if end < remainder.end:
            self._remainders[end] = remainder
            self._insert(index + 1, end, remainder)
        before = self._segments[index - 1]
        if index and start not in self._wanted and before.is_known == piece.is_known:
            before.end = end
            before.add(piece.tally)
            del self._starts[index], self._segments[index]
        is_wrong = end == remainder.end and remainder.is_known and remainder.tally != Tally()
        return remainder.since if is_wrong else None

    def changes(self) -> dict[bytes, bytes | None]:
        """The records to write with a checkpoint, so that the data file has the tallies of now."""
        before = self._stored
        self._stored = dict(zip(self._starts, map(encode, self._segments), strict=True))
        gone = dict.fromkeys(start for start in before if start not in self._stored)
        changed = {s: data for s, data in self._stored.items() if before.get(s) != data}
        return {sections.TALLIES + start: data for start, data in (gone | changed).items()}

    def _overlapping(self, start: bytes, end: bytes) -> range:
        return range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, end))

    def _insert(self, index: int, start: bytes, segment: _Segment) -> None:
        self._starts.insert(index, start)
        self._segments.insert(index, segment)
