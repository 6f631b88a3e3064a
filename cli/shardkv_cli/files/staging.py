"""Checking a whole file before any of it is written.

The checked rows wait in a temporary database, which finds repeated keys in bounded memory. What is
written is then what was checked, even if the file changes meanwhile.
"""

import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from shardkv_cli.files.readers import Ambiguous, Reader
from shardkv_cli.files.source import Source
from shardkv_cli.scratch import scratch_database
from shardkv_cli.values import describe_key
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.rows import EncodedRow, decode_fields, encode_row
from shardkv_proto.schema import Schema

_REASONS_MAX = 10


@dataclass
class Staged:
    encoded: Iterator[EncodedRow]
    count: int = 0
    replaced: int = 0  # By a later row with the same key.
    skipped: int = 0
    reasons: list[str] = field(default_factory=list)  # Why the first few were skipped.

    @property
    def rows(self) -> Iterator[dict[str, Any]]:
        return (decode_fields(row.body) for row in self.encoded)


@contextmanager
def stage(
    source: Source,
    reader: Reader,
    schema: Schema,
    *,
    checks: Sequence[Callable[[Mapping[str, Any]], object]] = (),
    keep_last: bool = False,
    set_aside: IO[str] | None = None,
) -> Iterator[Staged]:
    """Raises for the first bad row, unless there is a file in which to set such rows aside.

    Each of the `checks` raises InvalidRequest for a row that the table would refuse.
    """
    with scratch_database("CREATE TABLE rows (position UNIQUE, place, body)") as store:
        staged = Staged(_stored(store))
        with closing(reader.records("checking")) as records:
            for place, record in records:
                try:
                    position, body = encode_row(schema, row := reader.row(record))
                    for check in checks:
                        check(row)
                except Ambiguous as error:
                    raise source.problem(place, error) from None
                except InvalidRequest as error:
                    if set_aside is None:
                        hint = "--skip-bad FILE sets bad rows aside"
                        raise source.problem(place, f"{error} ({hint})") from None
                    set_aside.write("" if staged.skipped else reader.heading)
                    set_aside.write(reader.text(record))
                    staged.skipped += 1
                    if staged.skipped <= _REASONS_MAX:
                        staged.reasons.append(f"{place}: {error}")
                    continue
                if not (earlier := _add(store, position, place, body)):
                    staged.count += 1
                elif keep_last:
                    staged.replaced += 1
                else:
                    raise source.problem(place, _repeated(schema, position, earlier))
        yield staged


def _add(store: sqlite3.Connection, position: bytes, place: str, body: bytes) -> str | None:
    """Returns the place of the row that this one replaced, if any."""
    try:
        store.execute("INSERT INTO rows VALUES (?, ?, ?)", (position, place, body))
    except sqlite3.IntegrityError:
        (earlier,) = store.execute("SELECT place FROM rows WHERE position = ?", [position])
        store.execute("REPLACE INTO rows VALUES (?, ?, ?)", (position, place, body))
        return str(earlier[0])
    return None


def _repeated(schema: Schema, position: bytes, earlier: str) -> str:
    return (
        f"the key ({describe_key(schema.decode(position))}) is on {earlier} too, and one row "
        "would replace the other; give --on-duplicate last to keep the later one"
    )


def _stored(store: sqlite3.Connection) -> Iterator[EncodedRow]:
    yield from map(
        EncodedRow._make, store.execute("SELECT position, body FROM rows ORDER BY rowid")
    )
