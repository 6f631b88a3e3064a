"""Versions as times: microseconds since 1970, by the cluster's clock."""

from datetime import UTC, datetime, timedelta

# Early in 2001. The versions that 0.1.0 counted out lie below it, whatever the clock says.
FIRST_STAMP = 10**15

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


def version_at(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND


def time_of(version: int) -> datetime:
    return _EPOCH + min(version, _LAST) * _MICROSECOND


def describe_version(version: int) -> str:
    """As the commands take a time."""
    return time_of(version).isoformat(timespec="microseconds").replace("+00:00", "Z")


_LAST = version_at(datetime.max.replace(tzinfo=UTC))
