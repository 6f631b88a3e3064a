"""Decides whether transactions that read and append to lists are strictly serializable.

The method is that of Elle (Kingsbury and Alvaro), and the names of the anomalies are Adya's. No
element is appended to a key twice, so a list tells who wrote it and in what order. That gives
every pair of transactions that must come in a certain order:

    ww        the second appended after the first
    wr        the second read what the first appended
    rw        the first read a list that lacks what the second appended
    realtime  the first ended before the second began

A serial order exists exactly if those have no cycle. Where many transactions precede many others,
the edges pass through a junction, so the graph is no larger than the history.

A transaction whose outcome is unknown has committed if one that committed read its element. If
none did, it is left out, which can only make an order easier to find.
"""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Literal, NamedTuple, TypeAlias

Outcome: TypeAlias = Literal["committed", "aborted", "unknown"]
Dependency: TypeAlias = Literal["ww", "wr", "rw", "realtime"]
Elements: TypeAlias = tuple[Hashable, ...]

STARTS_MAX = 16  # Of the searches for a shorter cycle than the first one found.
SHOWN_MAX = 6

# The gravest anomaly is the one that needs the fewest kinds of edge.
_LEVELS: list[set[Dependency]] = [{"ww"}, {"ww", "wr"}, {"ww", "wr", "rw"}]
_LEVELS += [level | {"realtime"} for level in _LEVELS]


@dataclass(frozen=True, slots=True)
class Append:
    key: Hashable
    element: Hashable

    def __str__(self) -> str:
        return f"append {self.element} to {self.key}"


@dataclass(frozen=True, slots=True)
class Read:
    key: Hashable
    elements: Elements  # Empty if there is no row.

    def __str__(self) -> str:
        return f"read {self.key} = {_show(self.elements)}"


@dataclass(frozen=True, slots=True)
class Transaction:
    """Equal times count as concurrent. If the outcome is unknown, it may commit after its `end`."""

    steps: Sequence[Append | Read]
    outcome: Outcome
    start: float
    end: float
    client: str = ""

    def __str__(self) -> str:
        span = f"[{round(self.start, 6)}..{round(self.end, 6)}]"
        return f"{span} {self.client} {self.outcome}: {', '.join(map(str, self.steps))}"


@dataclass(frozen=True)
class Anomaly:
    name: str
    explanation: str
    transactions: Sequence[Transaction]  # In a cycle, each must come before the next.

    def __str__(self) -> str:
        lines = [f"  T{number} {each}" for number, each in enumerate(self.transactions, 1)]
        return "\n".join([f"{self.name}: {self.explanation}", *lines])


def find_anomaly(history: Iterable[Transaction]) -> Anomaly | None:
    """Raises ValueError if an element is appended to one key twice."""
    analysis = _Analysis(list(history))
    return next(analysis.impossible_reads(), None) or analysis.cycle()


class _Edge(NamedTuple):
    target: int
    kind: Dependency | None  # None out of a junction, where the edge into it has said.
    key: Hashable = None


class _Graph:
    """The nodes are the transactions' places in the history, and after those the junctions."""

    def __init__(self, transactions: int) -> None:
        self._transactions = transactions
        self._edges: list[list[_Edge]] = [[] for _ in range(transactions)]

    def junction(self) -> int:
        self._edges.append([])
        return len(self._edges) - 1

    def add(self, source: int, target: int, kind: Dependency | None, key: Hashable = None) -> None:
        if source != target:
            self._edges[source].append(_Edge(target, kind, key))

    def cycle(self) -> list[tuple[int, _Edge]]:
        """Transactions, each with the edge by which it leaves. Empty if there is no cycle."""
        if self._any_cycle(_LEVELS[-1]):
            for kinds in _LEVELS:
                if starts := self._any_cycle(kinds):
                    cycles = (self._shortest_cycle(start, kinds) for start in starts[:STARTS_MAX])
                    return min(cycles, key=lambda cycle: (_count(cycle, "rw"), len(cycle)))
        return []

    def _from(self, node: int, kinds: Collection[Dependency]) -> list[_Edge]:
        return [edge for edge in self._edges[node] if edge.kind is None or edge.kind in kinds]

    def _any_cycle(self, kinds: Collection[Dependency]) -> list[int]:
        nodes = range(len(self._edges))
        try:
            TopologicalSorter(
                {n: [e.target for e in self._from(n, kinds)] for n in nodes}
            ).prepare()
        except CycleError as error:
            return [node for node in error.args[1][1:] if node < self._transactions]
        return []

    def _shortest_cycle(self, start: int, kinds: Collection[Dependency]) -> list[tuple[int, _Edge]]:
        """Dijkstra's search, for the fewest rw edges and then the fewest transactions."""
        came_by: dict[int, tuple[int, _Edge]] = {}
        frontier: list[tuple[int, int, int, int]] = []
        node, rw_edges, length = start, 0, 0
        while start not in came_by:
            for slot, edge in enumerate(self._edges[node]):
                if edge.kind is None or edge.kind in kinds:
                    cost = rw_edges + (edge.kind == "rw"), length + bool(edge.kind)
                    heapq.heappush(frontier, (*cost, node, slot))
            while True:
                rw_edges, length, source, slot = heapq.heappop(frontier)
                if (edge := self._edges[source][slot]).target not in came_by:
                    break
            node, came_by[edge.target] = edge.target, (source, edge)
        path = [came_by[start]]
        while path[-1][0] != start:
            path.append(came_by[path[-1][0]])
        return [(source, edge) for source, edge in reversed(path) if edge.kind]


class _Analysis:
    def __init__(self, history: list[Transaction]) -> None:
        self._history = history
        # By key, and then by transaction or by element.
        self._appends: defaultdict[Hashable, dict[int, list[Hashable]]] = defaultdict(dict)
        self._writers: defaultdict[Hashable, dict[Hashable, int]] = defaultdict(dict)
        self._found: defaultdict[Hashable, dict[int, Elements]] = defaultdict(dict)
        self._read_back: set[tuple[Hashable, int]] = set()  # Keys, and who read its own appends.
        for number, transaction in enumerate(history):
            for step in transaction.steps:
                if isinstance(step, Append):
                    if step.element in self._writers[step.key]:
                        raise ValueError(f"the history has this twice: {step}")
                    self._writers[step.key][step.element] = number
                    self._appends[step.key].setdefault(number, []).append(step.element)
        self._committed = self._find_committed()

    def _find_committed(self) -> dict[int, None]:
        history = self._history
        unvisited = [number for number, each in enumerate(history) if each.outcome == "committed"]
        committed = set(unvisited)
        while unvisited:
            for step in history[unvisited.pop()].steps:
                if isinstance(step, Read):
                    for writer in set(map(self._writers[step.key].get, step.elements)) - committed:
                        if writer is not None and history[writer].outcome == "unknown":
                            committed.add(writer)
                            unvisited.append(writer)
        return dict.fromkeys(sorted(committed))

    def _anomaly(self, name: str, explanation: str, *numbers: int) -> Anomaly:
        return Anomaly(name, explanation, [self._history[number] for number in numbers])

    # Reads that are wrong in any order.

    def impossible_reads(self) -> Iterator[Anomaly]:
        """Only the first is sure to be right, since each check relies on those before it."""
        for number in self._committed:
            yield from self._note_reads(number)
        for key, found in self._found.items():
            furthest = max(found, key=lambda reader: len(found[reader]))
            yield from self._check_elements(key, furthest)
            for reader, elements in found.items():
                if elements != found[furthest][: len(elements)]:
                    yield from self._check_elements(key, reader)
                    what = f"T1 and T2 read lists of {key} of which neither begins the other"
                    yield self._anomaly("incompatible-order", what, reader, furthest)
                yield from self._check_last_element(key, reader)

    def _note_reads(self, number: int) -> Iterator[Anomaly]:
        """Keep what it found of each key, without its own appends."""
        own: defaultdict[Hashable, Elements] = defaultdict(tuple)
        for step in self._history[number].steps:
            if isinstance(step, Append):
                own[step.key] += (step.element,)
                continue
            if own[step.key]:
                self._read_back.add((step.key, number))
            others = step.elements[: len(step.elements) - len(own[step.key])]
            found = self._found[step.key].setdefault(number, others)
            later = self._appends[step.key].get(number, ())
            if step.elements != found + own[step.key] or any(each in found for each in later):
                what = f"T1 contradicts its own other steps with: {step}"
                yield self._anomaly("internal", what, number)

    def _check_elements(self, key: Hashable, reader: int) -> Iterator[Anomaly]:
        by_writer: defaultdict[int, list[Hashable]] = defaultdict(list)
        for element in self._found[key][reader]:
            what = f"T1 read {element} in {key}"
            if (writer := self._writers[key].get(element)) is None:
                yield self._anomaly("garbage", f"{what}, which nobody appended", reader)
            elif writer not in self._committed:
                yield self._anomaly("G1a", f"{what}, though T2 aborted", reader, writer)
            elif element in by_writer[writer]:
                yield self._anomaly("duplicate", f"{what} twice", reader, writer)
            else:
                by_writer[writer].append(element)
        for writer, elements in by_writer.items():
            if elements != (appended := self._appends[key][writer]):
                name = "G1b" if len(elements) < len(appended) else "reordered"
                what = f"T1 read {_show(elements)} of the {_show(appended)} that T2 gave {key}"
                yield self._anomaly(name, what, reader, writer)

    def _check_last_element(self, key: Hashable, reader: int) -> Iterator[Anomaly]:
        for last in self._found[key][reader][-1:]:
            writer = self._writers[key][last]
            if last != self._appends[key][writer][-1]:
                what = f"T1 read {key} as far as {last}, after which T2 appended more"
                yield self._anomaly("G1b", what, reader, writer)

    # Cycles.

    def cycle(self) -> Anomaly | None:
        graph = _Graph(len(self._history))
        for key in list(self._appends):
            self._add_dependencies(graph, key)
        self._add_real_time(graph)
        if not (cycle := graph.cycle()):
            return None
        by_rw_edges = ["G1c" if _count(cycle, "wr") else "G0", "G-single", "G2-item"]
        name = by_rw_edges[min(_count(cycle, "rw"), 2)]
        links = [
            f"T{number} -{edge.kind}{'' if edge.kind == 'realtime' else f' {edge.key}'}-> "
            for number, (_, edge) in enumerate(cycle, 1)
        ]
        return self._anomaly(
            f"{name}-realtime" if _count(cycle, "realtime") else name,
            f"each must come before the next in {''.join(links)}T1",
            *(number for number, _ in cycle),
        )

    def _add_dependencies(self, graph: _Graph, key: Hashable) -> None:
        found = self._found[key]
        order = [self._writers[key][each] for each in max(found.values(), key=len, default=())]
        for earlier, later in pairwise(order):
            graph.add(earlier, later, "ww", key)
        # Those whose elements nobody read come after all the others, in any order.
        seen = set(order)
        unseen = [
            each for each in self._appends[key] if each in self._committed and each not in seen
        ]
        # Through a junction, one of them that had read the whole list would precede itself.
        first = next((n for n in unseen if n in found and len(found[n]) == len(order)), None)
        kind: Dependency | None = None
        if first is not None:
            kind = "ww" if (key, first) in self._read_back else "rw"
        after = graph.junction() if first is None else first
        for writer in unseen:
            graph.add(after, writer, kind, key)
            if order:
                graph.add(order[-1], writer, "ww", key)
        for reader, elements in found.items():
            if elements:
                graph.add(order[len(elements) - 1], reader, "wr", key)
            graph.add(
                reader, order[len(elements)] if len(elements) < len(order) else after, "rw", key
            )

    def _add_real_time(self, graph: _Graph) -> None:
        """A chain of junctions, one for each moment at which a transaction ended."""
        history = self._history
        ends = sorted(
            (each.end, n) for n, each in enumerate(history) if each.outcome == "committed"
        )
        moments = [graph.junction() for _ in ends]
        for (_, number), moment in zip(ends, moments, strict=True):
            graph.add(number, moment, "realtime")
        for earlier, later in pairwise(moments):
            graph.add(earlier, later, None)
        for number in self._committed:
            if ended := bisect_left(ends, (history[number].start, -1)):
                graph.add(moments[ended - 1], number, None)


def _count(cycle: list[tuple[int, _Edge]], kind: Dependency) -> int:
    return sum(edge.kind == kind for _, edge in cycle)


def _show(elements: Sequence[Hashable]) -> str:
    hidden = ["..."] if len(elements) > SHOWN_MAX else []
    return f"[{' '.join(map(str, [*hidden, *elements[-SHOWN_MAX:]]))}]"
