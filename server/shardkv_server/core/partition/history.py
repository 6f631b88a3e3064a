"""A copy's history: a record of each change to its rows, which every copy makes as it applies one.

A node keeps a layout's records together, in order of version, whichever partitions they are of. So
writing and trimming them touches few pages, and a split moves none. The price is that one copy's
records can only be found by walking them all. Each copy therefore keeps a running tally of its own,
which is its size and its digest, and which a *recount* renews after a split or damage.
"""

from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.msgpack import encode

from shardkv_proto.encoding.keys import invert
from shardkv_proto.operations import ChangeKind
from shardkv_server.core.partition.effects import Effect
from shardkv_server.core.partition.history_records import HistoryRecord, decode_record, record_of
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.storage.prefetch import Needs
from shardkv_server.core.storage.sections import (
    HISTORY,
    PREFIX_BYTES,
    VERSION_BYTES,
    history_key,
    version_in_history,
)
from shardkv_server.core.storage.store import PAGE_ITEMS, Damaged, Item, Page, Span, fill_page
from shardkv_server.core.storage.tallies import Tally

KEY_BYTES = 50  # What a record usually takes on disk beside its value.
_STRETCHES_A_PAGE = 4
_POSITION_AT = PREFIX_BYTES + VERSION_BYTES
_INSERT = int(ChangeKind.INSERT)


class HistoryProgress(Struct, omit_defaults=True):
    horizon: int = 0  # Changes up to this version may have no record.
    newest: int = 0  # No record is of a later version.
    tally: Tally = Tally()
    is_estimate: bool = False
    is_suspect: bool = False  # It may have lost a record, and answers nothing until it knows.
    # A recount has `found` the records from this key on, and has yet to see those before it.
    recount_to: bytes = b""
    found: Tally = Tally()


class Recounts:
    """The copies on a node that need one. Those of one layout share a walk."""

    def __init__(self, hosted: Callable[[], Iterable["CopyHistory"]]) -> None:
        self.pending: dict[CopyHistory, None] = {}
        self._hosted = hosted

    def on_damage(self, copy: Copy, damage: Damaged) -> None:
        """The key may be what is damaged, so it does not say whose record this was."""
        if not damage.is_structural:  # That is for the scrubber.
            copy.store.put(damage.key, None)
            copy.store.hurry()
            copy.runtime.report_damage(f"the history had damage: {damage}")
            for history in self._hosted():
                if history.copy.record.layout == copy.record.layout:
                    history.doubt()

    def needs(self) -> Needs:
        first = next(iter(self.pending))
        end = max(each.progress.recount_to for each in self.pending if each.prefix == first.prefix)
        yield Span(first.prefix, end, reverse=True)

    def step(self) -> int:
        """Returns its cost, in rows."""
        first = next(iter(self.pending))
        return _recount([each for each in self.pending if each.prefix == first.prefix])


class CopyHistory:
    def __init__(self, copy: Copy, progress: HistoryProgress, recounts: Recounts) -> None:
        self.copy, self.progress, self._recounts = copy, progress, recounts
        self.prefix = HISTORY.of(copy.record.layout)
        if progress.recount_to:
            recounts.pending[self] = None

    def key(self, version: int, position: bytes = b"") -> bytes:
        return history_key(self.prefix, version, position)

    def owns(self, key: bytes) -> bool:
        return self.copy.record.start <= key[_POSITION_AT:] < self.copy.record.end

    def own(self, keys: list[bytes]) -> list[bytes]:
        low, high = self.copy.record.start, self.copy.record.end
        return [key for key in keys if low <= key[_POSITION_AT:] < high]

    @property
    def horizon(self) -> int:
        """The earliest version that it can be read at."""
        record = self.copy.record
        table = self.copy.runtime.map.table_of(record)
        begun = max(table.created, table.cutover.version) if table else 0
        return max(self.progress.horizon, record.version_floor, begun)

    @property
    def size_bytes(self) -> int:
        tally = self.progress.tally
        return max(tally.size_bytes + KEY_BYTES * tally.count, 0)

    @property
    def digest(self) -> Tally | None:
        return None if self.progress.recount_to else self.progress.tally

    @property
    def is_suspect(self) -> bool:
        return self.progress.is_suspect

    # Following the log.

    def apply(self, effect: Effect) -> None:
        """Before the effect's rows are stored."""
        progress, copy = self.progress, self.copy
        if effect.horizon > progress.horizon:
            progress.horizon = effect.horizon
        if effect.trimmed:
            self._remove([self.prefix + key for key in effect.trimmed])
        # A learner that lacks rows could not say what they were. It is sent these records later.
        if effect.changes and (
            copy.progress.state != "copying" or copy.progress.cursor >= self.prefix
        ):
            try:
                items = self._records_of(effect)
            except Damaged:  # The copy has left service.
                return
            self._add(items)

    def _records_of(self, effect: Effect) -> list[Item]:
        copy, prefix, steady_ms = self.copy, self.prefix, effect.steady_ms
        first_insert = b""
        items: list[Item] = []
        written: dict[bytes, bytes | None] = {}
        for (position, new, _), change in zip(effect.rows, effect.changes, strict=True):
            if not change:
                continue
            version, previous, kind, _, _ = change
            if previous:
                old = (
                    None
                    if kind == _INSERT
                    else written.get(position) or copy.get(copy.prefix + position)
                )
                value = encode(record_of(change, steady_ms, old or b"", new or b""))
            else:
                value = first_insert = first_insert or encode(
                    HistoryRecord(kind, 0, steady_ms, b"", b"")
                )
            items.append((history_key(prefix, version, position), value))
            written[position] = new
        return items

    def _add(self, items: list[Item]) -> None:
        if not items:
            return
        progress = self.progress
        items.sort()
        progress.tally += self.copy.store.put_run(items)
        if (newest := version_in_history(items[-1][0])) > progress.newest:
            progress.newest = newest
        if progress.recount_to:
            progress.found += Tally.of([each for each in items if each[0] >= progress.recount_to])

    def _remove(self, keys: list[bytes]) -> None:
        progress, store = self.progress, self.copy.store
        passed = [key for key in keys if key >= progress.recount_to]
        removed = store.delete_run(passed)
        progress.tally -= removed
        if progress.recount_to:
            progress.found -= removed
            progress.tally -= store.delete_run([key for key in keys if key < progress.recount_to])

    # Learners. The newest records go first, since a learner makes all later ones itself.

    def read_page(self, cursor: bytes, bytes_max: int) -> tuple[list[Item], bytes | None]:
        """Some records, and the next cursor if any: a key inverted, so that it rises."""
        rest = self.prefix + invert(cursor) if cursor else self.key(self.progress.newest + 1)
        items: list[Item] = []
        try:
            for _ in range(_STRETCHES_A_PAGE):  # Most keys may be other partitions'.
                span = Span(self.prefix, rest, reverse=True, bytes_max=bytes_max)
                found, rest = self._own_records(span)
                items += found
                bytes_max -= sum([len(value) for _, value in found]) + KEY_BYTES * len(found)
                if rest == self.prefix or bytes_max <= 0 or len(items) >= PAGE_ITEMS:
                    break
        except Damaged as damage:
            self._recounts.on_damage(self.copy, damage)
            raise
        return items, invert(rest[PREFIX_BYTES:]) or None

    def _own_records(self, span: Span) -> Page:
        """The values of the others' are not read."""
        store = self.copy.store
        keys, rest = store.keys(span)
        if len(own := self.own(keys)) == len(keys):
            return store.page(span._replace(start=rest))
        stored = ((key, value) for key in own if (value := store.get(key)) is not None)
        return fill_page(span._replace(start=rest), stored)

    def write_page(self, items: list[Item], horizon: int) -> None:
        self.progress.horizon = max(self.progress.horizon, horizon)
        held = self.copy.store.held_in_run(items)
        self._remove([key for key, _ in items if held is None or key in held])
        self._add(items)

    # Reading. A damaged record raises `Damaged`, and a recount then finds out whose it was.

    def record(self, version: int, position: bytes) -> HistoryRecord:
        key = self.key(version, position)
        try:
            if (stored := self.copy.store.get(key)) is None:
                raise Damaged(key, "a record is missing")
        except Damaged as damage:
            self._recounts.on_damage(self.copy, damage)
            raise
        return decode_record(stored)

    def page(self, span: Span) -> Page:
        try:
            return self.copy.store.page(span)
        except Damaged as damage:
            self._recounts.on_damage(self.copy, damage)
            raise

    # Recounts.

    def inherit(self, parents: Sequence["CopyHistory"]) -> None:
        progress, share = self.progress, 2 if len(parents) == 1 else 1
        progress.horizon = max((each.progress.horizon for each in parents), default=0)
        progress.newest = max((each.progress.newest for each in parents), default=0)
        total = sum((each.progress.tally for each in parents), Tally())
        progress.tally = Tally(total.count // share, total.size_bytes // share)
        progress.is_estimate = progress.newest > 0
        if progress.is_estimate:
            progress.is_suspect = any(each.is_suspect for each in parents)
            self._begin_recount()

    def doubt(self) -> None:
        """A record of the layout is damaged or lost, and may have been one of this copy's."""
        if self.copy.follows_log and self.progress.newest:
            self.progress.is_suspect = True
            self._begin_recount()

    def _begin_recount(self) -> None:
        progress = self.progress
        progress.recount_to, progress.found = self.key(progress.newest + 1), Tally()
        self._recounts.pending[self], self.copy.changed = None, True

    def recount(self) -> int:
        """Take a step of it. Returns its cost, in rows."""
        return _recount([self])

    def take(self, page: Page) -> None:
        """Count a page that goes back from `recount_to` or beyond."""
        progress, self.copy.changed = self.progress, True
        own = [item for item in page.items if item[0] < progress.recount_to and self.owns(item[0])]
        progress.found += Tally.of(own)
        progress.recount_to = min(progress.recount_to, page.rest)
        if progress.recount_to > self.prefix:
            return
        if progress.is_suspect and (progress.is_estimate or progress.found != progress.tally):
            self._give_up()
        progress.tally, progress.found = progress.found, Tally()
        progress.is_estimate, progress.is_suspect, progress.recount_to = False, False, b""
        self.close()
        self.copy.wake()

    def _give_up(self) -> None:
        """The rows are sound, so with no other copy to go by, it loses only its history."""
        runtime = self.copy.runtime
        self.progress.horizon = max(self.progress.horizon, self.progress.newest)
        if any(runtime.is_up(node) for node in self.copy.record.in_sync if node != runtime.id):
            self.copy.damage("its history does not add up to its running sum")

    def close(self) -> None:
        self._recounts.pending.pop(self, None)


def _recount(histories: list[CopyHistory]) -> int:
    first, end = histories[0], max(each.progress.recount_to for each in histories)
    try:
        page = first.page(Span(first.prefix, end, reverse=True))
    except Damaged:  # It begins again.
        return 0
    for each in histories:
        each.take(page)
    return len(page.items)
