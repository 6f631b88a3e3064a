"""What a node tells the controller. The controller answers only by changing the map.

Each request quotes the version of the partition's record that it was decided on. The controller
ignores it at any other version, and the node repeats it until it sees a higher one.
"""

from typing import Literal, TypeAlias

from msgspec import Struct

from shardkv_proto.records import Node, StorageId

HEARTBEAT_INTERVAL_S = 0.5
NODE_SILENCE_MAX_S = 3.0
DELAYS_WINDOW_S = 10.0
RETIRED = "has been retired; start the node on an empty one"


class _ControlRequest(Struct, frozen=True, tag=True):
    partition: int
    version: int


class Propose(_ControlRequest, frozen=True):
    """The primary asks for another in-sync set, with at most one new member.

    Until the version rises it waits for the members of both sets, so the controller raises the
    version even when it refuses.
    """

    in_sync: tuple[StorageId, ...]


class Resign(_ControlRequest, frozen=True):
    """The appointed primary cannot lead under this epoch.

    - restarted: it may have led under this epoch. Any member may have the next, itself included.
    - incomplete: its copy is old, damaged or partial. Another member must lead, if one is up.
    - isolated: too many of its followers are silent. Another member should lead, if one is up.

    With the last two it also leaves the in-sync set, if the quorum allows.
    """

    reason: Literal["restarted", "incomplete", "isolated"]


class Sealed(_ControlRequest, frozen=True):
    """The primary has stopped serving, and every in-sync copy has its whole log, to this entry."""

    index: int
    epoch: int


class Built(_ControlRequest, frozen=True):
    """The builds that have ended in this partition, by index id, each with its problem or none.

    It rests on committed entries alone, so unlike the others it holds at any version.
    """

    indexes: dict[int, str]


class Copied(_ControlRequest, frozen=True):
    """The shadow table has had every row of this partition, or cannot take one.

    With a seal it also has every write, and no primary can commit another under that seal. Like
    `Built`, it holds at any version.
    """

    shadow: int  # Its layout.
    problem: str = ""
    seal: int = 0
    row_version: int = 0  # The highest given out, or promised by a ceiling.
    request_ms: int = 0  # No request id that was logged here is from a later time.
    primary: StorageId = ""  # Which has all their outcomes on disk.


class Drained(_ControlRequest, frozen=True):
    """The partition's table is being dropped, and all of its commit records are delivered.

    No primary logs another after that, so it holds at any version.
    """


ControlRequest: TypeAlias = Propose | Resign | Sealed | Built | Copied | Drained


class Heartbeat(Struct, frozen=True):
    cluster: str
    node: Node  # As it would have itself recorded: up, stopping or faulty.
    requests: tuple[ControlRequest, ...] = ()
    delays: dict[StorageId, float] = {}  # Who kept its writes waiting, for how much of the window.
    # By the layout of a table that is being dropped: the partitions led here that hold no lock
    # whose home is there. They never will again.
    unlocked: dict[int, list[int]] = {}
