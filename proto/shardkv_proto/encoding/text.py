"""What people type: values whose type is known, and names that may be misspelled."""

import re
import reprlib
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime
from decimal import Decimal
from difflib import get_close_matches
from typing import Any
from uuid import UUID

from shardkv_proto.encoding.decimals import DIGITS_MAX, exact_decimal
from shardkv_proto.errors import InvalidRequest


def _int(text: str) -> int:
    if not re.fullmatch(r"\s*[+-]?[0-9]+\s*", text):  # `int` alone also takes 1_000.
        raise ValueError
    return int(text)


def _float(text: str) -> float:
    if "_" in text:
        raise ValueError
    return float(text)


def _decimal(text: str) -> Decimal:
    if not text.isascii():  # `Decimal` alone takes the digits of any script.
        raise ValueError
    return exact_decimal(text.strip())


def _bool(text: str) -> bool:
    return bool(("false", "true").index(text.strip().lower()))


def _timestamp(text: str) -> datetime:
    # `fromisoformat` lets any character part the date from the time, and so reads 1701011200000.
    date.fromisoformat(re.split("[Tt ]", text.strip())[0])
    moment = datetime.fromisoformat(text.strip())
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _uuid(text: str) -> UUID:
    # `UUID` alone also takes `_` and `0x`, and then shifts the digits.
    if not re.fullmatch(r"\s*(urn:uuid:)?\{?[0-9a-fA-F-]+\}?\s*", text):
        raise ValueError
    return UUID(text.strip())


_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "str": (str, "text"),
    "int": (_int, "a whole number"),
    "float": (_float, "a number"),
    "decimal": (_decimal, f"a decimal of up to {DIGITS_MAX} digits, such as 19.90"),
    "bool": (_bool, "true or false"),
    "bytes": (bytes.fromhex, "bytes in hexadecimal, such as 00ff"),
    "timestamp": (_timestamp, "an ISO 8601 time, such as 2024-05-31T09:00:00Z"),
    "uuid": (_uuid, "a uuid"),
}
TYPE_NAMES: dict[type, str] = {
    str: "str",
    int: "int",
    float: "float",
    Decimal: "decimal",
    bool: "bool",
    bytes: "bytes",
    datetime: "timestamp",
    UUID: "uuid",
}


def parse_text(type_name: str, text: str) -> Any:
    """Read text as the type of that name. A time with no zone is in UTC."""
    parse, expected = _PARSERS[type_name]
    try:
        return parse(text)
    except (ValueError, OverflowError):
        raise InvalidRequest(f"{reprlib.repr(text)} is not {expected}") from None


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def did_you_mean(name: object, names: Iterable[str]) -> str:
    """The end of a message about a name that is not among `names`."""
    nearest = get_close_matches(str(name), names, n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
