"""The keys of the data file. It is one ordered space, so one transaction covers everything."""

COPIES = b"c"  # + partition id: the state of a copy.
MAP = b"m"  # + record key: the node's copy of the map.
MAP_REVISION = b"n:revision"
RESULTS_FLOOR = b"n:floor"
RESULTS = b"q"  # + request id: the outcomes of its writes.
ROWS = b"r"  # + layout + position: a stored row.
SWEEPS = b"s"  # + first key: the end of an interval that is being deleted.

ROW_PREFIX_BYTES = len(ROWS) + 4


def rows_prefix(layout: int) -> bytes:
    return ROWS + layout.to_bytes(4)


def copy_key(partition: int) -> bytes:
    return COPIES + partition.to_bytes(8)


def section(prefix: bytes) -> tuple[bytes, bytes]:
    """The interval of all keys under one of the one-byte prefixes above."""
    return prefix, bytes([prefix[0] + 1])
