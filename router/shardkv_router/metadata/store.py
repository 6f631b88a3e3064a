"""The contract of a metadata store.

Records are bytes under keys. Every write that changes any raises one revision by one, and a reader
only ever sees the records of a single revision. Calls block, for a bounded time, and are made from
one thread at a time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from shardkv_proto.errors import Error
from shardkv_proto.records import Router

REBUILDING_KEY = "rebuilding"  # Present only between the first and last writes of a recovery.


class Conflict(Error):
    """The revision has moved on, or the writer's term has ended. Nothing was written."""


class StoreLost(Error):
    """The store did not answer. A write may have taken effect, or may still."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    revision: int = 0
    records: Mapping[str, bytes] = field(default_factory=dict)

    def after(self, changes: Mapping[str, bytes], revision: int) -> "Snapshot":
        """With records changed, where empty bytes delete one."""
        records = {**self.records, **changes}
        for key, data in changes.items():
            if not data:
                del records[key]
        return Snapshot(revision, records)


@dataclass(frozen=True, slots=True)
class Election:
    routers: tuple[Router, ...]  # All that are alive. The first is the controller.
    term: str | None  # If that is the caller: a name for its term, never used again.


class MetadataStore(Protocol):
    description: str  # For an operator.

    def watch(self, wake: Callable[[], None]) -> None:
        """Have `wake` called, from any thread, once the last `read` or `elect` is out of date."""

    def read(self, known: Snapshot) -> Snapshot:
        """A snapshot no older than `known`, which saves reading what has not changed."""

    def elect(self, candidate: Router) -> Election:
        """Stand for election, unless standing already, and see how it has gone."""

    def write(
        self, term: str, base: Snapshot, changes: Mapping[str, bytes], leap_to: int = 0
    ) -> Snapshot:
        """Make all the changes or none: only within the term, and only on the latest snapshot.

        With no changes it checks both conditions, and leaves the revision as it is. A recovery
        gives `leap_to`, the least revision that the changes may make.
        """

    def close(self) -> None:
        """Leave the election at once."""
