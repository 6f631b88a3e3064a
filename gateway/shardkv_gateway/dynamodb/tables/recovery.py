"""Point-in-time recovery, which keeps a table's history for so many days.

The setting says what was asked for. Recovery is on only while the history is that long, since an
operator may shorten it.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from shardkv.internal.history.instants import clock_version
from shardkv_gateway.dynamodb.errors import ApiError, invalid
from shardkv_gateway.dynamodb.shapes import Shape
from shardkv_gateway.dynamodb.store import Store
from shardkv_gateway.dynamodb.streams import catalog as streams
from shardkv_gateway.dynamodb.tables.definitions import OfTable
from shardkv_gateway.dynamodb.tables.descriptions import seconds_of
from shardkv_proto.admin import SetHistory, SetProperties
from shardkv_proto.records import Table

DAYS_MAX = 35

_DAY_MS = 86_400_000
_SETTING = "dynamodb.recovery"


class Specification(Shape):
    point_in_time_recovery_enabled: bool
    recovery_period_in_days: Annotated[int, Meta(ge=1, le=DAYS_MAX)] | None = None


class UpdateBackups(OfTable, kw_only=True):
    point_in_time_recovery_specification: Specification


class _Recovery(Struct, frozen=True):
    days: int
    since: int  # A version. Nothing before it is promised.
    own_history_ms: int  # What the table goes back to without it.

    @property
    def history_ms(self) -> int:
        return max(self.days * _DAY_MS, self.own_history_ms)


async def describe_backups(store: Store, request: OfTable) -> dict[str, Any]:
    table, described = await _table(store, request), dict[str, Any]()
    if recovery := _recovery_of(table):
        now = clock_version(store.connection.feed)
        described = {
            "RecoveryPeriodInDays": recovery.days,
            "EarliestRestorableDateTime": seconds_of(_earliest(table, recovery, now)),
            "LatestRestorableDateTime": seconds_of(now),
        }
    described["PointInTimeRecoveryStatus"] = "ENABLED" if recovery else "DISABLED"
    return {
        "ContinuousBackupsDescription": {
            "ContinuousBackupsStatus": "ENABLED",  # As for every table in DynamoDB.
            "PointInTimeRecoveryDescription": described,
        }
    }


async def update_backups(store: Store, request: UpdateBackups) -> dict[str, Any]:
    table, wanted = await _table(store, request), request.point_in_time_recovery_specification
    old, now = _recovery_of(table), clock_version(store.connection.feed)
    # A history that an operator has lengthened since is the table's own.
    own_ms = old.own_history_ms if old and old.history_ms == table.history_ms else table.history_ms
    if wanted.point_in_time_recovery_enabled:
        if table.counters:
            raise invalid(f"Table {table.name} holds counters, which have no history")
        since = _earliest(table, old, now) if old else now
        new = _Recovery(wanted.recovery_period_in_days or DAYS_MAX, since, own_ms)
        history_ms, setting = new.history_ms, msgspec.json.encode(new).decode()
    else:
        streams_ms = streams.RETENTION_MS if old and streams.readable(store, table) else 0
        history_ms, setting = max(own_ms, streams_ms), None
    if history_ms != table.history_ms:
        await store.change(SetHistory(table.id, history_ms))
    seen = {_SETTING: table.settings.get(_SETTING)}
    await store.change(SetProperties(table.id, settings={_SETTING: setting}, if_settings=seen))
    return await describe_backups(store, request)


def _recovery_of(table: Table) -> _Recovery | None:
    if not (text := table.settings.get(_SETTING)):
        return None
    recovery = msgspec.json.decode(text, type=_Recovery)
    return recovery if table.history_ms >= recovery.days * _DAY_MS else None


def _earliest(table: Table, recovery: _Recovery, now: int) -> int:
    return max(table.created, recovery.since, now - 1000 * recovery.days * _DAY_MS)


async def _table(store: Store, request: OfTable) -> Table:
    try:
        return (await store.latest_view(request.name)).record
    except ApiError as error:
        if error.kind != "ResourceNotFoundException":
            raise
        raise ApiError("TableNotFoundException", f"Table not found: {request.name}") from None
