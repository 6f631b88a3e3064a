"""Decides whether a history of concurrent operations could have happened one at a time.

A history is linearizable if its operations have an order that a sequential model accepts, in which
whatever ended before another began comes first. An operation that never ended is *open*: it may
take effect at any time after it began, or never.

The search is Wing and Gong's, depth first, remembering where it has been as Lowe's does. Four
things keep it short:

- Operations are numbered by when they ended, so a point in the search is the first one not yet
  placed and the few later ones that are. A step costs the same however long the history is.
- A read that the present state satisfies is placed at once, with no alternative.
- Having spent more open operations to reach the same point is never better.
- Of several equal open operations, only the oldest unspent one is tried.

The problem is NP-complete, so the search has a budget, and running out is not a pass. Keys are
independent: check each one's history apart.
"""

from bisect import bisect_right, insort
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

StateT = TypeVar("StateT", bound=Hashable)
CallT = TypeVar("CallT", bound=Hashable)
ResultT = TypeVar("ResultT")

POINTS_MAX = 2_000_000
SHOWN_MAX = 8


@dataclass(frozen=True, slots=True)
class Operation(Generic[CallT, ResultT]):
    """An open operation has no `end` and no `result`. Equal times count as concurrent."""

    call: CallT
    result: ResultT | None
    start: float
    end: float | None
    client: str = ""

    def __post_init__(self) -> None:
        if self.end is not None and self.end < self.start:
            raise ValueError(f"an operation cannot end before it starts: {self}")

    def __str__(self) -> str:
        end, result = ("", "?") if self.end is None else (round(self.end, 6), self.result)
        return f"[{round(self.start, 6)}..{end}] {self.client} {self.call} -> {result}"


class Model(Protocol[StateT, CallT, ResultT]):
    """How the object behaves when it is used by one caller at a time."""

    @property
    def initial(self) -> StateT: ...

    def step(self, state: StateT, operation: Operation[CallT, ResultT]) -> StateT | None:
        """The state afterwards, or None if the operation cannot give its result in this state.

        For an open operation: the state if it takes effect now. None is never a state.
        """

    def only_reads(self, operation: Operation[CallT, ResultT]) -> bool:
        """Whether the operation, given its result, changed nothing. False is always safe."""


@dataclass(frozen=True)
class Violation:
    """The furthest that any order gets. The history up to the end of `stuck` is already wrong."""

    stuck: Operation[Any, Any]
    before: list[Operation[Any, Any]]  # The end of one such order.
    state: Hashable
    concurrent: list[Operation[Any, Any]]  # What else could have been placed next.

    def __str__(self) -> str:
        lines = [f"no order explains {self.stuck}", f"  the best one reaches {self.state} after"]
        lines += [f"    {operation}" for operation in self.before] or ["    nothing"]
        if self.concurrent:
            lines += [f"  and none of these {len(self.concurrent)} concurrent operations helps"]
            lines += [f"    {operation}" for operation in self.concurrent[-SHOWN_MAX:]]
        return "\n".join(lines)


class Undecided(Exception):
    """The search ran out of budget, so the history is known neither to be right nor wrong."""


def find_violation(
    model: Model[StateT, CallT, ResultT],
    history: Iterable[Operation[CallT, ResultT]],
    points_max: int = POINTS_MAX,
) -> Violation | None:
    """None if the history is linearizable, and otherwise where it fails."""
    return _Search(model, list(history)).run(points_max)


class _Point(NamedTuple):
    first: int  # The first ended operation that is not placed yet.
    placed: int  # Bit i: ended operation `first + i` is placed.
    spent: int  # Bit i: open operation i is placed.
    state: Any
    previous: "_Point | None" = None
    by: Operation[Any, Any] | None = None


class _Search:
    def __init__(self, model: Model[Any, Any, Any], history: list[Operation[Any, Any]]) -> None:
        self._model = model
        ended = [(op.end, op) for op in history if op.end is not None]
        ended.sort(key=lambda pair: pair[0])
        self._ends = [end for end, _ in ended]
        self._ended = [op for _, op in ended]
        self._reads = [model.only_reads(op) for op in self._ended]
        self._open = [op for op in history if op.end is None and not model.only_reads(op)]
        self._open.sort(key=lambda op: op.start)
        self._running = list(self._running_at_each_end())
        self._visited: dict[tuple[int, int, Hashable], list[int]] = {}

    def run(self, points_max: int) -> Violation | None:
        furthest = _Point(0, 0, 0, self._model.initial)
        stack = [iter([furthest])]
        points = 0
        while stack:
            point = next(stack[-1], None)
            if point is None:
                stack.pop()
                continue
            if point.first == len(self._ended):
                return None
            if point.first > furthest.first:
                furthest = point
            if (points := points + 1) > points_max:
                raise Undecided(
                    f"gave up after {points_max:,} steps, at {self._ended[furthest.first]}"
                )
            stack.append(self._successors(point))
        return self._explain(furthest)

    def _running_at_each_end(self) -> Iterator[tuple[int, ...]]:
        waiting = sorted(range(len(self._ended)), key=lambda i: -self._ended[i].start)
        running: list[int] = []
        for end in self._ends:
            while waiting and self._ended[waiting[-1]].start <= end:
                insort(running, waiting.pop())
            yield tuple(running)
            del running[0]

    def _candidates(self, point: _Point) -> list[int]:
        return [i for i in self._running[point.first] if not point.placed >> (i - point.first) & 1]

    def _open_candidates(self, point: _Point) -> list[int]:
        begun = bisect_right(self._open, self._ends[point.first], key=lambda op: op.start)
        oldest = {self._open[i].call: i for i in reversed(range(begun)) if not point.spent >> i & 1}
        return list(oldest.values())

    def _successors(self, point: _Point) -> Iterator[_Point]:
        step, state = self._model.step, point.state
        candidates = self._candidates(point)
        for i in candidates:
            if self._reads[i] and step(state, self._ended[i]) == state:
                yield from self._unvisited([self._place(point, i, state)])
                return
        for i in candidates:
            if (after := step(state, self._ended[i])) is not None:
                yield from self._unvisited([self._place(point, i, after)])
        # All are marked before any is explored, so that the thriftiest way to a state comes first.
        yield from self._unvisited(
            _Point(point.first, point.placed, point.spent | 1 << i, after, point, self._open[i])
            for i in self._open_candidates(point)
            if (after := step(state, self._open[i])) is not None
        )

    def _place(self, point: _Point, i: int, state: Hashable) -> _Point:
        placed = point.placed | 1 << (i - point.first)
        run = (placed ^ (placed + 1)).bit_length() - 1  # The number of trailing ones.
        return _Point(point.first + run, placed >> run, point.spent, state, point, self._ended[i])

    def _unvisited(self, points: Iterable[_Point]) -> list[_Point]:
        new = []
        for point in points:
            visits = self._visited.setdefault((point.first, point.placed, point.state), [])
            if all(spent & ~point.spent for spent in visits):
                visits.append(point.spent)
                new.append(point)
        return new

    def _explain(self, furthest: _Point) -> Violation:
        before: list[Operation[Any, Any]] = []
        point = furthest
        while point.previous and point.by and len(before) < SHOWN_MAX:
            before.insert(0, point.by)
            point = point.previous
        stuck, *others = [self._ended[i] for i in self._candidates(furthest)]
        others += [self._open[i] for i in self._open_candidates(furthest)]
        return Violation(stuck, before, furthest.state, sorted(others, key=lambda op: op.start))
