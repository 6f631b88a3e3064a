"""What a primary does for its table's indexes and heir, for one epoch. With neither it has none.

A build is a walk through the partition in logged steps. Each reads a page of rows at the end of the
log, checks their types and, for a global index, states their entries under a version of its own. So
it is ordered with every write, and the next primary carries on from the last step.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from shardkv_proto.control import Built, Copied
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.indexes import Index, count_elements
from shardkv_proto.inquiries import IndexReport
from shardkv_proto.records import StorageId
from shardkv_proto.rows import fields_of
from shardkv_server.core.features.local_index.entries import ELEMENTS_A_ROW, cut
from shardkv_server.core.features.rekey.shadow import Marks, is_mark
from shardkv_server.core.features.rekey.source import Bequest, name_row
from shardkv_server.core.partition.outbox.messages import Receipt, Update, Watermark
from shardkv_server.core.partition.outbox.queue import Outbox, Writer, decode_note, in_entries
from shardkv_server.core.partition.outbox.sender import Courier
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.runtime import ticks
from shardkv_server.core.storage.entries import Effect, Walk
from shardkv_server.core.storage.sections import ROW_PREFIX_BYTES
from shardkv_server.core.storage.store import PAGE_BYTES, Change, Damaged, Page, Span

STEP_ROWS = 250
CLEAR_TICKS = ticks(0.25)  # All partitions clear in the same tick, and so share messages.
FLUSHES_MAX = 100  # For each index, so that one that is down holds up no other.

Done = Callable[[bool], None]


class Upkeep:
    def __init__(self, primary: Primary) -> None:
        """For a primary that has committed all that it inherited. Raises `Damaged`."""
        self._primary = primary
        self._copy = copy = primary.copy
        owed = [u for _, note in copy.all_notes() if not is_mark(note) for u in decode_note(note)]
        owed.sort(key=lambda update: (update.version, update.present))
        self.outbox = Outbox(copy.context)
        self.outbox.add(owed, are_chores=True)
        self.courier = Courier(copy.context, copy.record.id, self._pack, self.outbox.remove)
        self.courier.take(owed)
        self._flushes: list[tuple[int, int, Done]] = []  # Index and version.
        self._stepping = False
        self._walked_by: dict[int, int] = {}  # A version at or after each build's last step.
        self._problems: dict[int, str] = {}
        self._bequest: Bequest | None = None
        self._marks = Marks(primary)
        self.on_table()

    def on_table(self) -> None:
        table = self._copy.context.map.table_of(self._copy.record)
        self.indexes = table.live_indexes if table else []
        self._global = [index for index in self.indexes if index.scope == "global"]
        self._awaited = {index.id for index in self._global if not index.asynchronous}
        self._building = [index for index in self.indexes if index.state == "building"]
        terms = table.heir if table else None
        heir = self._copy.context.map.layout(terms.layout) if terms else None
        if not (table and terms and heir):
            self._bequest = None
        elif self._bequest and self._bequest.layout == terms.layout:
            self._bequest.terms = terms
        else:
            self._bequest = Bequest(self._primary, table, terms, heir.table)

    @property
    def follows_writes(self) -> bool:
        return bool(self.indexes or self._bequest)

    @property
    def may_keep_writers(self) -> bool:
        return bool(self._awaited or self._bequest)

    # Writes.

    def stage(self, changes: Mapping[bytes, tuple[bytes | None, bytes | None]]) -> list[Update]:
        """The updates for rows that go from one stored value to another."""
        updates, version = [], self._primary.version
        for position, (old, new) in changes.items() if self._global else ():
            before, after = fields_of(old) if old else None, fields_of(new) if new else None
            for index in self._global:
                gone, come = index.changes(position, before, after)
                for entry in gone:
                    updates.append(Update(index.id, entry, position, version, False))
                for entry in come:
                    updates.append(Update(index.id, entry, position, version, True))
        return updates + self._bequest.stage(changes) if self._bequest else updates

    def _is_awaited(self, update: Update) -> bool:
        bequest = self._bequest
        return update.index in self._awaited or bool(bequest and bequest.is_awaited(update))

    def _pack(self, updates: list[Update]) -> list[Update]:
        if self._bequest and updates[0].index == self._bequest.layout:
            with suppress(Damaged):
                return self._bequest.pack(updates)
            return []
        return updates

    def post(
        self,
        updates: list[Update],
        positions: Sequence[bytes],
        writer: Writer,
        is_chore: bool = False,
    ) -> tuple[list[Change], Done]:
        """The notes to log with a write, and what to call once the entry's fate is known.

        The writer then waits for all that the rows at `positions` owe by now, from whichever write.
        """
        version = self._primary.version

        def on_commit(committed: bool) -> None:
            if not committed:
                writer.done(False)
                return
            self.courier.take(updates)
            self.wait(positions, version, writer)

        return self.outbox.add(updates, are_chores=is_chore), on_commit

    def wait(self, positions: Sequence[bytes], version: int, writer: Writer) -> None:
        """For what some rows owe as of a version, which has committed."""
        owed = self.outbox.of_rows(dict.fromkeys(positions)) if self.may_keep_writers else ()
        self.outbox.wait([u for u in owed if u.version <= version and self._is_awaited(u)], writer)

    # Flushes and repairs.

    def watermark(self, index: int) -> int:
        """The version through which the partition owes the index nothing, and never will."""
        oldest, committed = self.outbox.oldest(index), self._copy.progress.version
        return min(oldest[0].version - 1, committed) if oldest else committed

    def may_flush(self, index: Index) -> bool:
        return sum(id == index.id for id, _, _ in self._flushes) < FLUSHES_MAX

    def flush(self, index: Index, doubted: Iterable[tuple[bytes, bytes]], done: Done) -> None:
        """Restate some entries, each with its row's position, and wait for all that is owed."""
        primary, updates = self._primary, []
        cache = self._copy.context.local_indexes.cache
        for entry, position in dict.fromkeys(doubted):
            present = cache.has(index, position, primary.latest_row(position), entry)
            updates.append(Update(index.id, entry, position, primary.version + 1, present))
        version = primary.version + bool(updates)

        def on_commit(committed: bool) -> None:
            if committed:  # Which also proves that no other primary has acknowledged anything.
                self._flushes.append((index.id, version, done))
            else:
                done(False)

        self._log(updates, on_commit)

    def _log(self, updates: list[Update], done: Done, walk: Walk | None = None) -> None:
        def on_commit(committed: bool) -> None:
            self.courier.take(updates if committed else ())
            done(committed)

        self._primary.version += bool(updates)
        notes = self.outbox.add(updates, are_chores=walk is not None)
        self._log_notes(notes, on_commit, walk)

    def _log_notes(self, notes: list[Change], done: Done, walk: Walk | None = None) -> None:
        """If only the first entries commit, the next primary delivers those and begins again."""
        *first, last = in_entries(notes)
        for part in first:
            self._primary.log(Effect([], notes=part), {}, lambda committed: None)
        self._primary.log(Effect([], notes=last, walk=walk), {}, done)

    # Builds.

    def build(self) -> int:
        """Take a step, if one is due. Returns its cost, in rows. Raises `Damaged`."""
        primary, bequest = self._primary, self._bequest
        if self._stepping or not primary.is_serving or primary.is_overloaded:
            return 0
        for index in self._building:
            if self.outbox.has_room_for_chores(index.id) and not self._has_ended(index):
                return self._step(index.id, PAGE_BYTES, partial(self._entries, index), [index])
        if (
            bequest
            and self.outbox.has_room_for_chores(bequest.layout)
            and not self._has_walked(bequest.layout)
            and (room := bequest.step_bytes)
        ):
            return self._step(bequest.layout, room, bequest.step)
        return self._marks.clear_page()

    def _step(
        self,
        id: int,
        bytes_max: int,
        state: Callable[[dict[bytes, bytes | None]], list[Update]],
        indexes: Sequence[Index] = (),
    ) -> int:
        copy, last = self._copy, self._copy.walk_of(id)
        items, rest = copy.page(Span(last.cursor, copy.end, False, STEP_ROWS, bytes_max))
        rows = {key[ROW_PREFIX_BYTES:]: stored for key, stored in items}
        start, end = last.cursor[ROW_PREFIX_BYTES:], rest[ROW_PREFIX_BYTES:]
        latest = rows | self._primary.uncommitted_rows(start, end)
        page = Page(sorted((position, stored or b"") for position, stored in latest.items()), end)
        (_, end), elements = cut(page, indexes)
        latest = {position: stored for position, stored in latest.items() if position < end}
        self._stepping = True
        try:
            updates = state(latest)
        except InvalidRequest as error:
            self._log([], partial(self._on_step, id, str(error)))
        else:
            found = sum(stored is not None for stored in latest.values())
            walked = last.rows + sum(position < end for position in rows)
            walk = Walk(id, copy.prefix + end, walked, last.cursor, found)
            self._log(updates, partial(self._on_step, id, ""), walk)
        return len(latest) + elements // ELEMENTS_A_ROW

    def _entries(self, index: Index, rows: dict[bytes, bytes | None]) -> list[Update]:
        updates, version = [], self._primary.version + 1
        # Of two indexes that together take a row past the limit, it is the newer that fails.
        older = [each for each in self.indexes if each.id < index.id]
        for position, stored in rows.items():
            fields = fields_of(stored) if stored else {}
            try:
                if index.on_elements:
                    index.elements(fields, count_elements(older, stored))
                index.values_of(fields)
            except InvalidRequest as error:
                raise InvalidRequest(f"row {self._name(position)}: {error}") from None
            for entry in index.entries(position, fields) if index.scope == "global" else ():
                updates.append(Update(index.id, entry, position, version, True))
        return updates

    def _name(self, position: bytes) -> str:
        table = self._copy.context.map.table_of(self._copy.record)
        assert table
        return name_row(table, position)

    def _on_step(self, index: int, problem: str, committed: bool) -> None:
        self._stepping = False
        if problem and committed:
            self._problems[index] = problem

    def _has_ended(self, index: Index) -> bool:
        return index.id in self._problems or self._has_walked(index.id)

    def _has_walked(self, id: int) -> bool:
        return self._copy.walk_of(id).cursor >= self._copy.end

    def _is_built(self, index: Index) -> bool:
        if not self._has_ended(index):
            return False
        if index.scope == "local":
            return self._copy.has_derived(index)
        return self._walk_is_in(index.id)

    def _walk_is_in(self, id: int) -> bool:
        """A row that a damaged page hid from it would be left out for good, so scrub them first."""
        copy = self._copy
        if id not in self._walked_by:
            self._walked_by[id], copy.rescrub_from = copy.progress.version, copy.start
        return (
            not copy.rescrub_from and copy.is_counted and self.watermark(id) >= self._walked_by[id]
        )

    # The role.

    def advance(self) -> Built | Copied | None:
        self.courier.send()
        flushes, self._flushes = self._flushes, []
        for index, version, done in flushes:
            if self.watermark(index) >= version:
                done(True)
            else:
                self._flushes.append((index, version, done))
        if bequest := self._bequest:  # No index is built meanwhile.
            is_copied = self._has_walked(bequest.layout) and self._walk_is_in(bequest.layout)
            return bequest.petition(is_copied, self.outbox.pending(bequest.layout))
        ended = {
            index.id: self._problems.get(index.id, "")
            for index in self._building
            if index.id in self._problems or self._is_built(index)
        }
        record = self._copy.record
        return Built(record.id, record.version, ended) if ended else None

    def on_receipt(self, receipt: Receipt) -> None:
        target = self._copy.context.map.partitions.get(receipt.target)
        if receipt.problem and target and self._bequest and self._bequest.layout == target.layout:
            self._bequest.problem = receipt.problem
        self.courier.on_receipt(receipt)
        self._copy.wake()

    def tell_watermark(self, node: StorageId, index: int) -> None:
        record = self._copy.record
        mark = Watermark(record.id, index, record.start, record.end, self.watermark(index))
        self._copy.context.send(node, mark)

    def tick(self) -> bool:
        """Returns whether there is still something to do or to wait for."""
        self.courier.tick()
        self.outbox.dismiss_overdue()
        # A sealed partition's log must not grow. Its children will deliver the updates again.
        may_clear = self.outbox.has_clears and self._primary.is_serving
        if may_clear and self._copy.context.ticks % CLEAR_TICKS == 0:
            self._log_notes(self.outbox.clears(), lambda committed: None)
        is_building = not all(map(self._has_ended, self._building))
        return may_clear or self.outbox.size > 0 or is_building or self._has_chores_for_an_heir

    @property
    def _has_chores_for_an_heir(self) -> bool:
        bequest = self._bequest
        return self._marks.are_left or bool(bequest and not self._has_walked(bequest.layout))

    def stop(self) -> None:
        self.outbox.close()
        for _, _, done in self._flushes:
            done(False)

    def reports(self) -> tuple[IndexReport, ...]:
        copy, reports = self._copy, []
        heirs = [self._bequest.layout] if self._bequest else []
        for id in [*(index.id for index in self.indexes), *heirs]:
            oldest, walk = self.outbox.oldest(id), copy.walk_of(id)
            rows = copy.size.count if walk.cursor >= copy.end else walk.rows
            lag_s = round(copy.context.clock.now() - oldest[1], 3) if oldest else 0.0
            reports.append(IndexReport(id, rows, self.outbox.pending(id), lag_s))
        return tuple(reports)
