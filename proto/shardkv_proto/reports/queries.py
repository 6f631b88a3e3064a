"""What a router may ask a node, and the answers. Both travel as JSON."""

from collections.abc import Mapping
from typing import Final, Literal, TypeAlias

from msgspec import Struct

from shardkv_proto.records import Cluster

CopyState: TypeAlias = Literal[
    "absent",
    "copying",
    "whole",
    "old",  # It has lost entries that it had acknowledged, and is whole again once it catches up.
    "damaged",
]
COMPLETE: Final = "whole"  # As it is stored, and as `status` and the metrics spell it.

PUT_BACK = "put-back"  # What an operator renames a folder that was set aside to.


class _NodeQuery(Struct, frozen=True, tag=True):
    pass


class Inspect(_NodeQuery, frozen=True):
    """Answered with a `NodeReport`, of one layout's copies or of all."""

    layout: int | None = None
    revision: int = 0  # Of the asker's map, which a node that is behind waits a moment for.


class IndexReport(Struct, frozen=True):
    """A primary's work for one index."""

    index: int
    rows_built: int
    pending: int  # Updates not yet in the index,
    lag_s: float  # and how long the oldest has waited.


class CopyReport(Struct, frozen=True, omit_defaults=True):
    partition: int
    state: CopyState
    rows: int  # While copying, as far as it has got.
    bytes: int
    counted: bool = True  # False while rows and bytes are estimates, as just after a split.
    serving: bool = False  # It is the primary, and takes reads and writes.
    reads_per_s: float = 0.0  # Decaying averages.
    stale_reads_per_s: float = 0.0  # Beside those.
    writes_per_s: float = 0.0
    indexes: tuple[IndexReport, ...] = ()
    problem: str = ""
    disputed: tuple[str, ...] = ()  # From a primary: the nodes whose copies differ from its own.
    history_bytes: int = 0  # Beside `bytes`. An estimate just after a split.
    horizon: int = 0  # The earliest version that it can be read at.


class SetAside(Struct, frozen=True):
    """A folder in which a node keeps a data file that it gave up."""

    path: str
    size_bytes: int
    cause: str
    may_put_back: bool  # It has a data file, which has not been tried.

    def __str__(self) -> str:
        return f"{self.path} ({self.size_bytes / 1e6:,.1f} MB)"


class LongLock(Struct, frozen=True):
    """The rows of one partition that a transaction has kept locked for over a second."""

    partition: int
    rows: int
    age_s: float  # Since this primary took them, or took over.
    waiting: int  # Writes and transactions that wait for them now.
    home: int  # The partition whose decision they wait for, or 0 if it is gone.


class NodeReport(Struct, frozen=True):
    revision: int  # Of the map that the node holds.
    used_bytes: int  # Pages in use in the data file.
    free_bytes: int  # On the disk, and reusable within the data file.
    disk_bytes: int
    copies: list[CopyReport]
    cluster: Cluster | None = None  # As its map has it.
    scrubbed_s_ago: float | None = None  # Since it last finished a pass over its data.
    damage: str = ""  # The latest that it has found, if that was lately.
    set_aside: tuple[SetAside, ...] = ()
    history_bytes: int = 0  # Of all its copies.
    version: int = 0  # At or above its clock, and every stamp and ceiling that it knows of.
    stamp: int = 0  # The highest that it has given out or seen, which leaves ceilings out.
    commits: int = 0  # Of the transactions that it has coordinated since it started,
    conflicts: int = 0  # and those that ended in a conflict.
    locks: int = 0  # Rows that are locked in the partitions that it leads.
    long_locks: tuple[LongLock, ...] = ()  # The oldest few.
    file_bytes: int = 0  # The size of the data file.
    reclaimable_bytes: int = 0  # Its free pages, less those that writes are about to reuse.
    compacting: float | None = None  # The progress of a compaction that is running.
    feeds_waiting: int = 0
    feed_lag_s: float = 0.0
    disk: str = ""  # The same for nodes whose data files share a file system.
    free_bytes_min: int = 0  # With less free on it, the node would begin to delete history.


def copies_in(reports: Mapping[str, NodeReport]) -> dict[tuple[str, int], CopyReport]:
    """By storage id and partition."""
    return {(node, c.partition): c for node, report in reports.items() for c in report.copies}


class CheckCopy(_NodeQuery, frozen=True):
    """Scrub a copy now. Answered with a `CheckReport`.

    A copy that fails takes itself out of service. Raises `Unavailable` if there is none to read.
    """

    partition: int


class CheckNode(_NodeQuery, frozen=True):
    """Scrub what belongs to no one copy, such as local indexes. Answered with what was wrong."""


class CompareCopies(_NodeQuery, frozen=True):
    """For the primary. Answered with what is wrong with which copies, by storage id."""

    partition: int
    trust_primary: bool = False  # Where no majority says which copy is right.


class CheckReport(Struct, frozen=True):
    rows: int
    problem: str = ""
    stripes: tuple[bytes, ...] = ()  # The counter of each row that is a stripe.


class FindSplit(_NodeQuery, frozen=True):
    """Ask the primary for a boundary that halves a partition. Answered with a `SplitReport`."""

    partition: int
    by: Literal["size", "load"]


class SplitReport(Struct, frozen=True):
    boundary: bytes | None  # None if no boundary divides it evenly enough to help.


class SampleTraffic(_NodeQuery, frozen=True):
    """Answered with a list of `heat.Touch`, of one layout or of all."""

    layout: int | None = None
    within_s: float | None = None  # By default, all that the node remembers.


class ListSlow(_NodeQuery, frozen=True):
    """Answered with a list of `slow.Summary`, of the table with this id or of all."""

    table: int | None = None


class Weigh(_NodeQuery, frozen=True):
    """Answered with a `heat.Bulk`. A large partition is read a little further at each asking."""

    partition: int


class Recollect(_NodeQuery, frozen=True):
    """Answered with a `recovery.Recollection`."""


class Sift(_NodeQuery, frozen=True):
    """Read a copy in whatever state. Answered with its `recovery.Remains`."""

    partition: int
    drop: bool = False  # Delete the rows that fail their checksums.


class FindOrphans(_NodeQuery, frozen=True):
    """Answered with whether the node holds rows outside every copy and range deletion: a bug."""


class Compaction(Struct, frozen=True):
    id: str
    progress: float = 0.0  # From 0 to 1.
    ended: bool = False
    problem: str = ""  # Why it has changed nothing.
    refused: bool = False  # It did not even begin.
    before_bytes: int = 0  # These three are known at its end.
    after_bytes: int = 0
    history_bytes: int = 0


class BeginCompaction(_NodeQuery, frozen=True):
    """Answered at once with a `Compaction`, which is the running one if there is any."""

    revision: int  # As for `Inspect`.
    reserved_bytes: dict[str, int]  # By disk: what the other nodes need to stay free there.


class FollowCompaction(_NodeQuery, frozen=True):
    """Answered with that `Compaction`, after a moment unless it has ended."""

    id: str


NodeQuery: TypeAlias = (
    Recollect
    | Sift
    | FindOrphans
    | SampleTraffic
    | ListSlow
    | Weigh
    | Inspect
    | CheckCopy
    | CheckNode
    | CompareCopies
    | FindSplit
    | BeginCompaction
    | FollowCompaction
)
