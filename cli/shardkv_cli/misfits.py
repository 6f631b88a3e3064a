"""Finding every row that stands in the way of a new key."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from shardkv_cli.scratch import scratch_database
from shardkv_proto.encoding.keys import KeyValue
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest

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
    """First the rows that have no new key, and then those that share one, side by side."""
    with scratch_database("CREATE TABLE places (old, new)") as store:
        for row in rows:
            key = tuple(old.key_of(row))
            try:
                place = new.position(new.key_of(row))
            except InvalidRequest as error:
                yield Misfit(key, None, str(error))
            else:
                store.execute("INSERT INTO places VALUES (?, ?)", (old.position(key), place))
        for position, place, sharers in store.execute(_SHARING):
            yield Misfit(old.decode(position), new.decode(place), f"{sharers:,} rows share the key")
