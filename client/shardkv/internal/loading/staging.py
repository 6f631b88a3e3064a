"""The checked rows of a load, which wait on disk until the last has been checked.

They leave sorted. That brings repeated keys together, and a node writes neighbours to the same
pages of its data file, where rows in any other order would each rewrite a page. Hashed positions
leave as four ascending streams, interleaved, so that several partitions have work at once. There
are no more, since a partition stores a batch as one run only if no second stream falls into it, and
even a lone node's table has four partitions by default.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias, get_args

from shardkv.internal import forks
from shardkv.internal.loading.counters import check_counter
from shardkv.internal.loading.expiry import FIELD, NEVER, expiry_in, own_fields
from shardkv.internal.loading.sorting import Record, Sorter, open_sorter
from shardkv.values import OnDuplicate
from shardkv_proto.encoding.expiry import Expiry, expiry_of_write
from shardkv_proto.encoding.indexes import Index, check_row
from shardkv_proto.encoding.rows import EncodedRow, decode_fields, encode_row
from shardkv_proto.encoding.schema import HASH_BYTES, Schema
from shardkv_proto.encoding.shell import plain
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.records import Table

Check: TypeAlias = Callable[[Mapping[str, Any]], object]  # Raises InvalidRequest for a bad row.
_Group: TypeAlias = tuple[Record, Record | None, Record]  # The first, any second, and the last.
_Repeat: TypeAlias = tuple[Record, Record]

_REASONS_MAX = 10
_INTERLEAVED = [bytes([first % 64]) for first in range(256)]
_NUMBER, _IS_LIVE = 1, 5  # Of a record: see `Stage.add`.


class RepeatedKey(InvalidRequest):
    """Two rows have one key. Neither is at fault alone."""

    def __init__(self, place: str, reason: str) -> None:
        super().__init__(reason)
        self.place = place  # Of the later one.


class RepeatedValue(RepeatedKey):
    """Two rows have one value of a unique index."""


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
        "unique": [index for index in table.live_indexes if index.unique],
    }


class Stage:
    """`add` the rows, take the steps of `finish`, and then count and read them."""

    def __init__(
        self,
        sorter: Sorter,
        schema: Schema,
        *,
        checks: Sequence[Check] = (),
        ttl: Expiry | None = None,
        can_expire: bool = True,
        keep_last: bool = False,
        unique: Sequence[Index] = (),
    ) -> None:
        self.count = 0  # Of the rows to write.
        self.replaced = 0  # By a later row with the same key.
        self.expired = 0  # These are left out, so that they replace no row that lives.
        self.skipped = 0
        self.reasons: list[str] = []  # Why the first few were skipped.
        self._sorter = sorter
        self._added = 0
        self._is_hashed = bool(schema.hashed)
        self._schema = schema
        self._checks = checks
        self._ttl = ttl  # For every row, in place of its own.
        self._can_expire = can_expire
        self._keep_last = keep_last
        self._unique = unique
        self._began = datetime.now(UTC)
        self._check_process = forks.guard()  # A child shares the file.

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
        self._added += 1
        order = _INTERLEAVED[position[0]] + position[1:HASH_BYTES] if self._is_hashed else b""
        self._sorter.add((order + position, self._added, position, place, expiry, is_live, body))

    def finish(self) -> Iterator[None]:
        """The steps that sort and count the rows. Raises `RepeatedKey`, for the earliest repeat."""
        yield from self._sorter.finish()
        repeat: _Repeat | None = None
        for first, second, last in self._by_key():
            repeat = _earlier(repeat, first, second)
            self.count += last[_IS_LIVE]
            self.expired += not last[_IS_LIVE]
            yield
        self.replaced = self._added - self.count - self.expired
        if repeat and not self._keep_last:
            (_, _, position, earlier, *_), (_, _, _, later, *_) = repeat
            key = ", ".join(str(plain(value)) for value in self._schema.decode(position))
            reason = f"the key ({key}) is on {earlier} too, and one row would replace the other"
            raise RepeatedKey(later, reason)
        for index in self._unique:
            yield from self._check_unique(index)

    def _check_unique(self, index: Index) -> Iterator[None]:
        """The nodes would refuse one of the two, but only once other rows were written."""
        with open_sorter() as entries:
            for _, _, (_, number, position, place, _, is_live, body) in self._by_key():
                for entry in index.entries(position, decode_fields(body)) if is_live else ():
                    entries.add((entry, number, place, b""))
                yield
            yield from entries.finish()
            repeat: _Repeat | None = None
            for first, second, _ in _grouped(entries):
                repeat = _earlier(repeat, first, second)
                yield
        if repeat:
            (_, _, earlier, _), (_, _, later, _) = repeat
            reason = f"{earlier} has the same {index.subject}, and index {index.name!r} is unique"
            raise RepeatedValue(later, reason)

    def split_expiry(self, row: dict[str, Any]) -> tuple[dict[str, Any], datetime | str | None]:
        """For `add`, the fields and the expiry of a row from a file or a frame."""
        return own_fields(row), expiry_in(row) if self._ttl is None else None

    def skip(self, place: str, reason: InvalidRequest) -> None:
        self.skipped += 1
        if self.skipped <= _REASONS_MAX:
            self.reasons.append(f"{place}: {reason}")

    @property
    def rows(self) -> list[dict[str, Any]]:
        """All in memory, in the order in which they were added."""
        kept = sorted((last for *_, last in self._by_key()), key=itemgetter(_NUMBER))
        return [decode_fields(body) for *_, is_live, body in kept if is_live]

    def __iter__(self) -> Iterator[EncodedRow]:
        for _, _, (_, _, position, _, expiry, is_live, body) in self._by_key():
            if is_live:
                ttl = expiry if expiry in (None, NEVER) else datetime.fromisoformat(expiry)
                yield EncodedRow(position, body, ttl)

    def _by_key(self) -> Iterator[_Group]:
        self._check_process()
        return _grouped(self._sorter)


def _grouped(sorter: Sorter) -> Iterator[_Group]:
    """By the first item of a record, which is a row's key or its entry in an index."""
    records = iter(sorter)
    following = next(records, None)
    while following:
        first, second, last = following, None, following
        while (following := next(records, None)) and following[0] == first[0]:
            second, last = second or following, following
        yield first, second, last


def _earlier(repeat: _Repeat | None, first: Record, second: Record | None) -> _Repeat | None:
    """Of a repeat and a group's, the one that a reader of the rows would meet first."""
    if second and not (repeat and repeat[1][_NUMBER] < second[_NUMBER]):
        return first, second
    return repeat


@contextmanager
def open_stage(schema: Schema, **options: Any) -> Iterator[Stage]:
    with open_sorter() as sorter:
        yield Stage(sorter, schema, **options)
