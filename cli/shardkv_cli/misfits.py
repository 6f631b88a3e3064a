"""Finding every row that stands in the way of a new key."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from shardkv_proto.encoding.keys import KeyValue
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import Error, InvalidRequest

_CACHE_KIB = 32 << 10
_SHARING = """
    SELECT old, new, sharers FROM places
    JOIN (SELECT new, count(*) AS sharers FROM places GROUP BY new HAVING sharers > 1) USING (new)
    ORDER BY new, old
"""


class Misfit(NamedTuple):
    key: tuple[KeyValue, ...]
    new_key: tuple[KeyValue, ...] | None
    problem: str


def find_misfits(old: Schema, new: Schema, rows: Iterable[Mapping[str, Any]]) -> Iterator[Misfit]:
    """First the rows that have no new key, and then those that share one, side by side.

    The keys are compared in a temporary database, so that memory is bounded.
    """
    import sqlite3  # Here, so that other commands do not load it.

    try:
        with closing(sqlite3.connect("")) as store:
            store.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            store.execute("PRAGMA journal_mode = OFF")
            store.execute("CREATE TABLE places (old, new)")
            for row in rows:
                key = tuple(old.key_of(row))
                try:
                    place = new.position(new.key_of(row))
                except InvalidRequest as error:
                    yield Misfit(key, None, str(error))
                else:
                    store.execute("INSERT INTO places VALUES (?, ?)", (old.position(key), place))
            for position, place, sharers in store.execute(_SHARING):
                problem = f"{sharers:,} rows share the key"
                yield Misfit(old.decode(position), new.decode(place), problem)
    except sqlite3.OperationalError as error:
        raise Error(f"cannot keep the keys in the temporary directory: {error}") from None
