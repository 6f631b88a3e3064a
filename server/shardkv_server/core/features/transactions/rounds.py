"""Group commit for a whole node: when its participants take their steps.

An entry costs far more than a step in it, and votes and commit records trickle in from everywhere.
So a busy node logs in *rounds*: each participant that has something to log makes one entry, and the
next round begins when those have committed. A step that logs nothing waits for no round.
"""

from typing import Generic, TypeVar

from shardkv_server.core.runtime import Runtime, ticks

BUSY_ENTRIES = 2  # A smaller round is not waited for, since few transactions are under way.
ROUND_TICKS_MAX = ticks(0.05)  # So that a stalled partition holds up no other for long.

P = TypeVar("P")


class Rounds(Generic[P]):
    def __init__(self, runtime: Runtime) -> None:
        self.quiet: dict[P, None] = {}  # They have steps that need no entry,
        self.logging: dict[P, None] = {}  # and steps that do.
        self.busy: dict[P, None] = {}  # They hold or await locks, and so get ticks.
        self._runtime = runtime
        self._uncommitted: set[object] = set()  # Of this round's entries.
        self._entries = self._until_tick = 0

    @property
    def is_due(self) -> bool:
        return bool(self.quiet) or (bool(self.logging) and self._has_ended)

    @property
    def _has_ended(self) -> bool:
        is_awaited = self._uncommitted and self._entries >= BUSY_ENTRIES
        return not is_awaited or self._runtime.ticks >= self._until_tick

    def take(self) -> tuple[list[P], bool]:
        """Who is to act now, and whether in a new round. All that could yet join one goes first."""
        runtime = self._runtime
        if self.quiet or runtime.id in runtime.effects.messages or not self.is_due:
            due, self.quiet, is_round = self.quiet, {}, False
        else:
            due, self.logging, is_round = self.logging, {}, True
            self._uncommitted, self._entries = set(), 0
            self._until_tick = runtime.ticks + ROUND_TICKS_MAX
        self.busy |= due
        return list(due), is_round

    def on_proposed(self, entry: object) -> None:
        self._uncommitted.add(entry)
        self._entries += 1

    def on_settled(self, entry: object, committed: bool) -> None:
        self._uncommitted.discard(entry)
