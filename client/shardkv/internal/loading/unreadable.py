"""Columns are converted many rows at a time, but a bad value must spoil only its own row."""

from typing import Any

from shardkv_proto.errors import InvalidRequest


class Unreadable(Exception):
    """Stands in a row for a value that no row can hold."""

    def __init__(self, shown: object, reason: str) -> None:
        super().__init__(reason)
        self.shown = str(shown)


def check_readable(row: dict[str, Any]) -> dict[str, Any]:
    if Unreadable in map(type, row.values()):
        name = next(name for name, value in row.items() if type(value) is Unreadable)
        raise InvalidRequest(f"column {name!r}: {row[name]}")
    return row
