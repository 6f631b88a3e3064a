"""One node's copy of a partition: its rows, its log, and how far each has got.

Invariants: `commit <= synced_index <= log.last_index`, and the store holds the effects of exactly
the entries through `commit`.
"""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.msgpack import Decoder, encode

from shardkv_proto.inquiries import CopyState
from shardkv_proto.records import Partition
from shardkv_server.core.context import Context, InvariantError
from shardkv_server.core.storage import keyspace
from shardkv_server.core.storage.entries import Entry, EntryLog, decode_effect
from shardkv_server.core.storage.journal import Record
from shardkv_server.core.storage.store import Damaged, Item, Page, Span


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

    # Exact for the store keys before `counted_to`.
    rows: int = 0
    size_bytes: int = 0
    counted_to: bytes = b""


decode_progress = Decoder(Progress).decode


class Copy:
    def __init__(self, context: Context, record: Partition, progress: Progress) -> None:
        self.context = context
        self.record = record
        self.progress = progress
        self.prefix = keyspace.rows_prefix(record.layout)
        self.start, self.end = self.prefix + record.start, self.prefix + record.end
        self.log = EntryLog(progress.commit, progress.commit_epoch)
        self.synced_index = progress.commit
        self.synced_epoch = progress.epoch
        self.estimate = (0, 0)  # Of rows and bytes, until they are counted.
        self.changed = False  # `progress` differs from what the store has.
        self._states_unstored = 0

    @property
    def is_whole(self) -> bool:
        return self.progress.state == "whole"

    @property
    def is_durable(self) -> bool:
        """Whether a restart would find this epoch and state, so that others may rely on them."""
        return self.synced_epoch == self.progress.epoch and not self._states_unstored

    @property
    def is_counted(self) -> bool:
        return self.progress.counted_to >= self.end

    def wake(self) -> None:
        self.context.woken[self.record.id] = None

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
        if not self.progress.commit < first <= self.log.last_index + 1:
            raise InvariantError(f"{first=} {self.log.last_index=} {self.progress}")
        self.log.write(entries)
        self.synced_index = min(self.synced_index, first - 1)
        self._journal(entries)

    def _journal(self, entries: list[Entry]) -> None:
        self.context.journal.append(self._log_record(entries))

    def _log_record(self, entries: list[Entry]) -> Record:
        return Record(self.record.id, self.progress.id, self.progress.epoch, entries)

    def on_synced(self, record: Record) -> None:
        self.synced_epoch = max(self.synced_epoch, record.epoch)
        if record.entries and record.copy == self.progress.id:
            last = record.entries[-1]
            if self.log.holds(last.index, last.epoch):  # It may have been cut back meanwhile.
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
            raise InvariantError(f"committing {index=} past {self.synced_index=} of {progress}")
        put, prefix, counted_to = self.context.store.put, self.prefix, progress.counted_to
        for entry in self.log.between(progress.commit, index):
            effect = decode_effect(entry.effect)
            for position, stored, old_size in effect.rows:
                put(key := prefix + position, stored)
                if key < counted_to:
                    progress.rows += (stored is not None) - (old_size > 0)
                    progress.size_bytes += len(stored or b"") - old_size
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

    def page(self, span: Span) -> Page:
        try:
            return self.context.store.page(span)
        except Damaged as error:
            self.damage(str(error))
            raise

    def count(self, items: list[Item], rest: bytes) -> None:
        """Take in the rows from `counted_to` up to `rest`."""
        self.progress.rows += len(items)
        self.progress.size_bytes += sum(len(stored) for _, stored in items)
        self.progress.counted_to, self.changed = rest, True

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
        if self.progress.state in ("whole", "copying"):
            self.progress.problem = problem
            self.become("damaged")
            self.context.effects.warnings.append(
                f"the copy of partition {self.record.id} is out of service until it can be "
                f"copied afresh: {problem}"
            )

    def discard(self) -> None:
        self.context.sweeps.add(self.start, self.end)
        self._begin("absent", 0, 0)

    def begin_copying(self, index: int, epoch: int) -> None:
        """Follow the log from a committed entry on, while the older rows are fetched."""
        self._begin("copying", index, epoch)
        self.context.effects.notices.append(f"copying partition {self.record.id} from its primary")

    def _begin(self, state: CopyState, index: int, epoch: int) -> None:
        old, new_id = self.progress, self.context.random.getrandbits(63)
        self.progress = Progress(new_id, state, old.epoch, index, epoch, problem=old.problem)
        self.log, self.synced_index, self.estimate = EntryLog(index, epoch), index, (0, 0)
        self.become(state)

    def store_progress(self) -> None:
        self.context.store.put(keyspace.copy_key(self.record.id), encode(self.progress))
        self.changed = False
