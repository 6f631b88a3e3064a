"""A copy's state machine: applying entries, and giving and taking pages for learners."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

from msgspec import Struct, field
from msgspec.msgpack import Decoder, encode

from shardkv_proto.records import Partition
from shardkv_server.core.partition.copiers import Copier, SectionPage
from shardkv_server.core.partition.effects import BackfillStep, decode_effect, records_of
from shardkv_server.core.partition.history import CopyHistory, HistoryProgress, Recounts
from shardkv_server.core.partition.idempotency import IdempotencyRecords
from shardkv_server.core.partition.rows import WEIGHT_OF_A_ROW, RowChange, Rows, cut
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.replication.copy import Copy, CopyProgress, StatePage
from shardkv_server.core.replication.shared import Shared
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.entries import Entry
from shardkv_server.core.storage.prefetch import Needs
from shardkv_server.core.storage.sections import PREFIX_BYTES
from shardkv_server.core.storage.store import Span
from shardkv_server.core.storage.tallies import Tally


class Cursors(Struct, omit_defaults=True):
    # By index or shadow table. They come from the log, and so are alike on all copies.
    backfills: dict[int, BackfillStep] = field(default_factory=dict, name="walks")
    # By part of a derived section: the rows before this key have their records here.
    derived_to: dict[int, bytes] = {}
    history: HistoryProgress = field(default_factory=HistoryProgress)


decode_cursors = Decoder(Cursors).decode
_decode_pages = Decoder(list[SectionPage]).decode


class PartitionState:
    def __init__(
        self,
        shared: Shared,
        rows: Rows,
        idempotency: IdempotencyRecords,
        copiers: Mapping[bytes, Copier],
        stamps: Stamps,
        recounts: Recounts,
        record: Partition,
        progress: CopyProgress,
        cursors: Cursors,
    ) -> None:
        self.copy = Copy(shared, record, progress, self)
        self.layout = record.layout
        self.cursors = cursors
        self.history = CopyHistory(self.copy, cursors.history, recounts)
        self.stamps = stamps
        stamps.observe(progress.version)
        self.rescrub_from = b""  # Where a scrub of its rows that is wanted now has got to.
        self._rows, self._idempotency, self._copiers = rows, idempotency, copiers
        self._prefixes = {each.prefix: each.of(record.layout) for each in sections.PARTITIONED}

    def row(self, position: bytes) -> bytes | None:
        """As committed. Raises `Damaged`."""
        copy = self.copy
        return copy.get(copy.prefix + position)

    # What replication asks of it.

    def apply(self, entries: list[Entry]) -> None:
        self.stamps.observe(entries[-1].version)
        for entry in entries:
            if not entry.payload:
                continue
            effect = decode_effect(entry.payload)
            self.history.apply(effect)
            self._rows.put(self.layout, effect.rows)
            for section, mutations in records_of(effect).items() if effect.records else ():
                for position, value in mutations:
                    self.copy.store.put(self._prefixes[section] + position, value)
            if effect.step and self._bears_out(effect.step):
                self.cursors.backfills[effect.step.id] = effect.step
            if effect.outcomes:
                self._idempotency.add(effect.request_id, effect.outcomes)
                for request_id, outcomes in effect.more_outcomes:
                    self._idempotency.add(request_id, outcomes)

    def needs(self, entries: list[Entry]) -> Needs:
        effects = [decode_effect(entry.payload) for entry in entries if entry.payload]
        yield from self._rows.needs(self.layout, [row for each in effects for row in each.rows])
        yield [
            self._prefixes[section] + position
            for effect in effects
            for section, mutations in records_of(effect).items()
            for position, _ in mutations
        ]
        yield [self.history.prefix + key for effect in effects for key in effect.trimmed]
        yield from (Span(e.step.start, e.step.cursor) for e in effects if e.step and e.step.start)

    def needs_for_page(self, cursor: bytes, bytes_max: int) -> Needs:
        """Of rows. The other sections are small or recent, as a rule."""
        yield Span(max(cursor, self.copy.start), self.copy.end, bytes_max=bytes_max)

    def read_page(self, cursor: bytes, bytes_max: int) -> StatePage | None:
        """The sections go in the order of their keys, and small ones share a page."""
        pages: list[SectionPage] = []
        size_bytes = 0
        for copier in self._copiers.values():
            start, end = copier.keys(self.copy)
            if cursor >= end:
                continue
            if size_bytes >= bytes_max:
                return StatePage(encode(pages), size_bytes, start)
            span = Span(max(cursor, start), end, bytes_max=bytes_max - size_bytes)
            if (found := copier.read(self.copy, span)) is None:
                return None
            page, rest = found
            pages.append(page)
            size_bytes += copier.size_bytes(page)
            if rest < end:
                return StatePage(encode(pages), size_bytes, rest)
        return StatePage(encode(pages), size_bytes, sections.END)

    def write_page(self, data: bytes) -> None:
        for page in _decode_pages(data):
            self._copiers[page.section].write(self.copy, page)

    @property
    def is_ready(self) -> bool:
        return self.underived is None

    def reset(self) -> None:
        if self.copy.progress.state == "damaged":
            self._rows.purge(self.layout)
        self.cursors = Cursors()
        self.history.close()
        self.history.progress = self.cursors.history

    def digest(self) -> Tally | None:
        return self.history.digest

    def progress(self) -> Cursors:
        return self.cursors

    # Backfills.

    def backfill(self, id: int) -> BackfillStep:
        return self.cursors.backfills.get(id) or BackfillStep(id, self.copy.start, 0)

    def _bears_out(self, step: BackfillStep) -> bool:
        """Whether a step saw all the rows that are here. If not, our cursor stays where it is."""
        if not step.start:  # It was logged in format 1.
            return True
        cursor, count = step.start, 0
        if not cursor <= self.backfill(step.id).cursor <= step.cursor:
            return False
        while cursor < step.cursor:
            items, cursor = self.copy.store.page(Span(cursor, step.cursor, checked=False))
            count += len(items)
        return count == step.found

    # Derived sections.

    def has_derived(self, part: int) -> bool:
        return self._derived_to(part) >= self.copy.end

    def _derived_to(self, part: int) -> bytes:
        """An index may be younger than the rows. Part 0 of a section has always been kept up."""
        return self.cursors.derived_to.get(part, self.copy.start if part else self.copy.end)

    @property
    def underived(self) -> int | None:
        """A part that may lack records for some of the rows here."""
        for derived in self._rows.derived if self.copy.follows_log else ():
            for part in derived.parts(self.layout):
                if not self.has_derived(part):
                    return part
        return None

    def needs_to_derive(self, part: int, rows_max: int) -> Needs:
        yield (span := Span(self._derived_to(part), self.copy.end, items_max=rows_max))
        yield self._rows.derived_keys(self.copy.store.page(span).items)

    def derive(self, part: int, rows_max: int) -> int:
        """Add the records of a page of rows. Returns its cost, in rows. Raises `Damaged`."""
        copy, layout = self.copy, self.layout
        derived = next(each for each in self._rows.derived if part in each.parts(layout))
        page = copy.page(Span(self._derived_to(part), copy.end, items_max=rows_max))
        (items, rest), weight = cut(page, partial(derived.weigh, layout))
        for key, stored in items:
            derived.move(layout, RowChange(key[PREFIX_BYTES:], None, stored), part)
        self.cursors.derived_to[part], copy.changed = rest, True
        return len(items) + weight // WEIGHT_OF_A_ROW

    def derive_afresh(self, part: int, name: str) -> None:
        """No query can use an index meanwhile, so it leaves them to the others if they will do."""
        copy = self.copy
        self.cursors.derived_to[part], copy.changed = copy.start, True
        if part and copy.is_spare:
            copy.fall_behind(f"{name} is being rebuilt")
        copy.wake()

    def inherit_cursors(self, parents: Iterable["PartitionState"]) -> None:
        """Carry on from the first row here that a parent had not reached."""
        cursors, end = self.cursors, self.copy.end
        for parent in sorted(parents, key=lambda parent: parent.copy.start):
            start = parent.copy.start
            for part, cursor in parent.cursors.derived_to.items():
                if part and start <= self._derived_to(part) < cursor:
                    cursors.derived_to[part] = min(cursor, end)
            if not parent.has_derived(0):
                cursors.derived_to[0] = self.copy.start
            for id, step in parent.cursors.backfills.items():
                if start <= self.backfill(id).cursor < step.cursor:
                    cursors.backfills[id] = BackfillStep(id, min(step.cursor, end), 0)

    def keep_cursors(self, ids: Collection[int]) -> None:
        cursors = self.cursors
        cursors.backfills = {id: step for id, step in cursors.backfills.items() if id in ids}
        cursors.derived_to = {id: to for id, to in cursors.derived_to.items() if id in (0, *ids)}
