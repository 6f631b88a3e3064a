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
    import sqlite3  # Here, so that `import shardkv` does not load it.

    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as store:
            store.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            # Or a forked child, as it exits, would roll back the file that its parent still uses.
            store.execute("PRAGMA journal_mode = OFF")
            store.execute(definition)
            yield store
    except sqlite3.OperationalError as error:
        raise Error(f"cannot keep the checked rows in the temporary directory: {error}") from None
