"""The keys of the data file. It is one ordered space, so one transaction covers everything.

A key's first byte names its section. To add a section, declare it here: its kind says all that
replication, scrubbing and range deletion need to know of it.
"""

from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from shardkv_proto.encoding.keys import after_prefix

KeyRange: TypeAlias = tuple[bytes, bytes]  # [start, end)

FIRST, END = b"a", b"z"
PREFIX_BYTES = 5  # A section's byte, and the id of a layout or an index.
VERSION_BYTES = 8


class Kind(Enum):
    # By layout and position. The log writes it, and it is copied and deleted with its partition.
    PARTITIONED = auto()
    # The log writes it, and a learner is sent its partition's part, but the node keeps it as one.
    SHARED = auto()
    # By layout, version and position. It is copied and deleted with its partition, by a walk.
    BY_VERSION = auto()
    # Each node works it out from its rows. It is never copied, and after damage is made again.
    DERIVED = auto()
    # What the node knows of itself. Nothing can make it again.
    OWN = auto()


class Section(NamedTuple):
    prefix: bytes
    kind: Kind
    is_digested: bool = False  # All copies have the same records at one commit index.

    @property
    def keys(self) -> KeyRange:
        return under(self.prefix)

    def of(self, id: int) -> bytes:
        """What the keys of one layout or index start with."""
        return self.prefix + id.to_bytes(PREFIX_BYTES - 1)

    def between(self, layout: int, start: bytes, end: bytes) -> KeyRange:
        return self.of(layout) + start, self.of(layout) + end


def under(prefix: bytes) -> KeyRange:
    return prefix, after_prefix(prefix)


def id_in(key: bytes) -> int:
    return int.from_bytes(key[1:PREFIX_BYTES])


def history_key(prefix: bytes, version: int, position: bytes = b"") -> bytes:
    return prefix + version.to_bytes(VERSION_BYTES) + position


def version_in_history(key: bytes) -> int:
    return int.from_bytes(key[PREFIX_BYTES : PREFIX_BYTES + VERSION_BYTES])


def position_in_history(key: bytes) -> bytes:
    return key[PREFIX_BYTES + VERSION_BYTES :]


# A stored row. A rekey backfills these, and follows their changes.
ROWS = Section(b"r", Kind.PARTITIONED, is_digested=True)
# What a row owes to other tables. A rekey waits until the shadow table's part is delivered.
OUTBOX = Section(b"o", Kind.PARTITIONED, is_digested=True)
# The version at which a delivered record was deleted. Each node drops them in its own time.
TOMBSTONES = Section(b"t", Kind.PARTITIONED)
# At an entry of a unique index: the claims in it that no row has yet borne out.
CLAIMS = Section(b"k", Kind.PARTITIONED, is_digested=True)
# What a transaction will make of a row, if it commits. A rekey waits until there are none.
LOCKS = Section(b"l", Kind.PARTITIONED, is_digested=True)
# The version at which a row was deleted, until the record of that is trimmed.
MARKERS = Section(b"d", Kind.PARTITIONED, is_digested=True)
# A record of a change. It sorts after the rows, since a learner must have those first.
HISTORY = Section(b"v", Kind.BY_VERSION)
# + request id: the outcomes of its writes. After a rekey they are asked for where they are.
IDEMPOTENCY = Section(b"q", Kind.SHARED)

ENTRIES = Section(b"e", Kind.DERIVED)  # + local index + entry: the position of its row.
SCHEDULE = Section(b"x", Kind.DERIVED)  # + layout + expiry + position: nothing.

COPIES = Section(b"c", Kind.OWN)  # + partition id: how far a copy has got.
MAP = Section(b"m", Kind.OWN)  # + record key: the node's copy of the map.
NODE = Section(b"n", Kind.OWN)  # The keys below.
DELETIONS = Section(b"s", Kind.OWN)  # + first key: the end of a range that is being deleted.
WATERMARKS = Section(b"w", Kind.OWN)  # + global index: how far it has caught up.

ALL = sorted(
    (each for each in list(globals().values()) if isinstance(each, Section)),
    key=lambda section: section.prefix,
)
PARTITIONED = [section for section in ALL if section.kind is Kind.PARTITIONED]
# The prefixes of those in which one partition's records lie among the others'.
INTERLEAVED = tuple(each.prefix for each in ALL if each.kind in (Kind.SHARED, Kind.BY_VERSION))
OWN = [section for section in ALL if section.kind is Kind.OWN]

TALLIES = b"#"  # + first key: the running sums of a segment of all the sections.

MAP_REVISION = b"n:revision"
CHECKPOINTS = b"n:checkpoints"  # How many the file has had.
CLOCK = b"n:clock"
GENERATION = b"n:generation"  # How often the controller has let the node start.
NO_GENERATION = (-1).to_bytes(8, signed=True)  # Of a data file that the node did not last have.
HORIZON = b"n:floor"  # Of idempotency records.
HORIZON_IS_DUE = b"n:gaps"  # Some are lost, and the horizon has yet to rise above them.
