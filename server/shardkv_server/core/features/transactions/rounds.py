"""Group commit for a whole node: when its participants take their steps.

An entry costs far more than a step in it, and votes and commit records trickle in from everywhere.
So a busy node logs in *rounds*: each participant that has something to log makes one entry. The
next round begins a little after those have committed, so that it takes in the votes which the other
nodes' rounds have just sent. A step that logs nothing waits for no round.
"""

from math import inf
from typing import Generic, TypeVar

from shardkv_server.core.runtime import Runtime

BUSY_STEPS = 4  # Unless a round has lately had so many, none is waited for.
ROUND_S_MAX = 0.05  # So that a stalled partition holds up no other for long.
LINGER_SHARE, LINGER_S_MAX = 0.5, 0.004  # Of the time that the last round took.

P = TypeVar("P")


class Rounds(Generic[P]):
    def __init__(self, runtime: Runtime) -> None:
        self.quiet: dict[P, None] = {}  # They have steps that need no entry,
        self.logging: dict[P, None] = {}  # and steps that do.
        self.busy: dict[P, None] = {}  # They hold or await locks, and so get ticks.
        self._runtime, self._clock = runtime, runtime.clock
        self._uncommitted: set[object] = set()  # Of this round's entries.
        self._steps = 0
        self._began_at = self._next_at = self._busy_until = -inf

    @property
    def is_due(self) -> bool:
        return bool(self.quiet) or (bool(self.logging) and self._clock.now() >= self._next_at)

    @property
    def due_in_s(self) -> float | None:
        """If only time has to pass. A round that stalls is ended by a tick."""
        is_lingering = self.logging and not self._uncommitted
        return max(self._next_at - self._clock.now(), 0) if is_lingering else None

    def take(self) -> tuple[list[P], bool]:
        """Who is to act now, and whether in a new round. All that could yet join one goes first."""
        runtime = self._runtime
        if self.quiet or runtime.id in runtime.effects.messages:
            due, self.quiet, is_round = self.quiet, {}, False
        else:
            due, self.logging, is_round = self.logging, {}, True
            self._uncommitted, self._steps, self._began_at = set(), 0, self._clock.now()
        self.busy |= due
        return list(due), is_round

    def on_proposed(self, entry: object, steps: int) -> None:
        self._uncommitted.add(entry)
        self._steps += steps
        if self._steps >= BUSY_STEPS:
            self._busy_until = self._began_at + ROUND_S_MAX
        if self._began_at < self._busy_until:
            self._next_at = self._began_at + ROUND_S_MAX

    def on_settled(self, entry: object, committed: bool) -> None:
        if entry not in self._uncommitted:
            return
        self._uncommitted.remove(entry)
        if not self._uncommitted and self._began_at < self._busy_until:
            now = self._clock.now()
            self._next_at = now + min((now - self._began_at) * LINGER_SHARE, LINGER_S_MAX)
