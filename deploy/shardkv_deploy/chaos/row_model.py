"""One row, used by one caller at a time. Its content is a single integer.

Versions only grow, across deletes too, but by any amount. So after a write whose answer was lost,
the model knows only a lower bound for the version, until some later answer reveals it.
"""

from typing import Literal, NamedTuple, TypeAlias, assert_never

from msgspec import Struct

from shardkv_deploy.chaos.linearizability import Operation
from shardkv_proto.operations import ABSENT, UNCONDITIONAL

# A condition on the row's value. Only "!=" holds where there is no row.
Where: TypeAlias = tuple[Literal["=", "!=", ">="], int]


class _Value(Struct, frozen=True, tag=True, repr_omit_defaults=True):
    pass


class Get(_Value, frozen=True):
    """Gives Found or Missing."""


class Put(_Value, frozen=True):
    """Gives Done or Refused. `if_version` may be ABSENT."""

    value: int
    if_version: int = UNCONDITIONAL
    where: Where | None = None
    return_old: bool = False


class Delete(_Value, frozen=True):
    """Gives Done or Refused."""

    if_version: int = UNCONDITIONAL
    where: Where | None = None
    return_old: bool = False


class Add(_Value, frozen=True):
    """Gives Found, with the row afterwards, or Missing or Refused."""

    amount: int
    upsert: bool = False
    where: Where | None = None


class Found(_Value, frozen=True):
    value: int
    version: int


class Missing(_Value, frozen=True):
    pass


class Done(_Value, frozen=True):
    version: int | None = None  # A delete's is not checked.
    old: Found | Missing | None = None  # With `return_old`.


class Refused(_Value, frozen=True):
    """The condition did not hold of this row."""

    row: Found | Missing


Call: TypeAlias = Get | Put | Delete | Add
Result: TypeAlias = Found | Missing | Done | Refused
RowOperation: TypeAlias = Operation[Call, Result]


class Row(NamedTuple):
    value: int | None  # None while there is no row.
    version: int  # The last one known.
    newer: bool = False  # The row's version is some higher one.


class RowModel:
    initial = Row(None, 0)

    def only_reads(self, operation: RowOperation) -> bool:
        return isinstance(operation.call, Get) or isinstance(operation.result, Missing | Refused)

    def step(self, state: Row, operation: RowOperation) -> Row | None:
        call, result = operation.call, operation.result
        if isinstance(call, Get):
            return _seen(state, result)
        if isinstance(result, Refused):
            seen = _seen(state, result.row)
            return seen if seen and not _meeting(seen, call) else None
        if (before := _meeting(state, call)) is None:
            return None
        match call:
            case Put() | Delete():
                if not isinstance(result, Done | None):
                    return None
                if result and call.return_old and not (before := _seen(before, result.old)):
                    return None
                if isinstance(call, Delete):
                    return Row(None, before.version)
                return _written(before, call.value, result.version if result else None)
            case Add() if state.value is None and not call.upsert:
                return state if isinstance(result, Missing) else None
            case Add():
                value = (state.value or 0) + call.amount
                if result is None:
                    return _written(state, value, None)
                if isinstance(result, Found) and result.value == value:
                    return _written(state, value, result.version)
                return None
            case _:
                assert_never(call)


def _seen(row: Row, sight: Result | None) -> Row | None:
    """The row, given that a caller was shown this, or None if it cannot have been."""
    if isinstance(sight, Found):
        return _at_version(row, sight.version) if row.value == sight.value else None
    return row if row.value is None and isinstance(sight, Missing) else None


def _meeting(row: Row, call: Put | Delete | Add) -> Row | None:
    """The row, given that it meets the conditions of a write, or None if it cannot."""
    match call.where:
        case ("=", value) if row.value != value:
            return None
        case ("!=", value) if row.value == value:
            return None
        case (">=", value) if row.value is None or row.value < value:
            return None
    return row if isinstance(call, Add) else _at_version(row, call.if_version)


def _at_version(row: Row, version: int) -> Row | None:
    """The row, given that it is at this version, or None if it cannot."""
    if version == UNCONDITIONAL:
        return row
    if row.value is None:
        return row if version == ABSENT else None
    possible = version > row.version if row.newer else version == row.version
    return Row(row.value, version) if possible else None


def _written(row: Row, value: int, version: int | None) -> Row | None:
    if version is None:
        return Row(value, row.version, newer=True)
    return Row(value, version) if version > row.version else None
