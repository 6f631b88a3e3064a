"""The rows that transactions have locked in one partition, as its leader knows them.

A lock is let go in two steps. Writers work at the end of the log, so for them it ends when its
resolution is proposed. Readers see only what has committed, so for them it ends when that commits.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TypeAlias

from msgspec import Struct
from msgspec.msgpack import Decoder, encode

from shardkv_proto.limits import INT_MAX
from shardkv_server.core.partition.uncommitted import Backlog
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.runtime import ticks
from shardkv_server.core.storage.sections import LOCKS, PREFIX_BYTES

NODE_LOCKS_MAX = 50_000
NODE_LOCKED_BYTES_MAX = 32 << 20
WAITERS_MAX = 2_000  # In one partition.
WAIT_TICKS = ticks(1.0)

LOCKED = "has a row that a transaction has locked"

Resume: TypeAlias = Callable[[bool], None]  # Learns that the row is free, or that it waits no more.


class Lock(Struct, eq=False, gc=False):
    position: bytes

    # As stored.
    attempt: int
    age: int  # The lower is the older.
    stamp: int  # The commit version will be at least this.
    home_layout: int
    home_position: bytes
    changes: bool  # Otherwise it only keeps a condition true, and holds up no reader.
    row: bytes | None  # What the row becomes, but for its version.

    is_logged: bool = True  # A home keeps its own in memory.
    size_bytes: int = 0  # Its part of what resolving it will take, which nothing can hold back.
    since_tick: int = 0
    is_inherited: bool = False  # From an earlier primary.
    is_settled: bool = False  # Its resolution has committed.

    def encode(self) -> bytes:
        home = self.home_layout, self.home_position
        return encode((self.attempt, self.age, self.stamp, *home, self.changes, self.row))


_decode = Decoder(tuple[int, int, int, int, bytes, bool, bytes | None]).decode


class Locks:
    def __init__(self, copy: Copy, backlog: Backlog) -> None:
        """Raises `Damaged`."""
        self.held: dict[bytes, Lock] = {}  # For writers. Oldest first.
        self.unsettled: dict[bytes, list[Lock]] = {}  # For readers: those that change their rows.
        self._copy, self._runtime, self._backlog = copy, copy.runtime, backlog
        self._waiters: dict[bytes, list[tuple[Resume, int]]] = {}  # Each with its last tick.
        self._waiting = 0
        self.hurry: Callable[[], None] = lambda: None  # For whoever has to wait for one.
        for key, stored in list(copy.items(LOCKS)):
            lock = Lock(key[PREFIX_BYTES:], *_decode(stored))
            lock.is_inherited, lock.size_bytes = True, len(stored)
            self.take(lock)

    @property
    def is_full(self) -> bool:
        backlog = self._backlog
        return backlog.locks >= NODE_LOCKS_MAX or backlog.locked_bytes >= NODE_LOCKED_BYTES_MAX

    def take(self, lock: Lock) -> None:
        lock.since_tick = self._runtime.ticks
        self.held[lock.position] = lock
        if lock.changes:
            self.unsettled.setdefault(lock.position, []).append(lock)
            self._backlog.unsettled_locks += 1
        self._account(lock, 1)

    def release(self, lock: Lock) -> list[Resume]:
        """For writers. Returns those who wait, to be resumed once the entry is proposed."""
        del self.held[lock.position]
        self._account(lock, -1)
        if lock.position not in self._waiters:
            return []
        waiters = self._waiters.pop(lock.position)
        self._waiting -= len(waiters)
        return [resume for resume, _ in waiters]

    def settle(self, lock: Lock) -> None:
        """For readers."""
        if lock.is_settled:
            return
        lock.is_settled = True
        if lock.changes:
            self._backlog.unsettled_locks -= 1
            locks = self.unsettled[lock.position]
            locks.remove(lock)
            if not locks:
                del self.unsettled[lock.position]

    def _account(self, lock: Lock, sign: int) -> None:
        self._backlog.locks += sign
        self._backlog.locked_bytes += sign * lock.size_bytes

    # Readers. Of a row's unsettled locks, the first is the oldest.

    def at(self, positions: Iterable[bytes]) -> list[Lock]:
        unsettled = self.unsettled
        return [unsettled[position][0] for position in positions if position in unsettled]

    def between(self, start: bytes, end: bytes) -> Iterator[Lock]:
        return (locks[0] for position, locks in self.unsettled.items() if start <= position < end)

    @property
    def changes_above(self) -> int:
        """A version that lies below every change which a lock may yet make."""
        if not self.unsettled:
            return INT_MAX
        return min([locks[0].stamp for locks in self.unsettled.values()]) - 1

    def stamp_to_note(self, locks: Iterable[Lock]) -> int:
        """For a read that has passed these locks by: all that it has not seen lies above this."""
        return min([self._copy.progress.version, *(lock.stamp - 1 for lock in locks)])

    def predate(self, stamp: int) -> bool:
        """Whether any lock was taken by then. `stamp` is the node's highest at some moment."""
        return any(lock.stamp <= stamp for lock in self.held.values())

    def await_home(self, layout: int) -> bool:
        """Whether any, even one whose resolution may yet be lost, has its home in a layout."""
        locks = chain(self.held.values(), *self.unsettled.values())
        return any(lock.home_layout == layout for lock in locks)

    # Writers.

    def blocks(self, position: bytes) -> bool:
        return position in self.held

    def first_held(self, start: bytes, end: bytes) -> bytes:
        """The first locked position in an interval, or else its end."""
        return min((position for position in self.held if start <= position < end), default=end)

    def wait(self, position: bytes, resume: Resume) -> None:
        if self._waiting >= WAITERS_MAX:
            resume(False)
            return
        self._waiters.setdefault(position, []).append((resume, self._runtime.ticks + WAIT_TICKS))
        self._waiting += 1
        self.hurry()

    @property
    def has_waiters(self) -> bool:
        return self._waiting > 0

    def waiting_at(self, position: bytes) -> int:
        return len(self._waiters.get(position, ()))

    def dismiss_waiters(self, before_tick: int = INT_MAX) -> None:
        for position, waiters in list(self._waiters.items()):
            while waiters and waiters[0][1] < before_tick:
                self._waiting -= 1
                waiters.pop(0)[0](False)
            if not waiters:
                del self._waiters[position]

    def close(self) -> None:
        self.dismiss_waiters()
        for lock in list(self.held.values()):
            self.release(lock)
            self.settle(lock)
