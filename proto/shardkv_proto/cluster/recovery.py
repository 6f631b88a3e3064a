"""What is said in a recovery: of lost metadata, or of a partition with no in-sync copy left."""

from msgspec import Struct, field

from shardkv_proto.records import StorageId
from shardkv_proto.reports.queries import CopyState


class CopyStatus(Struct, frozen=True):
    """How far a node's copy of a partition has got."""

    state: CopyState
    promised: int  # The highest epoch that it has heard of.
    leading: bool  # It is the primary of that epoch, and may be taking writes even now.
    last_epoch: int  # Of the last entry in its log.
    last_index: int


class Recollection(Struct, frozen=True):
    """All that a node knows of its cluster."""

    node: StorageId
    in_touch: bool  # A router that has the metadata is sending it the map.
    revision: int
    records: dict[str, bytes]
    copies: dict[int, CopyStatus]
    deleting_id: int  # The highest id of a table or index that it is still deleting.


class Remains(Struct, frozen=True):
    """What trusting a copy would keep."""

    status: CopyStatus = field(name="holding")  # As `recover --json` prints it.
    version: int  # The highest row version that it knows of.
    rows: int
    damaged_rows: int


class Candidate(Struct, frozen=True):
    node: str
    state: str  # Of the copy, or of the node if that does not answer.
    in_sync: bool
    remains: Remains | None


class Candidates(Struct, frozen=True):
    table: str
    partition: int
    copies: list[Candidate]  # The furthest first.
    global_indexes: list[str]
    put_back: str = ""  # How to get at rows in data files that were set aside, if there are any.


class Trusted(Struct, frozen=True):
    partition: int  # The one that has taken the lost one's place.
    dropped_rows: int
    warnings: list[str]
