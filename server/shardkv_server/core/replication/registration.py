"""Finding out whether the node's directory has gone back in time, as a restored snapshot has.

A node's **position** is how often it has been registered, and how far its log is synced. It only
grows, and the controller records it now and then. Each start takes a new **incarnation** id, and
waits to see that in the map. If the position recorded there is past its own, its copies are old.
Until all that is settled and stored, the node logs nothing and hears no peer.
"""

from collections.abc import Callable, Mapping

from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.replication.shared import Shared
from shardkv_server.core.storage.sections import GENERATION, NO_GENERATION

_PUT_BACK = "the node's directory is older than one that it has had before"
_REPLACED = "the node's data file was replaced"


class Registration:
    def __init__(
        self, shared: Shared, replicas: Mapping[int, Replica], on_old: Callable[[], None]
    ) -> None:
        self.incarnation = shared.runtime.random.getrandbits(48) + 1
        self.is_complete = False
        self._shared, self._replicas, self._on_old = shared, replicas, on_old
        if shared.wal.outlived_data:
            shared.store.put(GENERATION, NO_GENERATION)
        self._generation = int.from_bytes(shared.store.get(GENERATION) or b"", signed=True)
        self._is_storing = False

    @property
    def position(self) -> tuple[int, int]:
        return self._generation, self._shared.wal.synced_sequence

    def on_map(self) -> None:
        shared, runtime = self._shared, self._shared.runtime
        record = runtime.map.nodes.get(runtime.id)
        if not record or record.incarnation != self.incarnation or self._is_storing:
            return
        is_old = self.position < record.synced  # At any time, since a snapshot may include memory.
        if self.is_complete and not is_old:
            return
        if is_old:
            problem = _REPLACED if self._generation < 0 else _PUT_BACK
            self._on_old()
            runtime.report_damage(f"{problem}, so its copies count for nothing until they catch up")
            for replica in self._replicas.values():
                replica.copy.fall_behind(problem)
        shared.is_registered, self.is_complete, self._is_storing = True, False, True
        generation = max(self._generation, record.synced[0]) + 1
        shared.store.put(GENERATION, generation.to_bytes(8, signed=True))

        def on_stored() -> None:
            self._generation, self.is_complete, self._is_storing = generation, True, False
            for replica in self._replicas.values():
                replica.greet()
                replica.copy.wake()

        shared.store.after_checkpoint(on_stored)
