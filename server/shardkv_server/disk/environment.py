"""How the data file is opened, how damage shows, and the checksum that LMDB itself lacks."""

import errno
from pathlib import Path

import lmdb
from xxhash import xxh3_64_digest

from shardkv_proto.files.lmdbfile import open_file
from shardkv_server.core.storage.store import Damaged

CHECKSUM_BYTES = 8

# What LMDB makes of a damaged page. The rest of its errors are the disk's, or the caller's.
CORRUPTION = (
    lmdb.BadDbiError,
    lmdb.BadTxnError,
    lmdb.CorruptedError,
    lmdb.CursorFullError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.KeyExistsError,
    lmdb.NotFoundError,
    lmdb.PageFullError,
    lmdb.PageNotFoundError,
    lmdb.ProblemError,
    lmdb.VersionMismatchError,
)

# A bad sector, a file system's own checksum, and (on Linux) damage to its structure.
_BAD_READS = (errno.EIO, errno.EBADMSG, getattr(errno, "EUCLEAN", errno.EIO))


class Unreadable(Damaged):
    """Damage to the file itself, rather than to one record's bytes."""

    def __init__(self, cause: str, key: bytes = b"") -> None:
        super().__init__(key, cause)

    @classmethod
    def reported(cls, error: Exception, key: bytes = b"") -> "Unreadable":
        return cls(f"it has a damaged page ({error})", key)


def is_bad_read(error: OSError) -> bool:
    """Whether the bytes are lost, as opposed to forbidden, say."""
    return error.errno in _BAD_READS


def open_environment(path: Path, *, readonly: bool = False, sync: bool = True) -> lmdb.Environment:
    return open_file(path, subdir=True, readonly=readonly, sync=sync)


def used_bytes(environment: lmdb.Environment) -> int:
    stat = environment.stat()
    return (stat["branch_pages"] + stat["leaf_pages"] + stat["overflow_pages"]) * stat["psize"]


def with_checksum(key: bytes, value: bytes) -> bytes:
    return xxh3_64_digest(key + value) + value


def checked(key: bytes, record: bytes) -> bytes | None:
    """The value in a record, or None if it is damaged."""
    value = record[CHECKSUM_BYTES:]
    return value if record.startswith(xxh3_64_digest(key + value)) else None
