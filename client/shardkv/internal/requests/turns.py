"""One client's transactions take turns at the rows that they have fought over.

Of those that read and then write a row at one time, only one can commit, and the nodes work as hard
for the others. So after a conflict a transaction queues here for its rows. It is only a courtesy:
no result rests on it, and a turn that is not given back lapses.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from shardkv.internal.requests.runtime import Future, Loop, Timer

TURN_SECONDS_MAX = 1.0

RowName: TypeAlias = tuple[str, bytes]  # A table's name, and a plain position.


@dataclass(slots=True, eq=False)
class Turn:
    rows: Sequence[RowName]
    begun: Future[None]
    timer: Timer | None = None  # It ends the wait, and then the turn.


class Turns:
    def __init__(self) -> None:
        self.taken: set[RowName] = set()
        self._current: set[Turn] = set()
        self._waiting: dict[Turn, None] = {}  # Oldest first.

    async def take(self, loop: Loop, rows: Sequence[RowName], wait_s: float) -> Turn:
        """Wait until all the rows are free at once. After `wait_s`, go ahead all the same."""
        turn = Turn(rows, loop.create_future())
        if self.taken.isdisjoint(rows):
            self._begin(loop, turn)
        else:
            self._waiting[turn] = None
            turn.timer = loop.call_later(wait_s, partial(self._stop_waiting, turn))
        try:
            await turn.begun
        except BaseException:  # It may be cancelled just as its turn has come.
            self.give_back(loop, turn)
            raise
        return turn

    def give_back(self, loop: Loop, turn: Turn) -> None:
        if turn not in self._current:
            return
        assert turn.timer
        turn.timer.cancel()
        self._current.remove(turn)
        self.taken.difference_update(turn.rows)
        for each in list(self._waiting):
            if not each.begun.done() and self.taken.isdisjoint(each.rows):
                self._begin(loop, each)

    def _begin(self, loop: Loop, turn: Turn) -> None:
        self._stop_waiting(turn)
        self._current.add(turn)
        self.taken.update(turn.rows)
        turn.timer = loop.call_later(TURN_SECONDS_MAX, partial(self.give_back, loop, turn))

    def _stop_waiting(self, turn: Turn) -> None:
        self._waiting.pop(turn, None)
        if turn.timer:
            turn.timer.cancel()
        if not turn.begun.done():
            turn.begun.set_result(None)
