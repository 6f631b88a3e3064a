"""What the primary of a unique index's partition does: grant claims, and take the outbox's items.

A claim that is never confirmed would name its row for good. So each is also kept in a section of
its own, and the row's primary is asked about any that lasts.

That also does the work of tombstones. An item that may be older than a removal names its row only
as a claim, and no claim has a version that such an item could confirm.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.msgpack import Decoder, encode

from shardkv_proto.encoding.indexes import Owner, owners_in, stored_owners
from shardkv_proto.encoding.keys import END
from shardkv_server.core.features.global_index.unique.claimant import Claimant
from shardkv_server.core.features.global_index.unique.grants import Grants
from shardkv_server.core.features.global_index.unique.messages import (
    Answer,
    ClaimEntries,
    EntriesClaimed,
    EntryClaim,
    Question,
)
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Leader, Work
from shardkv_server.core.partition.outbox.messages import OutboxItem
from shardkv_server.core.partition.proposal import Proposal
from shardkv_server.core.runtime import PeerMessage, Runtime, ticks
from shardkv_server.core.storage.sections import CLAIMS, PREFIX_BYTES
from shardkv_server.core.storage.store import Damaged, Item, Span

ROUND_TICKS = ticks(1.0)

_decode_claims = Decoder(list[Owner]).decode


class UniqueEntries:
    def __init__(self, runtime: Runtime, claimant: Claimant) -> None:
        self._removed: dict[Leader, int] = {}  # At or above each removal that it has taken.
        self._runtime, self._claimant, self._grants = runtime, claimant, Grants()
        self._seen: set[Item] = set()  # The claims of the last round.
        self._asked: set[Question] = set()  # And not yet answered.

    def on_leading(self, leader: Leader) -> None:
        self._removed[leader] = inherited = leader.copy.progress.version
        leader.has_changed = partial(self._grants.has_any_since, leader, inherited)

    def claim(
        self,
        hosted: HostedPartition | None,
        batch: ClaimEntries,
        reply: Callable[[PeerMessage], None],
    ) -> None:
        refusal, leader = (
            EntriesClaimed(0, batch.call, 0, []),
            hosted and hosted.admit(Work.DELIVERY),
        )
        if not isinstance(leader, Leader):
            reply(refusal)
            return
        proposal, owners = leader.begin(), []
        try:
            for claim in batch.claims:
                if proposal.room.is_used_up:
                    break
                owners.append(_grant(proposal, claim, self._removed[leader]))
        except Damaged:
            reply(refusal)
            return

        def done(committed: bool) -> None:
            reply(EntriesClaimed(0, batch.call, proposal.version, owners) if committed else refusal)

        leader.propose(proposal, done)
        granted = [c.entry for c, rivals in zip(batch.claims, owners, strict=False) if not rivals]
        self._grants.add(leader.table.layout, granted, proposal.version)

    def apply(self, leader: Leader, proposal: Proposal, item: OutboxItem) -> None:
        """The higher version wins, for each of the rows that the entry names."""
        # Whoever gets the value next does so above the version at which it was given up.
        proposal.version = max(proposal.version, item.version)
        removed = self._removed[leader]
        if not item.present:
            self._removed[leader] = max(removed, item.version)
        owners = owners_in(old := proposal.row(item.key))
        others = [owner for owner in owners if owner.position != item.position]
        known = [owner.version for owner in owners if owner.position == item.position]
        if known and item.version <= known[0]:
            return
        own = Owner(item.position, item.version)
        if not known and item.version <= removed:
            own = Owner(item.position, removed, is_claim=True)
        _store(proposal, item.key, old, owners, [*others, own] if item.present else others)

    def tick(self) -> None:
        if self._runtime.ticks % ROUND_TICKS:
            return
        earlier, self._seen = self._seen, set()
        self._removed = {k: v for k, v in self._removed.items() if k.primary.has_taken_over}
        for leader in self._removed:
            with suppress(Damaged):  # The copy has left service.
                items, _ = leader.copy.page(Span(*leader.copy.ranges[CLAIMS]))
                self._seen.update(items)
                self._ask_about(leader, [item for item in items if item in earlier])

    def _ask_about(self, leader: Leader, claims: list[Item]) -> None:
        """The answer that counts comes through the outbox."""
        table = self._runtime.map.table_with_id(leader.table.index_of) if claims else None
        for key, record in claims:
            for owner in _decode_claims(record):
                question = Question(leader.table.layout, key[PREFIX_BYTES:], owner, END)
                if table and question not in self._asked:
                    self._asked.add(question)
                    hear = partial(self._on_answer, question)
                    self._claimant.questions.call(table.layout, owner.position, question, hear)

    def _on_answer(self, question: Question, answer: Answer | None, version: int) -> None:
        self._asked.remove(question)


def _grant(proposal: Proposal, claim: EntryClaim, removed: int) -> list[Owner]:
    """Returns the rows that are in its way, if there are any. Raises `Damaged`."""
    old = proposal.row(claim.entry)
    owners = owners_in(old)
    kept = [owner for owner in owners if owner.version >= claim.gone.get(owner.position, 0)]
    others = [owner for owner in kept if owner.position != claim.position]
    if rivals := [owner for owner in others if owner.position not in claim.yielding]:
        return rivals
    version = max(claim.version, removed)
    proposal.version = max(proposal.version, version, *claim.gone.values())
    newer = [own for own in kept if own.position == claim.position and own.version > claim.version]
    own = newer or [Owner(claim.position, version, is_claim=True)]
    _store(proposal, claim.entry, old, owners, others + own)
    return []


def _store(
    proposal: Proposal, entry: bytes, old: bytes | None, before: list[Owner], after: list[Owner]
) -> None:
    if after == before:
        return
    version = proposal.version + 1
    proposal.put_row(entry, old, stored_owners(version, after) if after else None, version)
    claims = [owner for owner in after if owner.is_claim]
    if claims or any(owner.is_claim for owner in before):
        proposal.put(CLAIMS, entry, encode(claims) if claims else None)
