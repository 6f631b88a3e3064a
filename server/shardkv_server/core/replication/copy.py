"""One node's copy of a partition: its rows, its log, and how far each has got.

Invariants: `commit <= synced_index <= log.last_index`, and the store holds the effects of exactly
the entries through `commit`.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.msgpack import Decoder, encode

from shardkv_proto.indexes import Index
from shardkv_proto.inquiries import CopyState
from shardkv_proto.records import Partition, StorageId
from shardkv_server.core.features.local_index.entries import ELEMENTS_A_ROW, cut
from shardkv_server.core.replication.messages import Digest, Sums
from shardkv_server.core.runtime import Context, InvariantError
from shardkv_server.core.storage import sections as keyspace
from shardkv_server.core.storage.entries import Entry, EntryLog, Walk, decode_effect
from shardkv_server.core.storage.store import Damaged, Item, Page, Span
from shardkv_server.core.storage.tallies import Tally
from shardkv_server.core.storage.wal import Record

OVERRULED = "its records differ from those of the other copies"


class Progress(Struct, omit_defaults=True):
    """What the data file says of a copy. It is stored in the same transaction as the rows."""

    id: int  # New whenever the copy begins afresh, which disowns older log records and chunks.
    state: CopyState
    epoch: int = 0  # The highest heard of.
    commit: int = 0
    commit_epoch: int = 0
    version: int = 0
    cursor: bytes = b""  # While copying: the next store key to fetch.
    problem: str = ""

    # Estimates, for as long as the tallies cannot say.
    rows: int = 0
    size_bytes: int = 0

    # By index. Walks come from the log; each copy derives its local entries by itself.
    walks: dict[int, Walk] = {}
    derived_to: dict[int, bytes] = {}


decode_progress = Decoder(Progress).decode


class Copy:
    def __init__(self, context: Context, record: Partition, progress: Progress) -> None:
        self.context = context
        self.record = record
        self.progress = progress
        self.prefix = keyspace.rows_prefix(record.layout)
        self.start, self.end = self.prefix + record.start, self.prefix + record.end
        self.notes_prefix = keyspace.notes_prefix(record.layout)
        self.notes = keyspace.notes_beside(self.start, self.end)
        self.intervals = (self.start, self.end), self.notes
        self.log = EntryLog(progress.commit, progress.commit_epoch)
        self.synced_index = progress.commit
        self.synced_epoch = progress.epoch
        self.rescrub_from = b""  # Where a walk of its rows that is wanted now has got to.
        self.changed = False  # `progress` differs from what the store has.
        self._states_unstored = 0

    @property
    def is_whole(self) -> bool:
        return self.progress.state == "whole"

    @property
    def follows_log(self) -> bool:
        return self.progress.state in ("whole", "copying", "old")

    @property
    def is_spare(self) -> bool:
        """Whether the partition can take writes without it."""
        context, record = self.context, self.record
        return sum(context.is_up(n) for n in record.in_sync if n != context.id) >= record.quorum

    @property
    def is_durable(self) -> bool:
        """Whether a restart would find this epoch and state, so that others may rely on them."""
        return self.synced_epoch == self.progress.epoch and not self._states_unstored

    def wake(self) -> None:
        self.context.woken[self.record.id] = None

    # Its running sums.

    @property
    def unsettled(self) -> bytes | None:
        """Where a walk must go on before the sums are known, as after a split."""
        tallies = self.context.store.tallies
        return tallies.unsettled(self.start, self.end) or tallies.unsettled(*self.notes)

    @property
    def is_counted(self) -> bool:
        return self.unsettled is None

    @property
    def size(self) -> Tally:
        """Of its rows. An estimate until they are counted."""
        estimate = Tally(self.progress.rows, self.progress.size_bytes)
        return self.context.store.tallies.total(self.start, self.end) or estimate

    def sums(self) -> Sums | None:
        """What every copy has at this commit index. So an index's tombstones are left out."""
        rows, notes = (self.context.store.tallies.total(*each) for each in self.intervals)
        table = self.context.map.table_of(self.record)
        return (rows, Tally() if table.is_index else notes) if rows and notes and table else None

    def digest_message(self) -> Digest | None:
        progress, sums = self.progress, self.sums()
        return sums and Digest(self.record.id, progress.epoch, progress.commit, progress.id, sums)

    # The log.

    def replay(self, records: Iterable[Record]) -> None:
        progress = self.progress
        entries: list[Entry] = []
        for record in records:
            self.synced_epoch = progress.epoch = max(progress.epoch, record.epoch)
            if record.copy == progress.id and record.entries:
                kept = record.entries[0].index - entries[0].index if entries else 0
                entries[kept if 0 <= kept <= len(entries) else 0 :] = record.entries
        self.changed = True
        if not entries:
            return
        first = entries[0]
        if first.index > progress.commit + 1 or entries[-1].index < progress.commit:
            self.damage("its log does not continue from its rows")
            return
        if first.index == 1:
            self.log = EntryLog(0, 0)
        elif first.index <= progress.commit:
            self.log = EntryLog(first.index, entries.pop(0).epoch)
        self.log.write(entries)
        self.synced_index = self.log.last_index

    def promise(self, epoch: int) -> None:
        """Refuse every older epoch from now on."""
        self.progress.epoch, self.changed = epoch, True
        self._journal([])

    def append(self, entries: list[Entry]) -> None:
        first = entries[0].index
        last, commit = entries[-1].index, self.progress.commit
        if not commit < first <= self.log.last_index + 1 or last != first + len(entries) - 1:
            raise InvariantError(f"logging {first=} {last=} at {commit=} {self.log.last_index=}")
        self.log.write(entries)
        self.synced_index = min(self.synced_index, first - 1)
        self._journal(entries)

    def merge(self, entries: list[Entry]) -> bool:
        """Take another log's entries, cutting back where ours differs. Returns if any was new."""
        for skipped, entry in enumerate(entries):
            if not self.log.has(entry):
                self.append(entries[skipped:])
                return True
        return False

    def vouches_for(self, node: StorageId, commit: int, commit_epoch: int) -> bool:
        """Whether the log has all that another replica has committed.

        If not, this copy is old, unless a majority has since committed a later epoch without them.
        """
        if self.log.holds(commit, commit_epoch):
            return True
        if commit_epoch >= self.progress.commit_epoch:
            self.prove_old(node)
        return False

    def prove_old(self, node: StorageId) -> None:
        if self.is_whole:
            problem = f"its log lacks entries that {self.context.name_of(node)} has"
            self.context.report_damage(f"the copy of partition {self.record.id} is old: {problem}")
            self.fall_behind(problem)

    def _journal(self, entries: list[Entry]) -> None:
        self.context.journal.append(self._log_record(entries))

    def _log_record(self, entries: list[Entry]) -> Record:
        return Record(self.record.id, self.progress.id, self.progress.epoch, entries)

    def on_synced(self, record: Record) -> None:
        self.synced_epoch = max(self.synced_epoch, record.epoch)
        if record.entries and record.copy == self.progress.id:
            last = record.entries[-1]
            if self.log.has(last):  # It may have been cut back meanwhile.
                self.synced_index = max(self.synced_index, last.index)
        self.wake()

    def uncommitted(self) -> tuple[int, Record]:
        commit = self.progress.commit
        return commit, self._log_record(self.log.between(commit, self.log.last_index))

    def forget_through(self, index: int) -> None:
        self.log.forget_through(min(index, self.progress.commit))

    def commit_through(self, index: int) -> None:
        progress = self.progress
        if index <= progress.commit:
            return
        if index > self.synced_index:
            raise InvariantError(f"committing {index=} past {self.synced_index=}")
        store, local_indexes = self.context.store, self.context.local_indexes
        prefix = self.prefix
        is_indexed = bool(local_indexes.of(prefix))
        for entry in self.log.between(progress.commit, index):
            effect = decode_effect(entry.effect)
            derives = is_indexed or local_indexes.schedule.concerns(prefix, effect.rows)
            put = local_indexes.put_row if derives else store.put
            for position, stored, _ in effect.rows:
                put(prefix + position, stored)
            for position, note in effect.notes:
                store.put(self.notes_prefix + position, note)
            if effect.walk and self._bears_out(effect.walk):
                progress.walks[effect.walk.index] = effect.walk
            if effect.outcomes:
                self.context.results.add(effect.request_id, effect.outcomes)
            progress.version = max(progress.version, entry.version)
        progress.commit, progress.commit_epoch = index, self.log.epoch_at(index)
        self.changed = True

    # The rows. Reading a damaged one takes the copy out of service, and raises `Damaged`.

    def row(self, position: bytes) -> bytes | None:
        try:
            return self.context.store.get(self.prefix + position)
        except Damaged as error:
            self.damage(str(error))
            raise

    def note(self, position: bytes) -> bytes | None:
        try:
            return self.context.store.get(self.notes_prefix + position)
        except Damaged as error:
            self.damage(str(error))
            raise

    def all_notes(self) -> Iterator[Item]:
        start, end = self.notes
        while start < end:
            items, start = self.page(Span(start, end))
            yield from items

    def page(self, span: Span) -> Page:
        try:
            return self.context.store.page(span)
        except Damaged as error:
            self.damage(str(error))
            raise

    # Indexes.

    def walk_of(self, index: int) -> Walk:
        return self.progress.walks.get(index) or Walk(index, self.start, 0)

    def _bears_out(self, walk: Walk) -> bool:
        """Whether a step saw all the rows that are here. If not, our build stays where it is."""
        if not walk.start:  # It was logged in format 1.
            return True
        cursor, count = walk.start, 0
        if not cursor <= self.walk_of(walk.index).cursor <= walk.cursor:
            return False
        while cursor < walk.cursor:
            items, cursor = self.context.store.page(Span(cursor, walk.cursor, checked=False))
            count += len(items)
        return count == walk.found

    def has_derived(self, index: Index) -> bool:
        return self.progress.derived_to.get(index.id, self.start) >= self.end

    @property
    def underived(self) -> Index | None:
        """A local index that may lack entries for some of the rows here."""
        indexes = self.context.local_indexes.of(self.prefix)
        if not indexes or not self.follows_log:
            return None
        return next((index for index in indexes if not self.has_derived(index)), None)

    def derive(self, index: Index, rows_max: int) -> int:
        """Add the entries of a page of rows. Returns its cost, in rows."""
        start = self.progress.derived_to.get(index.id, self.start)
        (items, rest), elements = cut(self.page(Span(start, self.end, items_max=rows_max)), [index])
        self.context.local_indexes.add_entries(index, items)
        self.progress.derived_to[index.id], self.changed = rest, True
        return len(items) + elements // ELEMENTS_A_ROW

    def derive_afresh(self, index: Index) -> None:
        """Queries cannot use it meanwhile, so it leaves them to the others if those will do."""
        self.progress.derived_to[index.id], self.changed = self.start, True
        if self.is_spare:
            self.fall_behind(f"index {index.name} is being rebuilt")
        self.wake()

    def inherit_indexes(self, parents: list["Copy"]) -> None:
        """Carry on each build from the first row here that a parent had not reached."""
        progress = self.progress
        for parent in sorted(parents, key=lambda parent: parent.start):
            for index, cursor in parent.progress.derived_to.items():
                if parent.start <= progress.derived_to.get(index, self.start) < cursor:
                    progress.derived_to[index] = min(cursor, self.end)
            for index, walk in parent.progress.walks.items():
                if parent.start <= self.walk_of(index).cursor < walk.cursor:
                    progress.walks[index] = Walk(index, min(walk.cursor, self.end), 0)

    def forget_indexes_except(self, kept: list[int]) -> None:
        progress = self.progress
        progress.walks = {i: walk for i, walk in progress.walks.items() if i in kept}
        progress.derived_to = {i: to for i, to in progress.derived_to.items() if i in kept}

    # Changes of state.

    def become(self, state: CopyState) -> None:
        self.progress.state, self.changed = state, True
        self._states_unstored += 1
        self.context.store.after_checkpoint(self._on_stored)
        self.wake()

    def _on_stored(self) -> None:
        self._states_unstored -= 1
        self.wake()

    def damage(self, problem: str) -> None:
        """Go out of service. The rows stay until a primary is there to copy from."""
        if self.follows_log:
            self.progress.problem = problem
            self.become("damaged")
            self.context.report_damage(
                f"the copy of partition {self.record.id} is out of service until it can be "
                f"copied afresh: {problem}"
            )

    def fall_behind(self, problem: str) -> None:
        """Count for nothing until caught up. It is then a learner that has had all its pages."""
        if not self.is_whole:
            return
        self.progress.problem, self.progress.cursor = problem, self.end
        if self.log.last_index or self.size.count or not self.is_counted:
            self.become("old")
        else:  # It was founded only now, on a directory that had lost it, and must not pass for it.
            self.discard()

    def discard(self) -> None:
        self.context.sweeps.add_rows(self.start, self.end)
        if self.progress.state == "damaged":
            self.context.local_indexes.purge_all(self.prefix)
        self._begin("absent", 0, 0)

    def begin_copying(self, index: int, epoch: int) -> None:
        """Follow the log from a committed entry on, while the older rows are fetched."""
        self._begin("copying", index, epoch)
        for interval in self.intervals:
            self.context.store.tallies.clear(*interval)
        self.context.effects.notices.append(f"copying partition {self.record.id} from its primary")

    def _begin(self, state: CopyState, index: int, epoch: int) -> None:
        old, new_id = self.progress, self.context.random.getrandbits(63)
        self.progress = Progress(new_id, state, old.epoch, index, epoch, problem=old.problem)
        self.log, self.synced_index = EntryLog(index, epoch), index
        self.become(state)

    def store_progress(self) -> None:
        self.context.store.put(keyspace.copy_key(self.record.id), encode(self.progress))
        self.changed = False
