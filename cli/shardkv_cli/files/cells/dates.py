"""Times as people write them: 31/01/2024, Jan 31, 2024 3:04 PM, or a count since some epoch."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache

from dateutil import parser

from shardkv_proto.encoding.text import parse_text
from shardkv_proto.errors import InvalidRequest

ORDERS = ("dmy", "mdy", "ymd")
# Each way to count time: its start, and the microseconds in its unit and to which it is rounded.
COUNTS = {
    "unix": (datetime(1970, 1, 1, tzinfo=UTC), 10**6, 1),
    "unix-ms": (datetime(1970, 1, 1, tzinfo=UTC), 10**3, 1),
    "excel": (datetime(1899, 12, 30, tzinfo=UTC), 86_400 * 10**6, 1000),
}
COUNT = re.compile(r"-?[0-9]+([.,][0-9]+)?")

_CHARACTERS_MAX = 100
_ISO = re.compile(r"[0-9]{4}-?[0-9W]{2,3}-?[0-9]{1,2}([T ][0-9]{2}([:0-9Z+-].*)?)?")
_NUMERIC = re.compile(r"([0-9]{1,4})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{1,4})(?:[T, ]+(.+))?")
_YEAR_OR_DAY_FIRST = re.compile(r"[0-9]{2}([-/. ])[A-Za-z]{3,9}\1[0-9]{2}(?![0-9:])")  # 24-Feb-01
# dateutil reverses the offset of GMT+1 and drops that of UTC +02:00, so it is never shown a zone.
_ZONE = re.compile(
    r"""(?P<clock>[0-9]([:h][0-9]{2})++([.,][0-9]+)?+(\ ?[ap]\.?m\b\.?)?+
               | [0-9]\ ?[ap]m | \ [0-9]{4}(?=\ (GMT|UTC)))\ ?
    ( (GMT|UTC?|Z|[a-z]{2,5}(?=\ ?[+-][0-9]{2}:?[0-9]{2}))?\ ?  # In EST+5, POSIX means behind.
      (?P<sign>[+-])(?P<hours>[01]?[0-9])(:?(?P<minutes>[0-5][0-9]))?
      (\ \(.*\)$|\ [a-z]{3,5}$|\[.*\]$)?
    | GMT|UTC?|Z
    )(?=,?\ |$)""",
    re.VERBOSE | re.IGNORECASE,
)
# dateutil fills what is missing from a default, so two defaults show whether anything was.
_DEFAULTS = (datetime(4, 1, 1), datetime(8, 3, 2))


class _Calendar(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        """Fixed as in POSIX, so that a file means the same in any year."""
        return year if century_specified or year > 99 else year + (1900 if year >= 69 else 2000)


_CALENDAR = _Calendar()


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
    found: dict[str, datetime] = {}
    with suppress(parser.ParserError, ArithmeticError):
        if len(text) <= _CHARACTERS_MAX:
            text = " ".join(text.replace("\u2212", "-").split())
            found = _counted(text) if COUNT.fullmatch(text) else _iso(text, "") or _written(text)
    if not found:
        raise ValueError("is not a date, such as 2024-05-31 or 2024-05-31T09:00:00Z")
    return found


def _iso(text: str, way: str) -> dict[str, datetime]:
    with suppress(InvalidRequest):
        return {way: parse_text("timestamp", text)} if _ISO.fullmatch(text) else {}
    return {}


def _counted(text: str) -> dict[str, datetime]:
    found = _iso(text, "ymd") if len(text) == len("20240531") else {}
    for name, (start, unit, step) in COUNTS.items():
        steps = round(Decimal(text.replace(",", ".")) * unit / step)
        with suppress(OverflowError):
            found[name] = start + timedelta(microseconds=steps * step)
    return found


def _written(text: str) -> dict[str, datetime]:
    ahead = timedelta()
    if zone := _ZONE.search(text):
        ahead = timedelta(hours=int(zone["hours"] or 0), minutes=int(zone["minutes"] or 0))
        ahead *= -1 if zone["sign"] == "-" else 1
        text = text[: zone.end("clock")] + text[zone.end() :]
    if re.search(" [+-][0-9]+:", text) and not re.search(":.* [+-]", text):
        return {}  # An offset with no time, which dateutil would take for the time.
    return {way: (local - ahead).replace(tzinfo=UTC) for way, local in _local(text).items()}


def _local(text: str) -> dict[str, datetime]:
    if match := _NUMERIC.fullmatch(text):
        clock = _parse(match[5], _DEFAULTS[0]) if match[5] else _DEFAULTS[0]
        if clock.date() != _DEFAULTS[0].date():
            return {}
        return {order: datetime.combine(day, clock.time()) for order, day in days(text).items()}
    if not any(_CALENDAR.month(word) for word in re.findall(r"[A-Za-z]+", text)):
        return {}  # Without a month's name, dateutil would guess the order.
    first, second = (_parse(text, default) for default in _DEFAULTS)
    found = {"": first} if first == second else {}
    if found and _YEAR_OR_DAY_FIRST.match(text):
        with suppress(ValueError):
            found["ymd"] = _parse(text, _DEFAULTS[0], year_first=True)
    return found


@lru_cache(maxsize=4096)
def _parse(text: str, default: datetime, year_first: bool = False) -> datetime:
    return parser.parse(text, _CALENDAR, default=default, tzinfos=_no_zone, yearfirst=year_first)


def _no_zone(name: str | None, offset_seconds: int | None) -> None:
    if name or offset_seconds is not None:
        zone = f"the zone {name}" if offset_seconds is None else "a zone"
        raise ValueError(f"has {zone} that is not clear: write an offset, such as 09:00 -05:00")
