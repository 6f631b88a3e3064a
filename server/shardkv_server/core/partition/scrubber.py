"""Walking the data file, over and over, and having whatever is wrong in it made anew.

A walk tests each record's checksum, that it can be found by its key, and that the records add up
to their running sums. What no copy or index can be made anew for raises `Damaged`, and then the
whole file is replaced.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from shardkv_server.core.partition.hosted import HostedPartition
from shardkv_server.core.partition.idempotency import IdempotencyRecords
from shardkv_server.core.partition.rows import Rows
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.runtime import TICK_S, Runtime, Steps
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.prefetch import Gate, Needs, Prefetcher
from shardkv_server.core.storage.sections import KeyRange, Kind
from shardkv_server.core.storage.store import Damaged, Span, Store
from shardkv_server.core.storage.tallies import Tally

STEP_ITEMS = 250
STEP_BYTES = 256 << 10
_STEP_S_MIN, _STEP_S_MAX = 0.000_02, 0.25  # What a step is charged, whatever the clock says.

# Damage is likeliest to be there after a restart, so the first pass is made in a hurry. The node
# waits for it, up to a point.
START_S_MAX = 5.0
FIRST_PASS_SHARE = 0.5
SHARE = 0.03  # Of the node's time, during any later pass.

# A pass that was quick is soon repeated.
REST_FACTOR = 100
PERIOD_S_MIN, PERIOD_S_MAX = 3.0, 30.0

STRIKES_MAX = 3  # A copy that is found damaged so often in a row is let down by the file itself.

_NODE_WIDE = [section for section in sections.ALL if section.kind is not Kind.PARTITIONED]
_MISCOUNTED = "the records do not add up to their running sum"


def check_own_records(store: Store) -> None:
    """Before a node believes what it has stored about itself. Raises `Damaged`."""
    for section in sections.OWN:
        expected = store.tallies.total(*section.keys)
        if expected and expected != Tally.of([*store.items(*section.keys)]):
            raise Damaged(section.prefix, _MISCOUNTED)


class Scrubber:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        prefetcher: Prefetcher,
        rows: Rows,
        idempotency: IdempotencyRecords,
        partitions: Mapping[int, HostedPartition],
    ) -> None:
        self.finished_at: float | None = None  # The last complete pass.
        self.passes = 0
        self._runtime, self._store, self._partitions = runtime, store, partitions
        self._rows, self._idempotency = rows, idempotency
        self._cursor = sections.FIRST
        self.started_at = self._begins_at = runtime.clock.now()
        self._spent_s = 0.0  # On this pass.
        self._credit_s = 0.0
        self._gate = Gate(prefetcher, self._on_fetched)
        self._asked_at = self._waited_s = 0.0  # For the disk, which is charged to the step.
        self._strikes: Counter[int] = Counter()  # By partition.
        self._struck: set[int] = set()  # In this pass.
        for section in _NODE_WIDE:
            store.tallies.track(*section.keys)

    def start(self) -> None:
        while not self.passes and self._spent_s < START_S_MAX:
            self._go_on()

    def tick(self) -> None:
        if self._runtime.clock.now() < self._begins_at:
            return
        self._credit_s = min(self._credit_s, 0) + TICK_S * (
            SHARE if self.passes else FIRST_PASS_SHARE
        )
        passes = self.passes
        while self._credit_s > 0 and passes == self.passes:
            if not self._gate.is_fetching:
                self._asked_at = self._runtime.clock.now()
            if not self._gate.admits(self.needs(self._cursor)):
                break
            self._credit_s -= self._go_on()

    def _on_fetched(self) -> None:
        self._waited_s = self._runtime.clock.now() - self._asked_at

    def needs(self, cursor: bytes) -> Needs:
        yield Span(*self._store.tallies.stretch(cursor), False, STEP_ITEMS, STEP_BYTES)

    def check(self, ranges: Iterable[KeyRange]) -> Iterator[None]:
        """Walk some keys now, a step at a time."""
        for start, end in ranges:
            cursor = self._store.tallies.start_of(start)
            while cursor < end:
                cursor, _ = self.step(cursor)
                yield

    def check_shared(self) -> Steps[str]:
        """Walk all that belongs to no one copy. Returns what was wrong, if anything."""
        runtime, found_before = self._runtime, self._runtime.damage_count
        yield from self.check(section.keys for section in _NODE_WIDE)
        return runtime.damage[1] if runtime.damage_count > found_before else ""

    def _go_on(self) -> float:
        """Take a step of the pass. Returns its cost."""
        clock = self._runtime.clock
        began, self._waited_s = clock.now() - self._waited_s, 0.0
        self._cursor, _ = self.step(self._cursor)
        cost_s = min(max(clock.now() - began, _STEP_S_MIN), _STEP_S_MAX)
        self._spent_s += cost_s
        if self._cursor >= sections.END:
            self.finished_at, self.passes = clock.now(), self.passes + 1
            self._begins_at += min(max(REST_FACTOR * self._spent_s, PERIOD_S_MIN), PERIOD_S_MAX)
            self._begins_at = max(self._begins_at, self.finished_at)
            self._cursor, self._spent_s = sections.FIRST, 0.0
            self._strikes = Counter({id: self._strikes[id] for id in self._struck})
            self._struck = set()
        return cost_s

    def step(self, cursor: bytes) -> tuple[bytes, int]:
        """Walk a page. Returns where to go on, and how many records that was."""
        store = self._store
        start, end = store.tallies.stretch(cursor)
        if start == end:
            return end, 0
        try:
            items, rest = store.page(Span(start, end, False, STEP_ITEMS, STEP_BYTES, thorough=True))
        except Damaged as damage:
            store.tallies.settle(start, end, None)
            self._mend(start, end, damage)
            return end, 0
        if (since := store.tallies.settle(start, rest, Tally.of(items))) is not None:
            self._mend(since, rest, Damaged(b"", _MISCOUNTED))
        return rest, len(items)

    def _mend(self, start: bytes, end: bytes, damage: Damaged) -> None:
        """Something in the keys [start, end) is wrong."""

        def touches(keys: KeyRange) -> bool:
            return keys[0] < end and start < keys[1]

        if any(touches(section.keys) for section in sections.OWN):
            raise damage
        for hosted in self._partitions.values():
            if any(map(touches, hosted.copy.ranges.values())):
                self._replace(hosted.copy, damage)
        if not any(touches(section.keys) for section in _NODE_WIDE):
            return
        if damage.is_structural:
            raise damage
        if damage.key:
            self._store.put(damage.key, None)
            self._store.hurry()
        wrong = []
        for state in (hosted.state for hosted in self._partitions.values()):
            for derived in self._rows.derived:
                for part, (name, keys) in derived.parts(state.layout).items():
                    if touches(keys):
                        wrong.append(name)
                        derived.purge(state.layout, part)
                        state.derive_afresh(part, name)
            if touches(sections.under(state.history.prefix)):
                wrong.append("the history")
                state.history.doubt()
        if touches(sections.IDEMPOTENCY.keys):
            wrong.append("the outcomes of writes")
            self._idempotency.note_gaps()
        if wrong:
            self._runtime.report_damage(
                f"{' and '.join(dict.fromkeys(wrong))} had damage: {damage}"
            )

    def _replace(self, copy: Copy, damage: Damaged) -> None:
        # Until a fresh copy's beginning is stored, the disk still shows the one before it.
        if copy.follows_log and (copy.progress.state != "copying" or copy.is_durable):
            self._struck.add(copy.record.id)
            self._strikes[copy.record.id] += 1
            if self._strikes[copy.record.id] >= STRIKES_MAX:
                raise damage
            copy.damage(str(damage))
