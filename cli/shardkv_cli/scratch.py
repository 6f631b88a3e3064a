"""A temporary database, to compare any number of rows in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from shardkv_proto.errors import Error

if TYPE_CHECKING:
    import sqlite3

_CACHE_KIB = 32 << 10


@contextmanager
def scratch_database(definition: str) -> Iterator[sqlite3.Connection]:
    import sqlite3  # Here, so that other commands do not load it.

    try:
        with closing(sqlite3.connect("")) as store:
            store.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            store.execute("PRAGMA journal_mode = OFF")
            store.execute(definition)
            yield store
    except sqlite3.OperationalError as error:
        raise Error(f"cannot keep the keys in the temporary directory: {error}") from None
