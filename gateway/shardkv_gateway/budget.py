"""The memory that a port spends on its callers, all of them together.

Each connection has an account, with two kinds of charge.

- Its **overhead** is what it costs to stay open. When that room is used up, a new connection takes
  the place of one that has fallen silent, or is refused.
- What it **holds** is its requests, from their first byte until they are answered, and its replies
  until they have left. An account may hold no more than it leaves free for the others, which is
  the dynamic threshold of a switch's shared buffer. So large messages never crowd out smaller
  ones, and the smallest are always served.

A caller is **stalled** if memory waits on it and it moves next to nothing. It is cut off soon if
others are short of room, and later in any case. Time is counted in beats, which a frozen process
does not get.
"""

import asyncio
import ctypes
import gc
from collections.abc import Callable
from functools import partial

from shardkv_net import wire

OVERHEAD_BYTES_MAX = 64 << 20
ROUTER_OVERHEAD_BYTES_MAX = 160 << 20  # It has no rows to keep, and every client's map to serve.
HELD_BYTES_MAX = 32 << 20
ALLOWANCE_BYTES = 16 << 10  # An account may hold this much however little is free.
OVERDRAFT_BYTES_MAX = 4 << 20  # For what was read before it could be refused.

PROGRESS_BYTES_MIN = 16 << 10
STALL_BEATS_MAX = 30
STALL_BEATS_MAX_WHEN_SHORT = 3
ROOM_WAIT_SECONDS = 6.0  # Long enough for stalled callers to be cut off.

OVERLOADED = "the server is overloaded: its callers hold all the memory that it has for them"

_TRIM_BYTES = 8 << 20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)  # Only glibc has it.


class Budget:
    def __init__(self, held_bytes_max: int = HELD_BYTES_MAX) -> None:
        self.held_bytes_max = held_bytes_max
        self.held_bytes = 0
        self.overhead_bytes_max = OVERHEAD_BYTES_MAX
        self.overhead_bytes = 0
        self.accounts: set[Account] = set()
        self.is_short = False  # Someone has been denied room since the last beat.
        self.waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._silent: list[Account] = []
        self._is_admitting = False
        self._peak_bytes = 0  # Of the overhead.
        self._was_short = False
        self._next_beat: asyncio.TimerHandle | None = None

    def add(self, account: "Account") -> None:
        self.accounts.add(account)
        self._beat_later()

    def make_room(self, overhead_bytes: int) -> bool:
        while self.overhead_bytes + overhead_bytes > self.overhead_bytes_max:
            if not self._silent:
                return False
            if (account := self._silent.pop()).is_silent:
                account.cut()
        return True

    def admit_waiters_soon(self) -> None:
        """Not at once, since room is often released only to be taken again in another form."""
        if not self._is_admitting:
            self._is_admitting = True
            asyncio.get_running_loop().call_soon(self._admit_waiters)

    def _admit_waiters(self) -> None:
        self._is_admitting = False
        for waiter, take in self.waiters.items():
            if not waiter.done() and take():
                waiter.set_result(None)

    def _beat_later(self) -> None:
        if self._next_beat is None and self.accounts:
            self._next_beat = asyncio.get_running_loop().call_later(wire.BEAT_SECONDS, self._beat)

    def _beat(self) -> None:
        is_short, self.is_short = self.is_short or bool(self.waiters), False
        self._trim(is_short)
        for account in list(self.accounts):
            account.beat(STALL_BEATS_MAX_WHEN_SHORT if is_short else STALL_BEATS_MAX)
        silent = (each for each in self.accounts if each.is_silent)
        self._silent = sorted(silent, key=lambda account: account.silent_beats)
        self._next_beat = None
        self._beat_later()

    def _trim(self, is_short: bool) -> None:
        """Give the system back what a crowd has freed, while it presses and once it has left."""
        if is_short or self._was_short:
            _malloc_trim(0)
        # The crowd has not left while it holds much.
        self._was_short = is_short or (self._was_short and self.held_bytes >= _TRIM_BYTES)
        self._peak_bytes = max(self._peak_bytes, self.overhead_bytes)
        if self._peak_bytes - self.overhead_bytes >= _TRIM_BYTES:
            self._peak_bytes = self.overhead_bytes
            asyncio.get_running_loop().call_later(wire.BEAT_SECONDS, _collect)


def _collect() -> None:
    """Calls that were cut short end a moment after their connections, and leave cycles behind."""
    gc.collect()
    _malloc_trim(0)


class Account:
    """Its owner counts what moves, and says when it is the server that keeps the caller waiting."""

    def __init__(self, budget: Budget, hang_up: Callable[[], object]) -> None:
        self.hang_up = hang_up
        self.address = ""  # The caller's IP address.
        self.moved_bytes = 0  # Received and sent.
        self.is_held_up = False
        self.held_bytes = 0
        self.silent_beats = 0
        self._budget = budget
        self._overhead_bytes = 0
        self._buffered_bytes = 0  # Of what is held, that which waits on the caller.
        self._is_open = True
        self._stalled_beats = 0
        self._beat_mark = self._progress_mark = 0
        budget.add(self)

    @property
    def is_silent(self) -> bool:
        is_still = self.moved_bytes == self._beat_mark
        return is_still and self.silent_beats > STALL_BEATS_MAX_WHEN_SHORT

    def grow(self, overhead_bytes: int) -> bool:
        """Add to the overhead, if there is room."""
        if self._budget.make_room(overhead_bytes) and self._is_open:
            self._overhead_bytes += overhead_bytes
            self._budget.overhead_bytes += overhead_bytes
            return True
        return False

    def shrink(self, overhead_bytes: int) -> None:
        if self._is_open:
            self._overhead_bytes -= overhead_bytes
            self._budget.overhead_bytes -= overhead_bytes

    def has_room(self, size_bytes: int, spare_bytes: int = 0) -> bool:
        budget, wanted = self._budget, self.held_bytes + size_bytes
        left_bytes = budget.held_bytes_max - budget.held_bytes - size_bytes
        if (wanted <= left_bytes and spare_bytes <= left_bytes) or wanted <= ALLOWANCE_BYTES:
            return True
        budget.is_short = True
        return False

    def take(self, size_bytes: int, spare_bytes: int = 0) -> bool:
        """Hold more, if there is room."""
        is_small = self.held_bytes + size_bytes <= ALLOWANCE_BYTES
        if not (is_small or self.has_room(size_bytes, spare_bytes)):
            return False
        self.held_bytes += size_bytes
        self._budget.held_bytes += size_bytes
        return True

    async def wait_to_take(self, size_bytes: int) -> bool:
        """As `take`, but False only if no room is made in good time.

        Those who wait are the first to any room, so they leave some for those who try again.
        """
        take = partial(self.take, size_bytes, min(4 * size_bytes, self._budget.held_bytes_max // 4))
        if take():
            return True
        waiter = asyncio.get_running_loop().create_future()
        self._budget.waiters[waiter] = take
        try:
            await asyncio.wait([waiter], timeout=ROOM_WAIT_SECONDS)
        except asyncio.CancelledError:
            if not waiter.cancel():
                self.release(size_bytes)
            raise
        finally:
            del self._budget.waiters[waiter]
        return waiter.done()

    def release(self, size_bytes: int) -> None:
        if size_bytes > self.held_bytes:  # It has been written off.
            size_bytes = self.held_bytes
        self.held_bytes -= size_bytes
        self._budget.held_bytes -= size_bytes
        if self._budget.waiters:
            self._budget.admit_waiters_soon()

    def set_buffered(self, size_bytes: int) -> None:
        """Hold what is in memory already. Past the overdraft, that costs the connection."""
        budget, more_bytes = self._budget, size_bytes - self._buffered_bytes
        if not more_bytes or not self._is_open:
            return
        self._buffered_bytes = size_bytes
        if more_bytes < 0:
            self.release(-more_bytes)
            return
        self.held_bytes += more_bytes
        budget.held_bytes += more_bytes
        is_overdrawn = budget.held_bytes > budget.held_bytes_max + OVERDRAFT_BYTES_MAX
        if is_overdrawn and size_bytes > ALLOWANCE_BYTES:
            self.cut()

    def move_to(self, budget: Budget) -> None:
        self._budget.accounts.remove(self)
        for each, sign in ((self._budget, -1), (budget, 1)):
            each.held_bytes += sign * self.held_bytes
            each.overhead_bytes += sign * self._overhead_bytes
        self._budget = budget
        budget.add(self)

    def cut(self) -> None:
        if self._is_open:
            self.close()
            self.hang_up()

    def close(self) -> None:
        """Requests that are still being worked on stay charged until they are released."""
        if self._is_open:
            self.set_buffered(0)
            self.shrink(self._overhead_bytes)
            self._is_open, self._stalled_beats = False, 0

    def beat(self, stall_beats_max: int) -> None:
        self._stalled_beats += 1
        if not self._is_open:
            if not self.held_bytes or self._stalled_beats > STALL_BEATS_MAX:
                self.release(self.held_bytes)  # A request that is never answered is written off.
                self._budget.accounts.remove(self)
            return
        moved_bytes = self.moved_bytes
        is_silent = moved_bytes == self._beat_mark and not self.is_held_up
        self.silent_beats = self.silent_beats + 1 if is_silent else 0
        self._beat_mark = moved_bytes
        is_awaited = self._buffered_bytes > ALLOWANCE_BYTES and not self.is_held_up
        if not is_awaited or moved_bytes - self._progress_mark >= PROGRESS_BYTES_MIN:
            self._stalled_beats, self._progress_mark = 0, moved_bytes
        elif self._stalled_beats >= stall_beats_max:
            self.cut()
