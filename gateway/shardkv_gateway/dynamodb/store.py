"""The cluster, as operations use it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

from shardkv.aio import Database
from shardkv.internal.connection import Connection
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import Draft, unwrap
from shardkv_gateway.dynamodb.errors import not_found
from shardkv_gateway.dynamodb.views import View
from shardkv_proto.admin import Command, ListPartitions, PartitionInfo, Revision
from shardkv_proto.errors import Error, OutcomeUnknown
from shardkv_proto.operations import Outcome
from shardkv_proto.records import Table

ARN_PREFIX = "arn:aws:dynamodb:us-east-1:000000000000:table/"  # Whatever the caller's region.
SETTLING_SECONDS = 40.0  # With the first attempt's 10, within the minute that most SDKs wait.
COUNTING_SECONDS = 3.0
_SETTLING_PAUSE_SECONDS = 0.2
_SIZES_KEPT_SECONDS = 60.0

T = TypeVar("T")


def name_in(name_or_arn: str) -> str:
    return name_or_arn.rpartition("/")[2]


class Store:
    def __init__(self, db: Database, whole: "Store | None" = None) -> None:
        """For a limited token, `db` has only its tables, and `whole` is for the API's own."""
        self.db = db
        self.whole = whole or self
        self._views: dict[str, View] = {}

    @cached_property
    def connection(self) -> Connection:
        return self.db._driver.connection()

    async def record(self, name_or_arn: str) -> Table:
        """As it is now, for a call that describes or changes a table."""
        name, connection = name_in(name_or_arn), self.connection
        connection.feed.map.check_limit(name)
        await connection.catch_up()
        record = connection.feed.map.tables.get(name)
        if record is None:
            raise not_found(f"Table: {name} not found")
        return record

    async def latest_view(self, name_or_arn: str) -> View:
        """Likewise. It refuses a table that is not served."""
        return View(self.db, await self.record(name_or_arn))

    async def view(self, name_or_arn: str, index: str | None = None) -> View:
        """For a call on items. The controller is asked only for what the map does not have."""
        tables, name = self.connection.feed.map.tables, name_in(name_or_arn)
        view = self._views.get(name)
        if view and view.record is tables.get(name) and not index:
            return view
        self.connection.feed.map.check_limit(name)
        record = tables.get(name)
        ready = [each.name for each in record.indexes if each.state == "ready"] if record else []
        if not record or record.restoring or (index and index not in ready):
            await self.connection.catch_up()
            record = tables.get(name)
        if not record or record.restoring:
            raise not_found()
        if not view or view.record is not record:
            self._views = {name: each for name, each in self._views.items() if name in tables}
            view = self._views[name] = View(self.db, record)
        return view

    async def change(self, command: Command[Revision]) -> None:
        """Returns once the next call here will see it."""
        await self.connection.see((await self.db.admin(command)).revision)

    async def partitions(self, name: str) -> list[PartitionInfo] | None:
        """None if they cannot all be counted soon."""
        with suppress(Error):
            found = await self.connection.within(COUNTING_SECONDS).admin(ListPartitions(name))
            return found if all(each.rows is not None for each in found) else None
        return None

    async def largest_partition_bytes(self, view: View) -> int:
        """As it was lately."""
        now = asyncio.get_running_loop().time()
        if now >= view.measured_at + _SIZES_KEPT_SECONDS:
            view.measured_at = now
            if partitions := await self.partitions(view.name):
                view.largest_partition_bytes = max(each.bytes or 0 for each in partitions)
        return view.largest_partition_bytes

    async def get(self, view: View, position: bytes) -> bytes:
        """The stored row, or empty bytes."""
        return unwrap(await self.db._driver.get(view.record, position, False, None))

    async def write(self, view: View, draft: Draft) -> Outcome:
        async def send(request_id: str | None) -> Outcome:
            name = drafts.name(request_id)
            return unwrap(await self.db._driver.write(view.record, draft, name, None))

        try:
            return await send(None)
        except OutcomeUnknown as doubt:
            return await settled(doubt, send)


async def settled(doubt: OutcomeUnknown, ask: Callable[[str], Awaitable[T]]) -> T:
    """Ask under its request id until the outcome is known, since an SDK resends after a 500."""
    if doubt.request_id:
        with suppress(TimeoutError):
            async with asyncio.timeout(SETTLING_SECONDS):
                while True:
                    with suppress(OutcomeUnknown):
                        return await ask(doubt.request_id)
                    await asyncio.sleep(_SETTLING_PAUSE_SECONDS)
    raise doubt
