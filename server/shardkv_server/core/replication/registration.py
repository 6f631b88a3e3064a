"""Finding out whether the node's directory has gone back in time, as a restored snapshot has.

A node's **position** is how often it has been registered, and how far its log is synced. It only
grows, and the controller records it now and then. Each start takes a new **incarnation** id, and
waits to see that in the map. If the position recorded there is past its own, its copies are old.
Until all that is settled and stored, the node logs nothing and hears no peer.
"""

from collections.abc import Collection

from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.runtime import Context
from shardkv_server.core.storage import sections as keyspace

_PUT_BACK = "the node's directory is older than one that it has had before"
_REPLACED = "the node's data file was replaced"
_NO_GENERATION = -1  # Of a data file that is not the one that the node last had.


class Registration:
    def __init__(self, context: Context) -> None:
        self.incarnation = context.random.getrandbits(48) + 1
        self.is_complete = False
        self._context = context
        if context.journal.outlived_data:
            context.store.put(keyspace.GENERATION, _NO_GENERATION.to_bytes(8, signed=True))
        self._generation = int.from_bytes(
            context.store.get(keyspace.GENERATION) or b"", signed=True
        )
        self._is_storing = False

    @property
    def position(self) -> tuple[int, int]:
        return self._generation, self._context.journal.synced_sequence

    def on_map(self, replicas: Collection[Replica]) -> None:
        context = self._context
        record = context.map.nodes.get(context.id)
        if not record or record.incarnation != self.incarnation or self._is_storing:
            return
        is_old = self.position < record.synced  # At any time, since a snapshot may include memory.
        if self.is_complete and not is_old:
            return
        if is_old:
            problem = _REPLACED if self._generation == _NO_GENERATION else _PUT_BACK
            context.results.note_gaps()
            context.report_damage(f"{problem}, so its copies count for nothing until they catch up")
            for replica in replicas:
                replica.copy.fall_behind(problem)
        context.is_registered, self.is_complete, self._is_storing = True, False, True
        generation = max(self._generation, record.synced[0]) + 1
        context.store.put(keyspace.GENERATION, generation.to_bytes(8, signed=True))

        def on_stored() -> None:
            self._generation, self.is_complete, self._is_storing = generation, True, False
            for replica in replicas:
                replica.greet()
                replica.copy.wake()

        context.store.after_checkpoint(on_stored)
