"""Rows as they were at a version through which their partition is closed.

A row may have changed any number of times since. So these are generators, which yield whenever they
have done a step's work. Writes in between do no harm, as they only add later versions.
"""

from shardkv_proto.encoding.rows import version_of
from shardkv_server.core.partition.history import CopyHistory
from shardkv_server.core.partition.history_records import decode_record
from shardkv_server.core.runtime import Steps
from shardkv_server.core.storage.sections import MARKERS, PREFIX_BYTES, position_in_history
from shardkv_server.core.storage.store import Item, Page, Span

STEP_RECORDS = 250
_RECORD_BYTES = 4_000  # So much of a large one counts as one more.


class Past:
    """For one request. Each method raises `Damaged`."""

    def __init__(self) -> None:
        self.steps = 0
        self._records = 0  # Read in this step.

    def row(self, history: CopyHistory, position: bytes, at: int) -> Steps[bytes]:
        """Empty if there was none."""
        copy = history.copy
        if stored := copy.get(copy.prefix + position):
            latest = version_of(stored)
        else:
            latest = int.from_bytes(copy.get(MARKERS.of(copy.record.layout) + position) or b"")
        if latest <= at:
            return stored or b""
        return (yield from self._go_back(history, position, latest, at))

    def page(
        self, history: CopyHistory, span: Span, at: int, wanted: int, steps_max: int
    ) -> Steps[Page]:
        """Like `Store.page`, for a span of rows, up to as many as are `wanted`."""
        copy, markers = history.copy, MARKERS.of(history.copy.record.layout)
        rows, rest = copy.page(span)
        start, end = (rest, span.end) if span.reverse else (span.start, rest)
        marked = Span(markers + start[PREFIX_BYTES:], markers + end[PREFIX_BYTES:], span.reverse)
        deleted, rest = copy.page(marked)
        rest = copy.prefix + rest[PREFIX_BYTES:]
        latest = {copy.prefix + key[PREFIX_BYTES:]: (int.from_bytes(v), b"") for key, v in deleted}
        latest |= {
            key: (version_of(stored), stored)
            for key, stored in rows
            if (key >= rest if span.reverse else key < rest)
        }
        items: list[Item] = []
        room = span.bytes_max
        for key in sorted(latest, reverse=span.reverse):
            version, stored = latest[key]
            if version > at:
                stored = yield from self._go_back(history, key[PREFIX_BYTES:], version, at)
            if stored:
                items.append((key, stored))
                room -= len(stored)
            if room <= 0 or len(items) == wanted or self.steps >= steps_max:
                return Page(items, key if span.reverse else key + b"\0")
        return Page(items, rest)

    def _go_back(
        self, history: CopyHistory, position: bytes, version: int, at: int
    ) -> Steps[bytes]:
        """Find the first change after `at`, which has the row. It searches from both ends: back
        from the latest change, and forward from `at`, where a hot row is soon met.
        """
        ahead, has_paused = history.key(at + 1), False
        while True:
            record = history.record(version, position)
            self._records += 1 + (len(record.old) + len(record.differing)) // _RECORD_BYTES
            is_step_over = self._records >= STEP_RECORDS
            if is_step_over:
                self.steps, self._records = self.steps + 1, 0
                yield
            if record.previous <= at:
                return record.old
            version = record.previous
            if is_step_over and has_paused:
                span = Span(ahead, history.key(version + 1), items_max=STEP_RECORDS)
                items, ahead = history.page(span)
                for key, stored in items:
                    if position_in_history(key) == position:
                        return decode_record(stored).old
            has_paused |= is_step_over
