"""One node's copy of a partition: its log, its ranges of keys, and how far each has got.

Invariants: `commit <= synced_index <= log.last_index`, and the store holds the effects of exactly
the entries through `commit`.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, to_builtins
from msgspec.msgpack import Decoder, encode

from shardkv_proto.records import Partition, StorageId
from shardkv_proto.reports.queries import COMPLETE, CopyState
from shardkv_server.core.replication.messages import Digest, Sums
from shardkv_server.core.replication.shared import Shared
from shardkv_server.core.runtime import InvariantError
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.entries import Entry, EntryLog
from shardkv_server.core.storage.prefetch import Needs, Purpose
from shardkv_server.core.storage.store import Damaged, Item, Page, Span
from shardkv_server.core.storage.tallies import Tally
from shardkv_server.core.storage.wal import LogRecord

FETCH_BYTES = 128 << 10  # Of entries whose records are prefetched together.
_KEY_BYTES = 64  # The least that an entry takes for each key, roughly.

OVERRULED = "its records differ from those of the other copies"


class StatePage(NamedTuple):
    data: bytes
    size_bytes: int
    rest: bytes  # The next key to fetch, or `sections.END`.


class StateMachine(Protocol):
    """What gives a copy's entries and keys their meaning."""

    def apply(self, entries: list[Entry]) -> None:
        """They have committed. This decides nothing, so every copy ends up alike."""

    def needs(self, entries: list[Entry]) -> Needs:
        """To apply them."""

    def needs_for_page(self, cursor: bytes, bytes_max: int) -> Needs: ...

    def read_page(self, cursor: bytes, bytes_max: int) -> StatePage | None:
        """For a learner, if there is one to give now. Raises `Damaged`."""

    def write_page(self, data: bytes) -> None: ...

    @property
    def is_ready(self) -> bool:
        """Whether it has worked out all that it derives from the keys so far."""

    def digest(self) -> Tally | None:
        """Of what it stores outside the copy's ranges, once that is known."""

    def reset(self) -> None:
        """The copy is about to begin afresh."""

    def progress(self) -> Struct:
        """Stored with the copy's own, in one record."""


class CopyProgress(Struct, omit_defaults=True):
    """What the data file says of a copy. It is stored in the same transaction as the rows."""

    id: int  # New whenever the copy begins afresh, which disowns older log records and chunks.
    state: CopyState
    epoch: int = 0  # The highest heard of.
    commit: int = 0
    commit_epoch: int = 0
    version: int = 0
    ceiling: int = 0
    cursor: bytes = b""  # While copying: the next key to fetch.
    problem: str = ""

    # Estimates, for as long as the tallies cannot say.
    rows: int = 0
    size_bytes: int = 0


decode_progress = Decoder(CopyProgress).decode
_version_of = attrgetter("version")


def progress_key(partition: int) -> bytes:
    return sections.COPIES.prefix + partition.to_bytes(8)


class Copy:
    def __init__(
        self, shared: Shared, record: Partition, progress: CopyProgress, machine: StateMachine
    ) -> None:
        self.shared, self.runtime, self.store = shared, shared.runtime, shared.store
        self.record = record
        self.progress = progress
        self.machine = machine
        self.ranges = {
            section: section.between(record.layout, record.start, record.end)
            for section in sections.PARTITIONED
        }
        self.prefix = sections.ROWS.of(record.layout)
        self.start, self.end = self.ranges[sections.ROWS]
        self.log = EntryLog(progress.commit, progress.commit_epoch)
        self.synced_index = progress.commit
        self.synced_epoch = progress.epoch
        self.changed = False  # Its progress differs from what the store has.
        self.is_behind = False  # Cold records keep it from applying what has committed.
        self._states_unstored = 0
        self._settled_at = -1  # As `Tallies.losses` counts.
        self._is_waiting = False
        self._fetched_index = 0

    @property
    def is_complete(self) -> bool:
        return self.progress.state == COMPLETE

    @property
    def follows_log(self) -> bool:
        return self.progress.state in (COMPLETE, "copying", "old")

    @property
    def is_spare(self) -> bool:
        """Whether the partition can take writes without it."""
        runtime, record = self.runtime, self.record
        return sum(runtime.is_up(n) for n in record.in_sync if n != runtime.id) >= record.quorum

    @property
    def may_answer_stale(self) -> bool:
        in_sync = self.is_complete and self.runtime.id in self.record.in_sync
        # Until the node is registered, an empty copy may stand where a full one was lost.
        return in_sync and (self.progress.commit > 0 or self.shared.is_registered)

    @property
    def promised(self) -> int:
        """The highest version or ceiling that it knows of, committed or not."""
        progress = self.progress
        logged = self.log.between(progress.commit, self.log.last_index)
        known = (max(each.version, each.ceiling) for each in logged)
        return max(self.record.version_floor, progress.version, progress.ceiling, *known)

    @property
    def is_durable(self) -> bool:
        """Whether a restart would find this epoch and state, so that others may rely on them."""
        return self.synced_epoch == self.progress.epoch and not self._states_unstored

    def wake(self) -> None:
        self.runtime.woken[self.record.id] = None

    # Its running sums.

    @property
    def unsettled(self) -> bytes | None:
        """Where a walk must go on before the sums are known, as after a split."""
        tallies = self.store.tallies
        if self._settled_at != tallies.losses:  # Every tick asks.
            for start, end in self.ranges.values():
                if cursor := tallies.unsettled(start, end):
                    return cursor
            self._settled_at = tallies.losses
        return None

    @property
    def is_counted(self) -> bool:
        return self.unsettled is None

    @property
    def size(self) -> Tally:
        """Of its rows. An estimate until they are counted."""
        estimate = Tally(self.progress.rows, self.progress.size_bytes)
        return self.store.tallies.total(self.start, self.end) or estimate

    def sums(self) -> Sums | None:
        """What every copy has at this commit index, once that is known."""
        digested = [keys for section, keys in self.ranges.items() if section.is_digested]
        totals = [total for keys in digested if (total := self.store.tallies.total(*keys))]
        beyond = self.machine.digest()
        return (*totals, beyond) if beyond and len(totals) == len(digested) else None

    def digest_message(self) -> Digest | None:
        progress, sums = self.progress, self.sums()
        if sums is None:
            return None
        return Digest(self.record.id, progress.epoch, progress.commit, progress.id, sums)

    # The log.

    def replay(self, records: Iterable[LogRecord]) -> None:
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
        self.shared.wal.append(self._log_record([]))

    def append(self, entries: list[Entry]) -> None:
        first = entries[0].index
        last, commit = entries[-1].index, self.progress.commit
        if not commit < first <= self.log.last_index + 1 or last != first + len(entries) - 1:
            raise InvariantError(f"logging {first=} {last=} at {commit=} {self.log.last_index=}")
        self.log.write(entries)
        self.synced_index = min(self.synced_index, first - 1)
        self.shared.wal.append(self._log_record(entries))

    def merge(self, entries: list[Entry]) -> bool:
        """Take another log's entries, cutting back where ours differs. Returns if any was new."""
        for skipped, entry in enumerate(entries):
            if entry.index > self.log.last_index or not self.log.has(entry):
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
        if self.is_complete:
            problem = f"its log lacks entries that {self.runtime.name_of(node)} has"
            self.runtime.report_damage(f"the copy of partition {self.record.id} is old: {problem}")
            self.fall_behind(problem)

    def _log_record(self, entries: list[Entry]) -> LogRecord:
        return LogRecord(self.record.id, self.progress.id, self.progress.epoch, entries)

    def on_synced(self, record: LogRecord) -> None:
        self.synced_epoch = max(self.synced_epoch, record.epoch)
        if record.entries and record.copy == self.progress.id:
            last = record.entries[-1]
            if self.log.has(last):  # It may have been cut back meanwhile.
                self.synced_index = max(self.synced_index, last.index)
        self.wake()

    def uncommitted(self) -> tuple[int, LogRecord]:
        commit = self.progress.commit
        return commit, self._log_record(self.log.between(commit, self.log.last_index))

    def forget_through(self, index: int) -> None:
        self.log.forget_through(min(index, self.progress.commit))

    def catch_up(self, index: int) -> bool:
        """Commit as far towards an index as needs no disk. If that falls short, it is woken."""
        progress, prefetcher = self.progress, self.shared.prefetcher
        if index <= progress.commit:
            return True
        is_wary = prefetcher.is_needed and (
            self.is_behind
            or self.log.bytes_between(progress.commit, index) >= prefetcher.keys_min * _KEY_BYTES
        )
        while is_wary and progress.commit < index:
            if progress.commit >= self._fetched_index and (self._is_waiting or self._fetch(index)):
                self.is_behind = True
                return False
            self.commit_through(min(index, self._fetched_index))
        self.commit_through(index)
        self.is_behind = False
        return True

    def _fetch(self, index: int) -> bool:
        """For the next entries. Returns whether it has to wait."""
        shared, commit = self.shared, self.progress.commit
        entries = self.log.following(commit, FETCH_BYTES)[: index - commit]
        fetched = partial(self._on_fetched, commit + len(entries))
        if self.is_behind and self.store.is_backlogged:
            self.store.after_checkpoint(partial(self._on_fetched, commit))
        elif not shared.prefetcher.start(self.machine.needs(entries), fetched, Purpose.APPLY):
            self._fetched_index = commit + len(entries)
            return False
        self._is_waiting = True
        shared.fetching_copies += 1
        return True

    def _on_fetched(self, index: int) -> None:
        self._is_waiting, self._fetched_index = False, index
        self.shared.fetching_copies -= 1
        self.wake()

    def commit_through(self, index: int) -> None:
        progress = self.progress
        if index <= progress.commit:
            return
        if index > self.synced_index:
            raise InvariantError(f"committing {index=} past {self.synced_index=}")
        entries = self.log.between(progress.commit, index)
        self.machine.apply(entries)
        progress.version = max(progress.version, *map(_version_of, entries))
        progress.ceiling = max(progress.ceiling, entries[-1].ceiling)
        progress.commit, progress.commit_epoch = index, entries[-1].epoch
        self.changed = True

    # Its keys. Reading a damaged one takes the copy out of service, and raises `Damaged`.

    def get(self, key: bytes) -> bytes | None:
        try:
            return self.store.get(key)
        except Damaged as error:
            self.damage(str(error))
            raise

    def page(self, span: Span) -> Page:
        try:
            return self.store.page(span)
        except Damaged as error:
            self.damage(str(error))
            raise

    def items(self, section: sections.Section) -> Iterator[Item]:
        start, end = self.ranges[section]
        while start < end:
            items, start = self.page(Span(start, end))
            yield from items

    @property
    def awaits_deletion(self) -> bool:
        return self.shared.deletions.overlap(*self.ranges.values())

    # Changes of state.

    def become(self, state: CopyState) -> None:
        self.progress.state, self.changed = state, True
        self._states_unstored += 1
        self.store.after_checkpoint(self._on_stored)
        self.wake()

    def _on_stored(self) -> None:
        self._states_unstored -= 1
        self.wake()

    def damage(self, problem: str) -> None:
        """Go out of service. The rows stay until a primary is there to copy from."""
        if self.follows_log:
            self.progress.problem = problem
            self.become("damaged")
            self.runtime.report_damage(
                f"the copy of partition {self.record.id} is out of service until it can be "
                f"copied afresh: {problem}"
            )

    def fall_behind(self, problem: str) -> None:
        """Count for nothing until caught up. It is then a learner that has had all its pages."""
        if not self.is_complete:
            return
        self.progress.problem, self.progress.cursor = problem, sections.END
        if self.log.last_index or self.size.count or not self.is_counted:
            self.become("old")
        else:  # It was founded only now, on a directory that had lost it, and must not pass for it.
            self.discard()

    def discard(self) -> None:
        for keys in self.ranges.values():
            self.shared.deletions.add(*keys)
        self._begin("absent", 0, 0)

    def begin_copying(self, index: int, epoch: int) -> None:
        """Follow the log from a committed entry on, while the older rows are fetched."""
        self._begin("copying", index, epoch)
        for keys in self.ranges.values():
            self.store.tallies.clear(*keys)
        self.runtime.effects.notices.append(f"copying partition {self.record.id} from its primary")

    def _begin(self, state: CopyState, index: int, epoch: int) -> None:
        self.machine.reset()
        old, new_id = self.progress, self.runtime.random.getrandbits(63)
        self.progress = CopyProgress(new_id, state, old.epoch, index, epoch, problem=old.problem)
        self.log, self.synced_index = EntryLog(index, epoch), index
        self.become(state)

    def store_progress(self) -> None:
        fields: dict[str, Any] = {}
        for part in self.progress, self.machine.progress():
            fields |= to_builtins(part, builtin_types=(bytes,))
        self.store.put(progress_key(self.record.id), encode(fields))
        self.changed = False
