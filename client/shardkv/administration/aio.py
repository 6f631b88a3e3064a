"""Operators' calls, for asyncio. The blocking ones are generated from this file."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from os import PathLike
from typing import TYPE_CHECKING, TypeVar, Unpack

from shardkv.internal import auditing, compaction, forks, plans, tokens
from shardkv.internal.commands import idempotency_token, operator
from shardkv.internal.drivers.asynchronous import Driver
from shardkv.internal.history.instants import At
from shardkv.values import BACKUP_RATE_DEFAULT, Key, LayoutOptions, NewToken
from shardkv_proto import admin
from shardkv_proto.access import Role
from shardkv_proto.admin import ClusterStatus, Command, Compacted, TokenInfo, Verification
from shardkv_proto.cluster.audit import AuditEntry
from shardkv_proto.cluster.plans import NEXT_STATES, Measure, PlanInfo
from shardkv_proto.encoding.expiry import Expiry, Ttl
from shardkv_proto.errors import ConditionFailed, Error
from shardkv_proto.reports.slow import SHOWN_DEFAULT, Order, SlowRequest

if TYPE_CHECKING:  # What few programs use is imported by the call that needs it.
    from shardkv.internal.backups.files import Manifest
    from shardkv.internal.backups.loading import Restored
    from shardkv.internal.ttl import TtlPreview

T = TypeVar("T")

_POLL_SECONDS = 0.2
_MOVES_A_POLL_SECOND = 2_000  # A large plan is asked after less often.


class Administration:
    _driver: Driver

    async def status(self) -> ClusterStatus:
        return await self.admin(admin.GetStatus())

    async def verify(self, table: str | None = None, *, repair: bool = False) -> Verification:
        """Read and compare the copies of every partition, however long that takes."""
        return await self.admin(admin.Verify(table, repair=repair))

    async def compact(
        self, node: str, *, progress: Callable[[float], None] | None = None
    ) -> Compacted:
        """Shrink a node's data file while it serves, however long that takes.

        `progress` is given the share that is done, from 0 to 1.
        """
        return await self._driver.run(compaction.compact(self._driver.connection(), node, progress))

    async def backup(
        self,
        directory: str | PathLike[str],
        tables: Iterable[str] | None = None,
        *,
        at: At | None = None,
        rate: int = BACKUP_RATE_DEFAULT,
        progress: Callable[[int], None] | None = None,
    ) -> "Manifest":
        """Copy one instant of tables, or all, into a new directory or to "s3://BUCKET/PATH".

        `rate` is in bytes a second.
        """
        with forks.held_off:
            from shardkv.internal.backups import saving

        return await self._driver.run(
            saving.save(self._driver.connection(), directory, tables, at, rate, progress)
        )

    async def restore(
        self,
        directory: str | PathLike[str],
        tables: Iterable[str] | Mapping[str, str] | None = None,
        *,
        replicas: int | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> list["Restored"]:
        """Make tables from a backup. A mapping gives each a new name. None may exist already."""
        with forks.held_off:
            from shardkv.internal.backups import loading

        return await self._driver.run(
            loading.restore(self._driver.connection(), directory, tables, replicas, progress)
        )

    async def set_ttl(self, table: str, ttl: Ttl | None, *, existing: bool = False) -> None:
        """Change the TTL that a table gives new rows. None or "never" removes it.

        With `existing`, each stored row that has no expiry of its own expires `ttl` after its last
        write, so older ones are deleted. The call returns once that is done, however long it takes.
        """
        with forks.held_off:
            from shardkv.internal.ttl import change

        await self._driver.run(change(self._driver.connection(), table, ttl, existing))

    async def preview_ttl(self, table: str, ttl: Ttl | None) -> "TtlPreview":
        """Count what `set_ttl` with `existing` would do now. It reads every row."""
        with forks.held_off:
            from shardkv.internal.ttl import preview

        return await self._driver.run(preview(self._driver.connection(), table, ttl))

    async def audit(
        self, table: str | None = None, *, since: datetime | timedelta | int | None = None
    ) -> list[AuditEntry]:
        """Who gave each administrative command or deleted a range, and when. Oldest first."""
        return await self._driver.run(auditing.read(self._driver.connection(), since, table))

    async def create_token(
        self,
        name: str,
        role: Role,
        *,
        tables: str | Iterable[str] | None = None,
        expires: Expiry | None = None,
        aws: bool = False,
    ) -> NewToken:
        """`tables` limits it to some names, or patterns such as "shop_*"."""
        connection = self._driver.connection()
        return await self._driver.run(tokens.create(connection, name, role, tables, expires, aws))

    async def tokens(self) -> list[TokenInfo]:
        return await self.admin(admin.ListTokens())

    async def revoke_token(self, name: str) -> None:
        await self._driver.run(tokens.revoke(self._driver.connection(), name))

    async def slow(
        self, table: str | None = None, *, by: Order = "time", limit: int = SHOWN_DEFAULT
    ) -> list[SlowRequest]:
        """The last hour's costliest requests: by one run's time or rows, or by total time."""
        return await self.admin(admin.GetSlow(table, by, limit))

    async def admin(self, command: Command[T]) -> T:
        """Run any command of `shardkv_proto.admin`."""
        return await self._driver.run(self._driver.connection().admin(command))

    # Plans. Making one only stores it, and nothing moves until it is approved.

    async def plan_rebalance(
        self, *, drain: str | Iterable[str] = (), by: Measure = "size"
    ) -> PlanInfo:
        """Propose to even out the nodes. Those in `drain` are emptied, and removed for good."""
        nodes = (drain,) if isinstance(drain, str) else tuple(drain)
        return await self.admin(admin.MakePlan(idempotency_token(), operator(), nodes, by))

    async def plan_replicas(self, table: str, replicas: int) -> PlanInfo:
        """Propose to keep this many copies of a table."""
        return await self.admin(admin.AlterTable(table, replicas, idempotency_token(), operator()))

    async def plan_salt(self, table: str, key: Key, *, buckets: int) -> PlanInfo:
        """Propose to spread one hash key over buckets, or with one bucket to gather it again."""
        connection, run = self._driver.connection(), self._driver.run
        await run(connection.catch_up())
        record = await run(connection.table(table))
        return await self.admin(plans.salt_command(record, key, buckets))

    async def plan_rekey(self, table: str, **options: Unpack[LayoutOptions]) -> PlanInfo:
        """Propose to give a table another key, written as for `create_table`."""
        return await self.admin(plans.rekey_command(table, options))

    async def plan(self, id: int) -> PlanInfo:
        return await self.admin(admin.GetPlan(id))

    async def plans(self) -> list[PlanInfo]:
        """The recent ones, whoever proposed them."""
        return await self.admin(admin.ListPlans())

    async def approve_plan(self, id: int, *, rate: int | None = None) -> PlanInfo:
        """Start it, at `rate` bytes a second. A stale plan raises `ConditionFailed`."""
        return await self.admin(admin.SteerPlan(id, "approve", operator(), rate))

    async def throttle_plan(self, id: int, rate: int) -> PlanInfo:
        return await self.admin(admin.SteerPlan(id, "throttle", operator(), rate))

    async def pause_plan(self, id: int) -> PlanInfo:
        return await self.admin(admin.SteerPlan(id, "pause", operator()))

    async def resume_plan(self, id: int) -> PlanInfo:
        return await self.admin(admin.SteerPlan(id, "resume", operator()))

    async def cancel_plan(self, id: int) -> PlanInfo:
        """The moves that are done stay done."""
        return await self.admin(admin.SteerPlan(id, "cancel", operator()))

    async def wait_for_plan(
        self,
        id: int,
        *,
        timeout: float | None = None,
        progress: Callable[[PlanInfo], None] | None = None,
    ) -> PlanInfo:
        """Return once it is done, and raise if it ends in any other way.

        After `timeout` seconds it raises `TimeoutError`, and the plan goes on. `progress` is given
        the plan each time that it is read.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            plan = await self.plan(id)
            if progress:
                progress(plan)
            if plan.state == "done":
                await self._driver.run(self._driver.connection().catch_up())  # With a new key.
                return plan
            if not NEXT_STATES[plan.state]:
                kind = ConditionFailed if plan.state == "stale" else Error
                raise kind(f"plan {id} is {plan.state}: {plan.outcome}")
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"plan {id} is still {plan.state} after {timeout:g} s")
            pause = _POLL_SECONDS + len(plan.moves) / _MOVES_A_POLL_SECOND
            await self._driver.run(asyncio.sleep(min(pause, left)))
