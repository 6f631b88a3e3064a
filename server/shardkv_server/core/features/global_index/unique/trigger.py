"""What a table's leader does for one unique index: keep its rows' claims, and build it."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from shardkv_proto.encoding.entry_cache import EntryCache
from shardkv_proto.encoding.indexes import Index
from shardkv_proto.encoding.rows import fields_of, is_due
from shardkv_proto.records import Table
from shardkv_server.core.features.global_index.trigger import GlobalIndexTrigger
from shardkv_server.core.features.global_index.unique.claimant import (
    Claim,
    Claimant,
    Settled,
    Verdict,
)
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.leader import Done, Leader, Work
from shardkv_server.core.partition.outbox.messages import OutboxItem
from shardkv_server.core.partition.outbox.queue import ROW_OUTBOX_MAX
from shardkv_server.core.partition.rows import STEP_WEIGHT
from shardkv_server.core.storage.store import Damaged

_LINGERING_MAX = ROW_OUTBOX_MAX * 3 // 4  # So that no write is refused on their account.


class UniqueTrigger(GlobalIndexTrigger):
    is_unique = True

    def __init__(self, claimant: Claimant, index: Index, leader: Leader) -> None:
        super().__init__(index, leader)
        self._claimant = claimant
        self._claims: dict[tuple[bytes, bytes], list[Claim]] = {}  # By entry and position.
        self._checked_to = b""  # The backfill may go this far: those rows have their entries.
        self._is_checking = False

    def on_table(self, table: Table) -> None:
        super().on_table(table)
        # Elsewhere a row's entry is there before the row is.
        self.keeps_writers = table.is_shadow

    @property
    def lingers(self) -> bool:
        """Confirmations and removals gather, and so cost a write a small part of an entry."""
        is_awaited = self.keeps_writers or self._flushes or self.index.state == "building"
        return not is_awaited and self._leader.outbox.pending(self.id) < _LINGERING_MAX

    # Claims.

    def claim(self, entry: bytes, position: bytes, has_others: bool, settled: Settled) -> Claim:
        """It is to be released once its row is written, or will not be."""
        leader = self._leader
        version = leader.primary.version
        claim = Claim(leader.table, self.index, entry, position, version, (), has_others)
        self._claims.setdefault((entry, position), []).append(claim)
        self._claimant.claim(claim, settled)
        return claim

    def release(self, claim: Claim) -> None:
        if not claim.is_revoked:
            claims = self._claims[key := (claim.entry, claim.position)]
            claims.remove(claim)
            if not claims:
                del self._claims[key]

    def revoke(self, claim: Claim) -> None:
        self.release(claim)
        claim.is_revoked = True

    def is_claimed(self, entry: bytes, position: bytes) -> bool:
        return (entry, position) in self._claims

    def is_in_doubt(self, entry: bytes, position: bytes, cache: EntryCache) -> bool:
        """Whether a transaction's outcome decides if the row has the entry. Raises `Damaged`."""
        leader = self._leader
        if (lock := leader.locks.held.get(position)) is None:
            return False
        leader.locks.hurry()
        old = leader.log.row(position)
        has = cache.has(self.index, position, old, entry)
        if old and has and is_due(old, leader.stamps.clock.time_ms(), leader.table.ttl_field):
            return True  # It cannot be deleted until the lock has gone.
        return lock.changes and has != cache.has(self.index, position, lock.row, entry)

    def has(self, evaluation: Evaluation, entry: bytes, position: bytes, cache: EntryCache) -> bool:
        """Of a row that is not in doubt. If it has expired, it is deleted. Raises `Damaged`."""
        is_locked = self._leader.locks.blocks(position)
        stored = evaluation.proposal.row(position) if is_locked else evaluation.read(position)
        return cache.has(self.index, position, stored, entry)

    def on_logged(self, items: list[OutboxItem]) -> None:
        for item in items if self._claims else ():
            if not item.present and item.layout == self.id:
                for claim in self._claims.pop((item.key, item.position), ()):
                    claim.is_revoked = True

    def flush(self, doubted: Iterable[tuple[bytes, bytes]], done: Done) -> None:
        cache = EntryCache()
        super().flush([each for each in doubted if not self.is_in_doubt(*each, cache)], done)

    def stop(self) -> None:
        super().stop()
        while self._claims:
            for claim in self._claims.popitem()[1]:
                claim.is_revoked = True

    # The build. A row that gets a value after its page was read claims that like any other.

    def work(self) -> int:
        leader = self._leader
        if not self.is_busy or self._is_checking or self._backfill.awaits_locks():
            return 0
        if leader.state.backfill(self.id).cursor < self._checked_to:
            return self._backfill.step(end=self._checked_to)
        if leader.refusal(Work.BACKGROUND, self.id) or self._backfill.awaits_disk():
            return 0
        return self._check_page()

    def _check_page(self) -> int:
        """Claim what a page of rows has. Returns the cost of that, in rows. Raises `Damaged`."""
        page, claims = self._backfill.page(), list[Claim]()
        end, unsettled = page.end, set[Claim]()

        def settled(claim: Claim) -> None:
            unsettled.remove(claim)
            if not unsettled:
                self._end_check(claims, end)

        for position, stored in page.rows:
            if len(claims) >= STEP_WEIGHT:
                end = position
                break
            for entry in self.index.entries(position, fields_of(stored)):
                claims.append(self.claim(entry, position, False, settled))
        unsettled.update(claims)
        self._is_checking = True
        if not claims:
            self._end_check(claims, end)
        return max(len(claims), 1) // 4 + 1

    def _end_check(self, claims: list[Claim], end: bytes) -> None:
        """A claim was revoked if its row has lost the value since, and then it needs none."""
        for claim in claims:
            self.release(claim)
        refused = [c for c in claims if not c.is_revoked and c.verdict is not Verdict.GRANTED]
        self._checked_to = self._leader.copy.prefix + (refused[0].position if refused else end)
        self._is_checking = False
        if taken := [claim for claim in refused if claim.verdict is Verdict.TAKEN]:
            with suppress(Damaged):  # The copy has left service.
                self._report_clash(taken)

    def _report_clash(self, taken: list[Claim]) -> None:
        """Each row had its value all the while, so at one time two rows had it. But a row that has
        expired does not count, and nor does one that a transaction may have changed.
        """
        leader, cache = self._leader, EntryCache()
        if leader.refusal() or not (now_ms := leader.stamps.clock.time_ms()):
            return
        evaluation, problem = Evaluation(leader, now_ms), ""
        for claim in taken:
            if evaluation.proposal.room.is_used_up:
                break
            entry, position = claim.entry, claim.position
            if self.is_in_doubt(entry, position, cache):
                continue
            if self.has(evaluation, entry, position, cache):
                one, other = (leader.table.schema.name_row(row) for row in (claim.owner, position))
                problem = f"rows {one} and {other}: both have the same {self.index.subject}"
                break
        self._is_checking = True
        leader.propose(evaluation.proposal, partial(self._on_reported, problem))

    def _on_reported(self, problem: str, committed: bool) -> None:
        self._is_checking = False
        if problem and committed:
            self._backfill.problem = problem
