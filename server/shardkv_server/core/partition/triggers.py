"""What a feature does with the rows that one partition's leader writes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from shardkv_proto.cluster.control import ControlRequest
from shardkv_proto.records import Table
from shardkv_proto.reports.queries import IndexReport
from shardkv_server.core.partition.outbox.messages import OutboxItem
from shardkv_server.core.partition.rows import RowChange

if TYPE_CHECKING:
    from shardkv_server.core.partition.proposal import Proposal


class Trigger:
    """It lasts for one epoch at most. Each method does nothing unless it is overridden."""

    derives = False  # Each copy will store a record of its own for a row.
    copies_rows = False  # Its layout gets each row whole, with its expiry.
    keeps_writers = False  # Some of its items are awaited.
    is_unique = False  # A row may have a new key in its layout only once that is claimed.

    def __init__(self, id: int) -> None:
        self.id = id  # Also the layout that its items go to.

    def check(self, change: RowChange) -> None:
        """Raises `InvalidRequest` for a new row that the table may not hold."""

    def check_old(self, change: RowChange) -> None:
        """Likewise, for a row that a backfill finds."""
        self.check(change)

    def weigh(self, change: RowChange) -> int:
        """The weight of the rows before and after. See `rows`."""
        return 0

    def fire(self, change: RowChange) -> Iterable[tuple[bytes, bool]]:
        """The items to deliver: keys in its layout, each with whether the row is now there."""
        return ()

    def revise(self, change: RowChange, proposal: "Proposal") -> bool:
        """In a backfill, change the row itself. False if that must wait. Raises `Damaged`."""
        return True

    def on_logged(self, items: list[OutboxItem]) -> None:
        """These have just been proposed, to its layout or to others."""

    def is_awaited(self, item: OutboxItem) -> bool:
        """Whether the write is answered only once this is delivered."""
        return self.keeps_writers

    @property
    def lingers(self) -> bool:
        """Whether its items should wait for others, since nobody waits for them."""
        return False

    def pack(self, items: list[OutboxItem]) -> list[OutboxItem]:
        """As many as can go now, from the first, as they travel. Raises `Damaged`."""
        return items

    def on_refusal(self, problem: str) -> None:
        """Its layout can never take an item."""

    def on_table(self, table: Table) -> None:
        """The table's record has changed, and still calls for it."""

    @property
    def is_busy(self) -> bool:
        return False

    def work(self) -> int:
        """Take a step in the background. Returns its cost, in rows. Raises `Damaged`."""
        return 0

    def advance(self) -> ControlRequest | None:
        return None

    def report(self) -> IndexReport | None:
        return None

    def stop(self) -> None:
        pass
