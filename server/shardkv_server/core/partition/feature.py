"""All that a feature can hook into. The layers below know of features only through this."""

from collections.abc import Callable, Sequence

from shardkv_proto.records import StorageId, Table
from shardkv_server.core.partition.copiers import Copier
from shardkv_server.core.partition.leader import Leader, TriggerMakers
from shardkv_server.core.partition.outbox.messages import OutboxItem
from shardkv_server.core.partition.proposal import Proposal
from shardkv_server.core.partition.rows import Derived
from shardkv_server.core.runtime import PeerMessage

ApplyItem = Callable[[Proposal, OutboxItem], None]


class Feature:
    """There is one of each on a node. Each method does nothing unless it is overridden."""

    derived: Sequence[Derived] = ()
    copiers: Sequence[Copier] = ()  # For the sections that are not just copied key for key.
    messages: tuple[type[PeerMessage], ...] = ()  # Those that it receives.

    def on_tables(self, changed: Sequence[Table]) -> None:
        """The map has just changed, or been read from the disk."""

    def triggers(self, table: Table) -> TriggerMakers:
        """What each of the table's leaders is to have, by id."""
        return {}

    def on_leading(self, leader: Leader) -> None:
        pass

    def applier(self, leader: Leader) -> ApplyItem | None:
        """How its partition takes an item, if the table is one that this feature delivers to.

        That raises `InvalidRequest` for one that it can never take, or else `Unavailable`.
        """
        return None

    def spent_tombstones(self, table: Table) -> Callable[[bytes], bool] | None:
        """Which of a table's tombstones may be dropped now, if this feature knows."""
        return None

    def receive(self, sender: StorageId, message: PeerMessage) -> None:
        pass

    def tick(self) -> None:
        pass
