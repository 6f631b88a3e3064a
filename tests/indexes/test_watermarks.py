from hypothesis import given
from hypothesis import strategies as st

from shardkv_proto.encoding.keys import END
from shardkv_server.core.features.global_index.watermarks import Watermarks
from shardkv_server.core.storage.store import Store
from tests.simulation.disks import MemoryDisk

EDGES = [b"", b"a", b"a\0", b"b", b"c", END]
intervals = st.lists(st.sampled_from(EDGES), min_size=2, max_size=2, unique=True).map(sorted)
marks = st.lists(st.tuples(intervals, st.integers(0, 4)), max_size=8)


@given(marks, marks)
def test_a_watermark_is_the_highest_heard_of_and_survives_a_restart(ours, theirs):
    store = Store(MemoryDisk())
    here, there = Watermarks(store), Watermarks(Store(MemoryDisk()))
    for watermarks, heard in ((here, ours), (there, theirs)):
        for interval, version in heard:
            watermarks.lift(1, *interval, version)
    here.adopt(1, there.of(1))
    restarted = Watermarks(store)
    for position in EDGES[:-1]:
        covering = [v for (start, end), v in ours + theirs if start <= position < end]
        assert restarted.at(1, position) == max(covering, default=0)
