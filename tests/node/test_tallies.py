"""Running sums against a plain dict, while writes, walks, cuts and restarts interleave."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from shardkv_server.core.storage import sections
from shardkv_server.core.storage.store import Span, Store
from shardkv_server.core.storage.tallies import Tally
from tests.simulation.disks import MemoryDisk

keys = st.lists(st.sampled_from(b"bcd"), min_size=1, max_size=3).map(bytes)
writes = st.dictionaries(keys, st.none() | st.binary(max_size=3), min_size=1)
steps = st.one_of(
    st.tuples(st.just("write"), writes),
    st.tuples(st.sampled_from(["track", "untrack"]), keys),
    st.tuples(st.just("step"), st.integers(0, 1)),
    st.tuples(st.sampled_from(["checkpoint", "restart"]), st.none()),
)


class Rig:
    def __init__(self):
        self.disk, self.model, self.bounds = MemoryDisk(), {}, []
        self.store, self.cursors = Store(self.disk), [sections.FIRST] * 2
        self.blamed = []
        self.walk()

    def write(self, values):
        for key, value in values.items():
            self.store.put(key, value)
        self.model = {k: v for k, v in (self.model | values).items() if v is not None}

    def track(self, key):
        self.bounds.append(key)
        self.store.tallies.track(key)

    def untrack(self, key):
        if key in self.bounds:
            self.bounds.remove(key)
            self.store.tallies.untrack(key)

    def step(self, walker):
        start, end = self.store.tallies.stretch(self.cursors[walker])
        if start < end:
            items, end = self.store.page(Span(start, end, items_max=2))
            if (since := self.store.tallies.settle(start, end, Tally.of(items))) is not None:
                self.blamed.append((since, end))
        self.cursors[walker] = end if end < sections.END else sections.FIRST

    def walk(self):
        self.cursors[0] = sections.FIRST
        self.step(0)
        while self.cursors[0] != sections.FIRST:
            self.step(0)

    def checkpoint(self, _=None):
        self.disk.commit(self.store.begin_checkpoint())
        self.store.finish_checkpoint()

    def restart(self, _):
        self.checkpoint()
        self.store = Store(self.disk)
        self.store.tallies.track(*self.bounds)

    def totals(self):
        edges = sorted({sections.FIRST, *self.bounds, sections.END})
        for start, end in pairwise(edges):
            held = [item for item in self.model.items() if start <= item[0] < end]
            yield self.store.tallies.total(start, end), Tally.of(held)


def played(script):
    rig = Rig()
    for action, argument in script:
        getattr(rig, action)(argument)
        assert all(total in (None, expected) for total, expected in rig.totals())
    return rig


@given(st.lists(steps, max_size=40))
def test_a_sound_file_always_adds_up(script):
    rig = played(script)
    rig.walk()
    assert rig.blamed == []
    assert all(total == expected for total, expected in rig.totals())


@given(st.lists(steps, max_size=25), keys, st.lists(writes, max_size=2))
def test_a_record_that_is_lost_or_gained_is_noticed_once_even_if_it_is_then_written(
    script, key, later
):
    rig = played(script)
    rig.checkpoint()
    if rig.disk.records.pop(key, None) is None:
        rig.disk.records[key] = b"gained"
    for values in later:
        rig.write(values)
    rig.walk()
    rig.walk()
    ((start, end),) = rig.blamed
    assert start <= key < end
