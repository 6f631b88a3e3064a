"""What the history keeps of one change. Its key has the version and the position."""

from msgspec import Struct
from msgspec.msgpack import Decoder

from shardkv_proto.encoding.rows import HEADER
from shardkv_server.core.partition.effects import ChangeSummary

_BODY_AT = HEADER.size
_SHARED_BYTES_MIN = 256  # A smaller row is not worth comparing.
_GRAIN_BYTES = 48


class HistoryRecord(Struct, frozen=True, array_like=True, gc=False):
    kind: int
    previous: int  # The version of the position's change before, or 0 if that has left no trace.
    steady_ms: int  # When, by the clock that no step moves.
    old: bytes
    # The new row, less so many bytes at each end of its body, which are as in the old one. With no
    # `previous` it is left out whole, so that a load writes no row twice.
    differing: bytes
    same_first: int = 0
    same_last: int = 0

    @property
    def new(self) -> bytes:
        old, own = self.old, self.differing
        if not (self.same_first or self.same_last):
            return own
        first, last = old[_BODY_AT : _BODY_AT + self.same_first], old[len(old) - self.same_last :]
        return own[:_BODY_AT] + first + own[_BODY_AT:] + last


decode_record = Decoder(HistoryRecord).decode


def record_of(change: ChangeSummary, steady_ms: int, old: bytes, new: bytes) -> HistoryRecord:
    _, previous, kind, first, last = change
    differing = new[:_BODY_AT] + new[_BODY_AT + first : len(new) - last]
    return HistoryRecord(kind, previous, steady_ms, old, differing, first, last)


def shared_ends(old: bytes, new: bytes) -> tuple[int, int]:
    """Most updates change one field of many, so the two rows are halved in search of it."""
    shorter = min(len(old), len(new))
    if shorter < _SHARED_BYTES_MIN:
        return 0, 0
    start, most = _BODY_AT, shorter
    while most - start > _GRAIN_BYTES:
        middle = (start + most) // 2
        if old.startswith(new[start:middle], start):
            start = middle
        else:
            most = middle
    last, most = 0, shorter - start
    while most - last > _GRAIN_BYTES:
        middle = (last + most) // 2
        if old.endswith(new[-middle : len(new) - last], 0, len(old) - last):
            last = middle
        else:
            most = middle
    return start - _BODY_AT, last
