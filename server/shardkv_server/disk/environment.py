"""How LMDB is opened, and the checksum that LMDB itself lacks."""

from pathlib import Path

import lmdb
from xxhash import xxh3_64_digest

CHECKSUM_BYTES = 8
_MAP_BYTES = 1 << 40  # Address space only: the file grows as it fills.


def open_environment(path: Path) -> lmdb.Environment:
    # The directory's own lock keeps other processes out. With `writemap`, a full disk would be
    # SIGBUS, not an error.
    return lmdb.open(
        str(path), map_size=_MAP_BYTES, mode=0o700, readahead=False, writemap=False, lib_version=0
    )


def used_bytes(environment: lmdb.Environment) -> int:
    stat = environment.stat()
    return (stat["branch_pages"] + stat["leaf_pages"] + stat["overflow_pages"]) * stat["psize"]


def with_checksum(key: bytes, value: bytes) -> bytes:
    return xxh3_64_digest(key + value) + value


def checked(key: bytes, record: bytes) -> bytes | None:
    """The value in a record, or None if it is damaged."""
    value = record[CHECKSUM_BYTES:]
    return value if record.startswith(xxh3_64_digest(key + value)) else None
