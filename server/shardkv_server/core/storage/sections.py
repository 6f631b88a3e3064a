"""The keys of the data file. It is one ordered space, so one transaction covers everything."""

from shardkv_proto.keys import after_prefix

TALLIES = b"#"  # + first key: the running sums of a segment of all that follows.
COPIES = b"c"  # + partition id: the state of a copy.
ENTRIES = b"e"  # + local index + entry: the position of its row.
MAP = b"m"  # + record key: the node's copy of the map.
MAP_REVISION = b"n:revision"
CHECKPOINTS = b"n:checkpoints"  # How many the file has had.
CLOCK = b"n:clock"
GENERATION = b"n:generation"  # How often the controller has let the node start.
RESULTS_FLOOR = b"n:floor"
RESULTS_GAPS = b"n:gaps"  # Some are lost, and the floor has yet to rise above them.
SCHEDULE_GAPS = b"n:slots"  # Some are lost, and have yet to be derived again.
NOTES = b"o"  # + layout + position: a row's outbox, or the tombstone of a global index's entry.
RESULTS = b"q"  # + request id: the outcomes of its writes.
ROWS = b"r"  # + layout + position: a stored row.
SWEEPS = b"s"  # + first key: the end of an interval that is being deleted.
WATERMARKS = b"w"  # + global index: how far it has caught up.
SCHEDULE = b"x"  # + layout + expiry + position: nothing.

FIRST, END = b"a", b"z"
OWN = (COPIES, MAP, b"n", SWEEPS, WATERMARKS)  # What the node knows of itself.

ROW_PREFIX_BYTES = len(ROWS) + 4  # Entries and notes have prefixes as long.


def rows_prefix(layout: int) -> bytes:
    return ROWS + layout.to_bytes(4)


def notes_prefix(layout: int) -> bytes:
    return NOTES + layout.to_bytes(4)


def entries_prefix(index: int) -> bytes:
    return ENTRIES + index.to_bytes(4)


def notes_beside(start: bytes, end: bytes) -> tuple[bytes, bytes]:
    """The interval of the notes that belong to an interval of one layout's rows."""
    return NOTES + start[len(ROWS) :], NOTES + end[len(ROWS) :]


def slots_beside(rows_prefix: bytes) -> bytes:
    return SCHEDULE + rows_prefix[len(ROWS) :]


def copy_key(partition: int) -> bytes:
    return COPIES + partition.to_bytes(8)


def section(prefix: bytes) -> tuple[bytes, bytes]:
    """The interval of all keys that start with a prefix."""
    return prefix, after_prefix(prefix)
