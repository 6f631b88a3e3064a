"""Asking the rows whether a filter can mean what was typed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import compile_where, encode_where
from shardkv_proto.expressions.tree import And, Condition

Row: TypeAlias = Mapping[str, Any]
Read: TypeAlias = Callable[..., Iterable[Row]]  # A scan or a query, given `where` and `limit`.

ANY_ROW = And(())


@dataclass(frozen=True)
class Check:
    """Unless some row meets `proof`, a row that meets `doubt` shows the filter to be a mistake.

    With no `doubt`, it is a mistake even if there are no rows.
    """

    doubt: Condition | None
    proof: Condition
    explain: Callable[[Row], str]  # Given the row that met `doubt`.

    def run(self, read: Read) -> None:
        """The first row that has the field nearly always settles it."""
        row: Row | None = {}
        if self.doubt is not None:
            row = _first(read, self.doubt | self.proof)
        if row is not None and not holds(self.proof, row) and _first(read, self.proof) is None:
            raise InvalidRequest(self.explain(row))

    @property
    def guard(self) -> Condition:
        """What a row must meet, if it is the only one."""
        return self.proof if self.doubt is None else ~self.doubt | self.proof


@dataclass(frozen=True)
class Filter:
    conditions: tuple[Condition, ...] = ()  # All must hold.
    checks: tuple[Check, ...] = ()
    deletion_checks: tuple[Check, ...] = ()  # Against a slip that would spare no row.

    def check(self, read: Read, *, deletes: bool = False) -> None:
        for check in self.checks + (self.deletion_checks if deletes else ()):
            check.run(read)

    @property
    def guarded(self) -> list[Condition]:
        """For a write, which checks the very row that it would change."""
        return [*self.conditions, *dict.fromkeys(check.guard for check in self.checks)]

    def check_row(self, row: Row) -> None:
        """Raises if it was a check that failed a write, and not the filter."""
        for check in self.checks:
            if not holds(check.guard, row):
                raise InvalidRequest(check.explain(row))


def holds(condition: Condition, row: Row) -> bool:
    test = compile_where(encode_where(condition))
    return test is None or test(row)


def _first(read: Read, condition: Condition) -> Row | None:
    return next(iter(read(where=condition, limit=1)), None)
