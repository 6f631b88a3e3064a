"""The ways to name an instant, and the version that each comes to."""

import reprlib
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, TypeAlias

from msgspec.structs import replace

from shardkv_proto.encoding.scalars import native
from shardkv_proto.encoding.versions import describe_version, time_of, version_at
from shardkv_proto.errors import InvalidRequest, Unavailable
from shardkv_proto.limits import INT_MAX
from shardkv_proto.records import Table

if TYPE_CHECKING:
    from shardkv.internal.requests.runtime import MapSource

NO_TIME = "this server has not been told the cluster's time yet"

_LEAD_MAX_US = 60_000_000  # Far more than any ceiling, or the error of the client's clock.


class Instant:
    """What a snapshot is in both clients, apart from how it begins and ends."""

    def __init__(self) -> None:
        self._version = 0
        self._cluster = ""
        self._tables: dict[str, Table] = {}  # By the names that they had when it was taken.
        self._has_ended = False

    @property
    def version(self) -> int:
        """It holds every change with this version or a lower one, and no other."""
        if not self._version:
            raise InvalidRequest("the snapshot has not been taken: await it, or use `async with`")
        return self._version

    @property
    def time(self) -> datetime:
        return time_of(self.version)

    def __repr__(self) -> str:
        return f"<Snapshot of {', '.join(self._tables)} at version {self._version}>"

    def _check_open(self) -> None:
        if self._has_ended:
            raise InvalidRequest(
                "the snapshot has ended; at=snapshot.version reads it while the history lasts"
            )

    def _covering(self, feed: "MapSource", table: Table) -> Table:
        """The table that had this one's name, or else this one under its earlier name."""
        if feed.map.cluster and feed.map.cluster.id != self._cluster:
            raise InvalidRequest("the snapshot is of another cluster")
        same = (each for each in self._tables.values() if each.id == table.id)
        if found := self._tables.get(table.name) or next(same, None):
            return found
        covered = reprlib.repr([*self._tables])
        raise InvalidRequest(f"the snapshot does not cover table {table.name!r}, only {covered}")


# A snapshot, a time, so long ago by the cluster's clock, or a version.
At: TypeAlias = Instant | datetime | timedelta | int


def check_at(at: object, *, stale: object = False) -> None:
    """Refuse what names no instant, before anything is sent."""
    fixed_version(at)
    if isinstance(at, Instant):
        at._check_open()
    if stale:
        raise InvalidRequest("a read of the past cannot be stale: give `at` or `stale`, not both")


def fixed_version(at: object) -> int | None:
    """None for a time ago. Never 0, which in a request means the present."""
    match at if isinstance(at, Instant) else native(at):
        case Instant() as snapshot:
            return snapshot.version
        case datetime() as time if time.tzinfo is None:
            raise InvalidRequest(f"the time {time} has no time zone")
        case datetime() as time:
            return max(version_at(time), 1)
        case timedelta() as ago if ago < timedelta():
            raise InvalidRequest(f"a timedelta says how long ago, so {ago!r} is in the future")
        case timedelta() if isinstance(at, timedelta):
            return None
        case int() as version if type(version) is int and 0 <= version <= INT_MAX:
            return max(version, 1)
    raise InvalidRequest(
        f"give a snapshot, a datetime, a timedelta or a version, not {reprlib.repr(at)}"
    )


def clock_version(feed: "MapSource") -> int:
    """The cluster's time, as near as the client knows it."""
    assert feed.map.cluster
    if not feed.clock_ms():
        raise Unavailable(NO_TIME)
    steps = feed.map.cluster.steps
    return 1000 * (feed.clock_ms() - steps.request_ms + steps.time_ms)


def version_of(feed: "MapSource", at: At, present: int = 0) -> int:
    """`present` is a version that the nodes have reached, if the caller knows one."""
    if not isinstance(native(at), datetime | timedelta):
        return fixed_version(at) or 1
    map, clock = feed.map, clock_version(feed)
    if isinstance(at, timedelta):
        version = max(clock - at // timedelta(microseconds=1), 1)
    else:
        version = fixed_version(at) or 1
    assert map.cluster
    highest = max(present, map.cluster.version_floor, *(t.created for t in map.tables.values()))
    if highest > clock + _LEAD_MAX_US:  # The time would find the state from before they leapt.
        raise InvalidRequest(
            f"you cannot read by time until {describe_version(highest)}: versions have run ahead "
            "of the clock, since it was put back or a backup from a later time was restored. "
            f"Give a version instead; for a time before that happened, it is {version}"
        )
    return version


def resolve(feed: "MapSource", table: Table, at: At) -> tuple[Table, int]:
    """A handle's record, with the id of the table that it means at an instant; and the version."""
    check_at(at)
    meant = at._covering(feed, table) if isinstance(at, Instant) else feed.map.table(table.name)
    return replace(table, id=meant.id, counters=meant.counters), version_of(feed, at)
