"""Unique indexes: global indexes whose entries are keyed by the value alone.

**The model.** An entry names its *owner*, the row that has its value. Before a row may get a value,
its primary has a *claim* logged in the entry. The entry's primary grants that only if the entry
names no other row. Otherwise the claimant asks that row's primary, which says one of three things.

    has     The value is taken, and the write fails.
    busy    A write is about to give the row the value, or to take it away. The claimant gives way.
    gone    The row lacks it, or has expired. That is logged, and the claim may take its place.

So the rows are the truth, and an entry may name too many but never too few. The outbox
confirms a claim and removes an owner, and queries check each row, as for any global index.

**An example.** Ada changes her address from a@x to b@x.

    writes     evaluates the write, finds that it needs b@x, and parks it. It holds no lock
    claimant   sends the claim, in a batch with others
    entries    logs "b@x: Ada, claimed", and grants it
    writes     evaluates the write again, logs it, and answers the client
    outbox     later confirms b@x and removes a@x, for which nobody waits

If the primary had failed before the write, `entries` would soon have asked about the claim, and
heard that it is gone. A transaction claims once it holds all its locks (`transactions`). A build
claims each page of rows before its backfill passes over them (`trigger`).

**Invariants.**

- An entry names every row that has its value or holds a granted claim to it, once the build has
  passed that row.
- A removal takes an owner out only if its version is above the owner's. Logging one revokes the
  row's claims to that entry, so it never undoes a claim that can still be used.
- A claim is in memory, under one leader. That of a transaction lasts as long as its row's lock.
- A row gets a value at a version above that at which the last owner lost it, so no snapshot shows
  two rows with one value.
- No claim waits for another. Of two rows that each hold a claim that the other needs, the one with
  the lower position revokes the other's.

**Left out.** A shadow table claims nothing: its source has, and its rows come in any order.
"""

from collections.abc import Mapping
from functools import partial

from shardkv_proto.records import StorageId, Table
from shardkv_server.core.features.global_index.unique.claimant import Claimant
from shardkv_server.core.features.global_index.unique.entries import UniqueEntries
from shardkv_server.core.features.global_index.unique.messages import (
    AskOwners,
    ClaimEntries,
    EntriesClaimed,
    TellOwners,
)
from shardkv_server.core.features.global_index.unique.owners import tell_owners
from shardkv_server.core.features.global_index.unique.transactions import claim_values
from shardkv_server.core.features.global_index.unique.trigger import UniqueTrigger
from shardkv_server.core.partition.feature import ApplyItem, Feature
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Leader, TriggerMakers
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.runtime import PeerMessage, Runtime


class UniqueIndexes(Feature):
    messages = ClaimEntries, EntriesClaimed, AskOwners, TellOwners

    def __init__(
        self,
        runtime: Runtime,
        stamps: Stamps,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self.claimant = Claimant(runtime, stamps)
        self._entries = UniqueEntries(runtime, self.claimant)
        self.claim_values = partial(claim_values, self.claimant, runtime.map)
        self._runtime, self._partitions = runtime, partitions

    def triggers(self, table: Table) -> TriggerMakers:
        unique = [index for index in table.live_indexes if index.unique]
        return {index.id: partial(UniqueTrigger, self.claimant, index) for index in unique}

    def on_leading(self, leader: Leader) -> None:
        if leader.table.unique:
            self._entries.on_leading(leader)

    def applier(self, leader: Leader) -> ApplyItem | None:
        return partial(self._entries.apply, leader) if leader.table.unique else None

    def receive(self, sender: StorageId, message: PeerMessage) -> None:
        hosted, reply = self._partitions.get(message.partition), partial(self._runtime.send, sender)
        match message:
            case ClaimEntries():
                self._entries.claim(hosted, message, reply)
            case AskOwners():
                tell_owners(hosted, message, reply)
            case EntriesClaimed():
                self.claimant.claims.hear(message.call, message.version, message.owners)
            case TellOwners():
                self.claimant.questions.hear(message.call, message.version, message.answers)

    def tick(self) -> None:
        self._entries.tick()
        self.claimant.tick()
