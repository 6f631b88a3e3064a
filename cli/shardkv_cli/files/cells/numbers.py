"""Numbers as people write them: 1,234.5 and 1.234,5 and ($5)."""

import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from shardkv_cli.values import read_number
from shardkv_proto.encoding.decimals import exact_decimal
from shardkv_proto.encoding.text import parse_text
from shardkv_proto.limits import INT_MAX, INT_MIN

TYPES = ("int", "float", "decimal")
MARKS = (".", ",")

_CHARACTERS_MAX = 400
_ROUNDED_FROM = 10**11  # From here on, spreadsheets save an integer as 1.23457E+11.

_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "\u2212\u2013\u2019\u00a0\u202f\u2009", "--'   "
)
_SIGNED = re.compile(r"([-+(]?) ?[$€£¥₹]? ?([-(]?)([0-9.,].*?) ?[$€£¥₹]?([-)]?)")
_SIGNS = {"": "", "+": "", "-": "-", "()": "-"}
_UNSIGNED = {
    mark: re.compile(
        rf"(?P<whole>[0-9]*|[1-9][0-9]{{0,2}}(?P<gap>[{other} '])[0-9]{{3}}((?P=gap)[0-9]{{3}})*"
        rf"|[1-9][0-9]?(,[0-9]{{2}})+,[0-9]{{3}})"  # As in India: 12,34,567.
        rf"([{mark}](?P<fraction>[0-9]*))?(?P<exponent>[eE][+-]?[0-9]{{1,3}})?"
    )
    for mark, other in (MARKS, MARKS[::-1])
}
# A number with nothing that an identifier might have, such as a leading zero or plus.
PLAIN = re.compile(
    r"""(?!([0-9]{1,3}\.){3}[0-9]+$)  # An IP address.
    (?![0-9]{1,2}(,[0-9]{2})+,)       # More often a list than a number.
    (?!-?[0-9]+[eE][0-9])             # 12E3 is more often a code than 12,000.
    [-\u2212]?(?!0[0-9])[0-9.,'\u2019\u00a0\u202f]*[0-9]([eE][+-]?[0-9]+)?""",
    re.VERBOSE,
)


def readings(text: str) -> dict[str, str]:
    """The number in Python's spelling, under each decimal mark with which it makes sense."""
    signed = len(text) <= _CHARACTERS_MAX and _SIGNED.fullmatch(text.translate(_TO_ASCII))
    if not signed or (sign := _SIGNS.get(signed[1] + signed[2] + signed[4])) is None:
        return {}
    found = {}
    for mark, pattern in _UNSIGNED.items():
        parts = pattern.fullmatch(signed[3])
        if parts and (parts["whole"] or parts["fraction"]) and mark not in parts["whole"]:
            whole = parts["whole"].replace(parts["gap"] or ",", "") or "0"
            fraction = f".{parts['fraction']}" if parts["fraction"] else ""
            found[mark] = f"{sign}{whole}{fraction}{parts['exponent'] or ''}"
    return found


def exact_types(number: str) -> set[str]:
    """The types that would keep every digit of a reading. Past an int, digits alone are an id."""
    whole = number.removeprefix("-").isdigit() and number != "-0"
    types = {"float"} if type(read_number(f"{number}.0" if whole else number)) is float else set()
    if whole:
        types |= {"int", "str"} if INT_MIN <= int(number) <= INT_MAX else {"str"}
    with suppress(ValueError):
        exact_decimal(number)
        types.add("decimal")
    return types


def convert(type_name: str, number: str) -> Any:
    """A reading as one of the `TYPES`."""
    if type_name == "decimal":
        return parse_text("decimal", number)
    if type_name == "float":
        if (value := float(number)) in (0, math.inf, -math.inf) and value != Decimal(number):
            raise ValueError(f"is too {'large' if value else 'small'} for a float")
        return value
    if not INT_MIN <= (exact := Decimal(number)) <= INT_MAX or exact != int(exact):
        raise ValueError("is not a whole number that fits 64 bits")
    if abs(int(exact)) >= _ROUNDED_FROM and int(exact.as_tuple().exponent) > 0:
        raise ValueError("has lost its last digits, as when a spreadsheet saves a long number")
    return int(exact)
