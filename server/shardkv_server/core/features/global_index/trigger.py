"""What a table's leader does for one global index."""

from collections.abc import Iterable

from shardkv_proto.cluster.control import Built
from shardkv_proto.encoding.entry_cache import EntryCache
from shardkv_proto.encoding.indexes import Index
from shardkv_server.core.features.indexes import IndexTrigger
from shardkv_server.core.partition.leader import Done, Leader
from shardkv_server.core.partition.rows import RowChange

FLUSHES_MAX = 100


class GlobalIndexTrigger(IndexTrigger):
    def __init__(self, index: Index, leader: Leader) -> None:
        super().__init__(index, leader)
        self.keeps_writers = not index.asynchronous
        self._flushes: list[tuple[int, Done]] = []  # Each with the version that it waits for.

    def fire(self, change: RowChange) -> list[tuple[bytes, bool]]:
        gone, come = self.index.changes(change.position, change.before, change.after)
        return [(entry, False) for entry in gone] + [(entry, True) for entry in come]

    @property
    def may_flush(self) -> bool:
        return len(self._flushes) < FLUSHES_MAX

    def flush(self, doubted: Iterable[tuple[bytes, bytes]], done: Done) -> None:
        """Restate some entries, each with its row's position, and wait for all that is owed.

        Raises `Damaged`.
        """
        leader, cache = self._leader, EntryCache()
        proposal = leader.begin()
        for entry, position in dict.fromkeys(doubted):
            if proposal.room.is_used_up:
                leader.propose(proposal)
                proposal = leader.begin()
            is_present = cache.has(self.index, position, leader.log.row(position), entry)
            proposal.owe(position, [(self.id, entry, is_present)])

        def on_commit(committed: bool) -> None:
            # That it commits also proves that no other primary has acknowledged anything.
            if committed and self.id in leader.triggers:
                self._flushes.append((proposal.version, done))
            else:
                done(False)

        leader.propose(proposal, on_commit)

    def advance(self) -> Built | None:
        flushes, self._flushes = self._flushes, []
        for version, done in flushes:
            if self._leader.watermark(self.id) >= version:
                done(True)
            else:
                self._flushes.append((version, done))
        return super().advance()

    def stop(self) -> None:
        for _, done in self._flushes:
            done(False)
