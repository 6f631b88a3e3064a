"""The checked rows of a load, which wait on disk until the last has been checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, get_args

from shardkv.internal import forks
from shardkv.internal.loading.counters import check_counter
from shardkv.internal.loading.expiry import FIELD, NEVER, expiry_in, own_fields
from shardkv.internal.scratch import scratch_database
from shardkv.values import OnDuplicate
from shardkv_proto.encoding.expiry import Expiry, expiry_of_write
from shardkv_proto.encoding.indexes import check_row
from shardkv_proto.encoding.rows import EncodedRow, decode_fields, encode_row
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.shell import plain
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Table

if TYPE_CHECKING:
    import sqlite3

Check: TypeAlias = Callable[[Mapping[str, Any]], object]  # Raises InvalidRequest for a bad row.

_REASONS_MAX = 10


class RepeatedKey(InvalidRequest):
    """Two rows have one key. Neither is at fault alone."""


def stage_options(table: Table, ttl: Expiry | None, on_duplicate: OnDuplicate) -> dict[str, Any]:
    """The options of `open_stage` for a table. A mistake in these is refused before any row."""
    expiry_of_write(ttl)
    if on_duplicate not in get_args(OnDuplicate):
        raise InvalidRequest(f'on_duplicate is "refuse" or "last", not {on_duplicate!r}')
    if table.counters and ttl not in (None, NEVER):
        raise InvalidRequest(f"{table.name!r} is a counter table, whose rows do not expire")
    checks: list[Check] = [partial(check_row, table.live_indexes)] if table.live_indexes else []
    return {
        "checks": [partial(check_counter, table)] if table.counters else checks,
        "ttl": ttl,
        "can_expire": not table.counters,
        "keep_last": on_duplicate == "last",
    }


class Stage:
    def __init__(
        self,
        store: sqlite3.Connection,
        schema: Schema,
        *,
        checks: Sequence[Check] = (),
        ttl: Expiry | None = None,
        can_expire: bool = True,
        keep_last: bool = False,
    ) -> None:
        self.count = 0  # Of the rows to write.
        self.replaced = 0  # By a later row with the same key.
        self.expired = 0  # These are left out, so that they replace no row that lives.
        self.skipped = 0
        self.reasons: list[str] = []  # Why the first few were skipped.
        self._store = store
        self._schema = schema
        self._checks = checks
        self._ttl = ttl  # For every row, in place of its own.
        self._can_expire = can_expire
        self._keep_last = keep_last
        self._began = datetime.now(UTC)
        self._check_process = forks.guard()  # A child shares the file, and even a read may write.

    def add(self, place: str, row: Mapping[str, Any], expiry: datetime | str | None = None) -> None:
        """Raises InvalidRequest for a bad row, and is then as it was. `place` is like "row 7"."""
        position, body = encode_row(self._schema, row)
        self._check_process()
        if self._checks:
            row = decode_fields(body)  # As a node will see it, with no tuple or numpy scalar.
        for check in self._checks:
            check(row)
        is_live = True
        if isinstance(expiry, datetime):
            if not self._can_expire:
                raise InvalidRequest(f"it has {FIELD}, but counters do not expire")
            is_live, expiry = expiry > self._began, expiry.isoformat()
        entry = (position, place, body, expiry, is_live)
        try:
            self._store.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", entry)
        except self._store.IntegrityError:
            self._count_repeat(position)
            self._store.execute("REPLACE INTO rows VALUES (?, ?, ?, ?, ?)", entry)
        self.count += is_live
        self.expired += not is_live

    def split_expiry(self, row: dict[str, Any]) -> tuple[dict[str, Any], datetime | str | None]:
        """For `add`, the fields and the expiry of a row from a file or a frame."""
        return own_fields(row), expiry_in(row) if self._ttl is None else None

    def skip(self, place: str, reason: InvalidRequest) -> None:
        self.skipped += 1
        if self.skipped <= _REASONS_MAX:
            self.reasons.append(f"{place}: {reason}")

    @property
    def rows(self) -> Iterator[dict[str, Any]]:
        return (decode_fields(row.body) for row in self)

    def __iter__(self) -> Iterator[EncodedRow]:
        self._check_process()
        query = "SELECT position, body, expiry FROM rows WHERE is_live ORDER BY rowid"
        for position, body, expiry in self._store.execute(query):
            is_time = expiry not in (None, NEVER)
            yield EncodedRow(position, body, datetime.fromisoformat(expiry) if is_time else expiry)

    def _count_repeat(self, position: bytes) -> None:
        query = "SELECT place, is_live FROM rows WHERE position = ?"
        ((earlier, was_live),) = self._store.execute(query, [position])
        if not self._keep_last:
            key = ", ".join(str(plain(value)) for value in self._schema.decode(position))
            raise RepeatedKey(
                f"the key ({key}) is on {earlier} too, and one row would replace the other"
            ) from None
        self.replaced += 1
        self.count -= was_live
        self.expired -= not was_live


@contextmanager
def open_stage(schema: Schema, **options: Any) -> Iterator[Stage]:
    definition = "CREATE TABLE rows (position UNIQUE, place, body, expiry, is_live)"
    with scratch_database(definition) as store:
        yield Stage(store, schema, **options)
