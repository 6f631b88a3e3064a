"""History: reading a table as of a version, and following its changes. See `docs/history.md`.

**The model.** Each change to a row has a *version* (`partition.stamps`) and leaves a *record*
(`partition.history`), which holds the row as it was and names the change before. The current row
stays where it is, so plain reads pay nothing. A deleted row leaves a *marker* in its place.

**An example.** Ada is put at version 10, updated at 20 and deleted at 30.

    rows      nothing
    markers   Ada: 30
    records   10 Ada: insert      20 Ada: update, after 10, was Paris      30 Ada: delete, after 20

A get at 15 finds the marker, goes back from record 30 to record 20, and answers "Paris". The feed
reads the records in their order.

- `closing` makes sure that nothing more commits at or below a version before it is read at.
- `past` finds rows as they were, and `changes` makes a page of the feed.
- `trimmer` has old records deleted, which raises the *horizon*.
- `peers` asks the other nodes about a version that lies ahead of this one's clock.

**Invariants.**

- Once a partition has answered as of a version, it never commits at or below it, nor does any that
  comes after it.
- Every change above the horizon has its record, on every complete copy. Below it, nothing is said.
- No clock has to be right for either.

**Left out.** Indexes, shadow tables and tables that are being restored keep no history. Followers
keep it, but do not answer from it.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from shardkv_proto.records import StorageId, Table
from shardkv_server.core.features.history.peers import AskClock, PeerClocks, TellClock
from shardkv_server.core.features.history.trimmer import Trimmer
from shardkv_server.core.partition.feature import Feature
from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.leader import Leader, Work
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.runtime import PeerMessage, Runtime
from shardkv_server.core.storage.prefetch import Prefetcher
from shardkv_server.core.storage.store import Store


class History(Feature):
    messages = AskClock, TellClock

    def __init__(
        self,
        runtime: Runtime,
        stamps: Stamps,
        store: Store,
        prefetcher: Prefetcher,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self.peers = PeerClocks(runtime, stamps)
        self.trimmer = Trimmer(runtime, stamps.clock, store, prefetcher, partitions)
        self.stirred: dict[int, None] = {}  # Layouts whose leaders here have settled an entry.
        self._stamps = stamps
        self._unbegun: list[Leader] = []

    def on_tables(self, changed: Sequence[Table]) -> None:
        for table in changed:
            self._stamps.observe(max(table.created, table.cutover.version))
            self.stirred[table.layout] = None

    def on_leading(self, leader: Leader) -> None:
        leader.on_settled = partial(self.stirred.__setitem__, leader.state.layout, None)
        if leader.awaits_history:
            self._unbegun.append(leader)

    def receive(self, sender: StorageId, message: PeerMessage) -> None:
        self.peers.receive(sender, message)

    def tick(self) -> None:
        self.peers.tick()
        self.trimmer.tick()
        if self._unbegun and self._stamps.clock.time_us():
            self._begin_histories()

    def _begin_histories(self) -> None:
        """A table from 0.1.0 has one from its first entry on, which need not wait for a write."""
        leaders, self._unbegun = self._unbegun, []
        for leader in leaders:
            if not (leader.primary.has_taken_over and leader.awaits_history):
                continue
            if leader.refusal(Work.BARRIER):
                self._unbegun.append(leader)
            else:
                leader.propose(leader.begin())
