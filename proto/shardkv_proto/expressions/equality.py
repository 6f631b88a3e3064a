"""Telling whether lists, mappings and sets are equal, and whether they have an element.

One condition can ask that a hundred times of a million values, while its node does nothing else.
So each value is spelled once, as bytes that are equal just when values are.
"""

import math
from decimal import Decimal
from typing import Any
from uuid import UUID

from msgspec.msgpack import encode

from shardkv_proto.encoding.decimals import as_printed
from shardkv_proto.encoding.rows import encode_value
from shardkv_proto.expressions.tree import Value

CONTAINERS = frozenset({list, dict, set})

_MARKS: dict[type, bytes] = {list: b"[", dict: b"{", set: b"<"}
_EMPTY = {kind: mark + b"0:" for kind, mark in _MARKS.items()}
_UNEQUAL = b""  # A NaN, or whatever holds one, equals nothing.
_SMALL_BYTES = 200  # Quicker to spell again than to remember, in a row with many.


class Spellings:
    """Remembers by identity, and holds each value so that no other can come to have its id."""

    def __init__(self) -> None:
        self._of_constants: dict[tuple[int, bool], tuple[Any, Any]] = {}
        self._of_row: dict[tuple[int, bool], tuple[Any, Any]] = {}

    @property
    def has_constants(self) -> bool:
        return bool(self._of_constants)

    def constant(self, value: Value) -> Any:
        """Decodes it, and spares every row the work of spelling it."""
        if type(decoded := value.decode()) in CONTAINERS:
            encode_value(decoded, "a value in the condition")  # Refuses what no row could hold.
            self._of_constants[id(decoded), False] = decoded, self.of(decoded)
            self._of_constants[id(decoded), True] = decoded, self.of_elements(decoded)
            self.forget_row()
        return decoded

    def forget_row(self) -> None:
        self._of_row.clear()

    def of(self, value: Any) -> bytes:
        """No spelling is the start of another, so they can be joined. Empty for a NaN."""
        if (kind := type(value)) not in CONTAINERS:
            return _scalar(value)
        if not value:
            return _EMPTY[kind]
        spelling: bytes | None = self._recall(value, False)
        if spelling is not None:
            return spelling
        parts = list(map(self.of, value.values() if kind is dict else value))
        if not all(parts):
            self._of_row[id(value), False] = value, _UNEQUAL
            return _UNEQUAL
        if kind is dict:
            parts = list(map(bytes.__add__, map(encode, value), parts))
        joined = b"".join(parts if kind is list else sorted(parts))
        spelling = b"%b%d:%b" % (_MARKS[kind], len(parts), joined)
        if len(spelling) > _SMALL_BYTES:
            self._of_row[id(value), False] = value, spelling
        return spelling

    def of_elements(self, value: Any) -> frozenset[bytes]:
        spellings: frozenset[bytes] | None = self._recall(value, True)
        if spellings is None:
            spellings = frozenset(filter(None, map(self.of, value)))
            self._of_row[id(value), True] = value, spellings
        return spellings

    def _recall(self, value: Any, elements: bool) -> Any:
        key = id(value), elements
        known = self._of_row.get(key) or self._of_constants.get(key)
        return known and known[1]


def _scalar(value: Any) -> bytes:
    if (kind := type(value)) is int:
        return b"#%d/1;" % value
    if kind is float and not math.isfinite(value):
        return b"#%f;" % value if value == value else _UNEQUAL
    if kind is float or kind is Decimal:
        return b"#%d/%d;" % as_printed(value).as_integer_ratio()
    # MessagePack tells the other types apart, but writes a uuid as text.
    return b"@" + value.bytes if kind is UUID else b"'" + encode(value)
