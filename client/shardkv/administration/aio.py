"""Operators' calls, for asyncio. The blocking ones are generated from this file."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from shardkv.internal import forks
from shardkv.internal.drivers.asynchronous import Driver
from shardkv.internal.history.instants import At
from shardkv.values import BACKUP_RATE_DEFAULT
from shardkv_proto import admin
from shardkv_proto.admin import ClusterStatus, Command, Verification

if TYPE_CHECKING:  # What few programs use is imported by the call that needs it.
    from shardkv.internal.backups.files import Manifest
    from shardkv.internal.backups.loading import Restored

T = TypeVar("T")


class Administration:
    _driver: Driver

    async def status(self) -> ClusterStatus:
        return await self.admin(admin.GetStatus())

    async def verify(self, table: str | None = None, *, repair: bool = False) -> Verification:
        """Read and compare the copies of every partition, however long that takes."""
        return await self.admin(admin.Verify(table, repair=repair))

    async def backup(
        self,
        directory: str | PathLike[str],
        tables: Iterable[str] | None = None,
        *,
        at: At | None = None,
        rate: int = BACKUP_RATE_DEFAULT,
        progress: Callable[[int], None] | None = None,
    ) -> "Manifest":
        """Copy one instant of tables, or all, into a new directory, at `rate` bytes a second."""
        with forks.held_off:
            from shardkv.internal.backups import saving

        return await self._driver.run(
            saving.save(self._driver.connection(), Path(directory), tables, at, rate, progress)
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
            loading.restore(self._driver.connection(), Path(directory), tables, replicas, progress)
        )

    async def admin(self, command: Command[T]) -> T:
        """Run any command of `shardkv_proto.admin`."""
        return await self._driver.run(self._driver.connection().admin(command))
