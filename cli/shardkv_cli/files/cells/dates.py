"""Times as people write them: 31/01/2024, Jan 31, 2024 3:04 PM, or a count since some epoch."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache

from dateutil import parser

ORDERS = ("dmy", "mdy", "ymd")
# Each way to count time: its start, its unit, and the microseconds to which it is rounded.
COUNTS = {
    "unix": (datetime(1970, 1, 1, tzinfo=UTC), timedelta(seconds=1), 1),
    "unix-ms": (datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1), 1),
    "excel": (datetime(1899, 12, 30, tzinfo=UTC), timedelta(days=1), 1000),
}

_CHARACTERS_MAX = 100
_MICROSECOND = timedelta(microseconds=1)
_COUNT = re.compile(r"-?[0-9]+([.,][0-9]+)?")
_ISO = re.compile(r"[0-9]{4}-?[0-9W]{2,3}-?[0-9]{1,2}([T ][0-9]{2}([:0-9Z+-].*)?)?")
_NUMERIC = re.compile(r"([0-9]{1,4})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{1,4})(?:[T, ]+(.+))?")
_YEAR_OR_DAY_FIRST = re.compile(r"[0-9]{2}([-/. ])[A-Za-z]{3,9}\1[0-9]{2}(?![0-9:])")  # 24-Feb-01
# dateutil would read GMT+1 as POSIX does, an hour behind, while browsers and people mean ahead.
_AROUND_OFFSET = re.compile(r"(GMT|UTC)(?=[+-][0-9])|(?<=[+-][0-9]{4}) (\(.*\)|[A-Z]{3,5})$")
# dateutil fills what is missing from a default, so two defaults show whether anything was.
_DEFAULTS = (datetime(4, 1, 1), datetime(8, 3, 2))
_EXPECTED = "is not a date, such as 2024-05-31 or 2024-05-31T09:00:00Z"


class _Calendar(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Fixed as in POSIX, so that a file means the same in any year."""
        return year if century_specified or year > 99 else year + (1900 if year >= 69 else 2000)


_CALENDAR = _Calendar()


class _UnknownZone(Exception):
    pass


def days(text: str) -> dict[str, date]:
    """For a date in figures, the day under each order with which it makes sense."""
    found: dict[str, date] = {}
    if match := _NUMERIC.fullmatch(text):
        for order in ORDERS:
            part = dict(zip(order, match.group(1, 3, 4), strict=True))
            if len(part["y"]) in (2, 4) and len(part["d"]) <= 2:
                year = _CALENDAR.convertyear(int(part["y"]), len(part["y"]) == 4)
                with suppress(ValueError):
                    found[order] = date(year, int(part["m"]), int(part["d"]))
    return found


def readings(text: str) -> dict[str, datetime]:
    """The time under each order or count that makes sense, or under "" if it needs none.

    Raises ValueError if there is no such time.
    """
    if len(text) > _CHARACTERS_MAX:
        raise ValueError(_EXPECTED)
    try:
        if _COUNT.fullmatch(text):
            found = _counted(text)
        elif iso := _iso(text):
            found = {"": iso}
        else:
            found = _written(_AROUND_OFFSET.sub("", " ".join(text.split())))
    except _UnknownZone as zone:
        raise ValueError(
            f"has the zone {zone}, and such names are not unique: write an offset, such as -05:00"
        ) from None
    except (ValueError, ArithmeticError):
        found = {}
    if not found:
        raise ValueError(_EXPECTED)
    return found


def is_count(text: str) -> bool:
    return bool(_COUNT.fullmatch(text))


def _iso(text: str) -> datetime | None:
    with suppress(ValueError):
        return _in_utc(datetime.fromisoformat(text)) if _ISO.fullmatch(text) else None
    return None


def _counted(text: str) -> dict[str, datetime]:
    found = {"ymd": day} if len(text) == len("20240531") and (day := _iso(text)) else {}
    for name, (start, unit, step) in COUNTS.items():
        steps = round(Decimal(text.replace(",", ".")) * (unit // _MICROSECOND) / step)
        with suppress(OverflowError):
            found[name] = start + steps * step * _MICROSECOND
    return found


def _written(text: str) -> dict[str, datetime]:
    if match := _NUMERIC.fullmatch(text):
        clock = _parse(match[5], _DEFAULTS[0]) if match[5] else _DEFAULTS[0]
        if clock.date() != _DEFAULTS[0].date():
            return {}
        return {o: _in_utc(datetime.combine(day, clock.timetz())) for o, day in days(text).items()}
    if not any(_CALENDAR.month(word) for word in re.findall(r"[A-Za-z]+", text)):
        return {}  # Without a month's name, dateutil would guess the order.
    first, second = (_parse(text, default) for default in _DEFAULTS)
    found = {"": _in_utc(first)} if first == second else {}
    if found and _YEAR_OR_DAY_FIRST.match(text):
        with suppress(ValueError):
            found["ymd"] = _in_utc(_parse(text, _DEFAULTS[0], year_first=True))
    return found


@lru_cache(maxsize=4096)
def _parse(text: str, default: datetime, year_first: bool = False) -> datetime:
    return parser.parse(text, _CALENDAR, default=default, tzinfos=_zone, yearfirst=year_first)


def _zone(name: str | None, offset_seconds: int | None) -> tzinfo:
    if name and offset_seconds is None:
        raise _UnknownZone(name)
    return timezone(timedelta(seconds=offset_seconds or 0))


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
