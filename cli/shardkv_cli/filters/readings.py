"""A value as it was typed, and what it would be as each type."""

import math
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from shardkv_cli.values import read_number
from shardkv_proto.encoding.decimals import as_printed
from shardkv_proto.encoding.text import parse_text
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import INT_MAX, INT_MIN

NUMBER_TYPES = ("int", "float", "decimal")
_QUOTED_TYPES = ("str", "bytes", "timestamp", "uuid")  # Those that JSON puts in quotes too.


@dataclass(frozen=True)
class Literal:
    text: str
    is_quoted: bool = False

    @cached_property
    def readings(self) -> dict[str, Any]:
        """By the type of stored value that each is for."""
        found = _parsed(self.text, *_QUOTED_TYPES)
        if not self.is_quoted:
            found |= _parsed(self.text, "bool") | _numbers(self.text)
            found |= {"null": None} if self.text == "null" else {}
        return found


def _parsed(text: str, *types: str) -> dict[str, Any]:
    found = {}
    for name in types:
        with suppress(InvalidRequest):
            found[name] = parse_text(name, text)
    return found


def _numbers(text: str) -> dict[str, Any]:
    """Never a rounded one. So 0.10000000000000001 is the float 0.1, but not the decimal 0.1."""
    found = _parsed(text, *NUMBER_TYPES)
    if "int" in found and INT_MIN <= found["int"] <= INT_MAX:
        return dict.fromkeys(NUMBER_TYPES, found["int"])
    exact, nearest = found.get("decimal"), found.get("float")
    if nearest is not None and not _is_print_of(nearest, text.strip()):
        nearest = None
    if nearest is None or exact is None or as_printed(nearest) == exact:
        number = exact if nearest is None else nearest
        return {} if number is None else dict.fromkeys(NUMBER_TYPES, number)
    return {"int": exact, "decimal": exact, "float": nearest}


def _is_print_of(number: float, text: str) -> bool:
    if not math.isfinite(number):
        return text.lstrip("+-").lower() in ("inf", "infinity")
    try:
        return type(read_number(f"{Decimal(text):e}")) is float
    except ArithmeticError:
        return False
