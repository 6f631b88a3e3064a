"""One row, used by one caller at a time. Its content is a single integer.

Versions only grow, across deletes too, but by any amount. So after a write whose answer was lost,
the model knows only a lower bound for the version, until some later answer reveals it.
"""

from typing import NamedTuple, TypeAlias, assert_never

from msgspec import Struct

from shardkv_deploy.chaos.linearizability import Operation
from shardkv_proto.operations import ABSENT, UNCONDITIONAL


class _Value(Struct, frozen=True, tag=True):
    pass


class Get(_Value, frozen=True):
    """Gives Found or Missing."""


class Put(_Value, frozen=True):
    """Gives Done or Refused. `if_version` may be ABSENT."""

    value: int
    if_version: int = UNCONDITIONAL


class Delete(_Value, frozen=True):
    """Gives Done or Refused."""

    if_version: int = UNCONDITIONAL


class Add(_Value, frozen=True):
    """Gives Found, with the row afterwards, or Missing."""

    amount: int
    upsert: bool = False


class Found(_Value, frozen=True):
    value: int
    version: int


class Missing(_Value, frozen=True):
    pass


class Done(_Value, frozen=True):
    version: int | None = None  # A delete's is not checked.


class Refused(_Value, frozen=True):
    """The condition did not hold."""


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
        match call:
            case Get() if isinstance(result, Found):
                return _at_version(state, result.version) if state.value == result.value else None
            case Get():
                return state if state.value is None and isinstance(result, Missing) else None
            case Put() | Delete() if isinstance(result, Refused):
                return state if _may_fail(state, call.if_version) else None
            case Put() | Delete():
                before = _at_version(state, call.if_version)
                if before is None or not isinstance(result, Done | None):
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


def _at_version(row: Row, version: int) -> Row | None:
    """The row, given that it meets this condition, or None if it cannot."""
    if version == UNCONDITIONAL:
        return row
    if row.value is None:
        return row if version == ABSENT else None
    possible = version > row.version if row.newer else version == row.version
    return Row(row.value, version) if possible else None


def _may_fail(row: Row, version: int) -> bool:
    return version != UNCONDITIONAL and (row.newer or _at_version(row, version) is None)


def _written(row: Row, value: int, version: int | None) -> Row | None:
    if version is None:
        return Row(value, row.version, newer=True)
    return Row(value, version) if version > row.version else None
