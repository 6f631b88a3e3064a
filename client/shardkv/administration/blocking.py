"""The blocking client. Generated from aio.py by `make blocking`: edit that file."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from shardkv.internal import forks
from shardkv.internal.drivers.blocking import Driver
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

    def status(self) -> ClusterStatus:
        return self.admin(admin.GetStatus())

    def verify(self, table: str | None = None, *, repair: bool = False) -> Verification:
        """Read and compare the copies of every partition, however long that takes."""
        return self.admin(admin.Verify(table, repair=repair))

    def backup(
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

        return self._driver.run(
            saving.save(self._driver.connection(), Path(directory), tables, at, rate, progress)
        )

    def restore(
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

        return self._driver.run(
            loading.restore(self._driver.connection(), Path(directory), tables, replicas, progress)
        )

    def admin(self, command: Command[T]) -> T:
        """Run any command of `shardkv_proto.admin`."""
        return self._driver.run(self._driver.connection().admin(command))
