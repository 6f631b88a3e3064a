"""Times to live, as people write them and as writes carry them."""

import re
import reprlib
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from math import ceil, isfinite
from typing import TypeAlias

from shardkv_proto.encoding.scalars import native
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import HISTORY_MS_MAX, HISTORY_MS_MIN

# Seconds, a timedelta, text such as "30d" or "1h30m", or "never".
Ttl: TypeAlias = int | float | timedelta | str

# A write also takes the time at which the row expires, or "keep".
Expiry: TypeAlias = Ttl | datetime

# What a write may carry instead of a number of milliseconds.
DEFAULT_TTL = 0  # An updated row keeps its expiry, and any other gets the table's time to live.
NEVER = -1
KEEP = -2  # A row that is there keeps its expiry, whichever kind of write replaces it.

_UNITS_MS = {"w": 604_800_000, "d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1_000, "ms": 1}
_TERM = r"([0-9]{1,18}(?:\.[0-9]{1,18})?) ?(ms|[smhdw]) ?"

TTL_MS_MAX = 36_500 * _UNITS_MS["d"]
EXPIRY_MS_MAX = 253_402_300_799_999  # The end of the year 9999.
FIELD_AGE_MS_MAX = 1_826 * _UNITS_MS["d"]  # Five years.
_EPOCH = datetime.fromtimestamp(0, UTC)


def expiry_of_write(ttl: Expiry | None) -> tuple[int, int]:
    """A write's `ttl_ms` and `expires_ms`."""
    if ttl is None:
        return DEFAULT_TTL, 0
    if isinstance(moment := native(ttl), datetime):
        ttl = moment
    if not isinstance(ttl, datetime):
        return KEEP if isinstance(ttl, str) and ttl == "keep" else ttl_ms_of(ttl), 0
    if ttl.tzinfo is None:
        raise InvalidRequest(f"the time to expire at, {ttl}, has no time zone")
    since_epoch_ms = (ttl - _EPOCH) // timedelta(milliseconds=1)
    return DEFAULT_TTL, min(max(since_epoch_ms, 1), EXPIRY_MS_MAX)


def expiry_from_field(value: object, now_ms: int) -> int:
    """What a table's TTL field says, in seconds since 1970. 0 if it says nothing.

    A time that is long past is more likely a duration or a count, put there by mistake.
    """
    if type(value) is bool or not isinstance(value, int | float | Decimal) or not isfinite(value):
        return 0
    expiry_ms = ceil(1000 * max(0, min(value, EXPIRY_MS_MAX)))
    return min(expiry_ms, EXPIRY_MS_MAX) if expiry_ms >= now_ms - FIELD_AGE_MS_MAX else 0


def ttl_ms_of(ttl: Ttl | None) -> int:
    if ttl is None:
        return DEFAULT_TTL
    if isinstance(ttl, str) and ttl == "never":
        return NEVER
    with suppress(ArithmeticError, ValueError):
        if 0 < (ms := ceil(_milliseconds(native(ttl)))) <= TTL_MS_MAX:
            return ms
    raise InvalidRequest(
        f"{reprlib.repr(ttl)} is not a time to live: give one above 0 and up to 100 years, "
        "such as 90s, 15m, 12h or 30d, or else never"
    )


def history_ms_of(history: Ttl) -> int:
    """How long a table keeps its past, which is written as a time to live is."""
    with suppress(ArithmeticError, ValueError):
        if HISTORY_MS_MIN <= (ms := ceil(_milliseconds(native(history)))) <= HISTORY_MS_MAX:
            return ms
    raise InvalidRequest(
        f"{reprlib.repr(history)} is not a length of history: give one from "
        f"{format_ttl(HISTORY_MS_MIN)} to {format_ttl(HISTORY_MS_MAX)}, such as 10m or 24h"
    )


def _milliseconds(ttl: object) -> Decimal:
    if isinstance(ttl, timedelta):
        ttl = ttl.total_seconds()
    if isinstance(ttl, int | float | Decimal):
        return Decimal(str(ttl)) * 1000  # A bool fails here, as it should.
    if isinstance(ttl, str) and re.fullmatch(f"(?:{_TERM})+", ttl):
        return Decimal(sum(Decimal(n) * _UNITS_MS[unit] for n, unit in re.findall(_TERM, ttl)))
    raise ValueError


def format_ttl(ms: int) -> str:
    """In the largest unit, up to days, that gives it exactly."""
    unit = next(unit for unit, size in _UNITS_MS.items() if unit != "w" and ms % size == 0)
    return f"{ms // _UNITS_MS[unit]}{unit}"
