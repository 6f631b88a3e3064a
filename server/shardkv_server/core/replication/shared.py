"""What the replicas on one node have in common."""

from math import inf

from shardkv_server.core.replication.delays import Delays
from shardkv_server.core.replication.pacing import Pacing
from shardkv_server.core.runtime import Runtime
from shardkv_server.core.storage.deletions import RangeDeletions
from shardkv_server.core.storage.prefetch import Prefetcher
from shardkv_server.core.storage.store import Store
from shardkv_server.core.storage.wal import WriteAheadLog


class Shared:
    """Only this layer changes it. Replicas pace each other here, so that they share messages."""

    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        wal: WriteAheadLog,
        deletions: RangeDeletions,
        prefetcher: Prefetcher,
    ) -> None:
        self.runtime, self.store, self.wal, self.deletions = runtime, store, wal, deletions
        self.prefetcher = prefetcher
        self.fetching_copies = 0  # Those that wait for the disk before they apply an entry.
        self.is_registered = False  # The map has shown this start, and which copies are old.
        self.delays = Delays(runtime.id, runtime.clock.now())
        self.slow_at = -inf  # When the map last said that this node was.
        self.leases_in_use: dict[int, None] = {}  # Partitions read since the last renewal.
        self.commits_told_at = 0  # The last tick at which appends were sent for that alone.
        self.pacing = Pacing()
