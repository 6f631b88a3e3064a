from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest

from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.schema import Schema
from shardkv_server.core.partition.load import Scale
from shardkv_server.core.partition.traffic import (
    REQUEST_DRAWS_MAX,
    SLICE_DRAWS_MAX,
    SLICES_MAX,
    Traffic,
)
from shardkv_server.core.requests.inspection import _load_boundary


def note(traffic, now, positions, layout=1):
    if traffic.count(now, layout, len(positions)):
        traffic.draw(now, layout, range(len(positions)), lambda slot: (positions[slot], "write"))


def totals(traffic, now, layout=None):
    weights = Counter()
    for touch in traffic.touches(now, layout):
        weights[touch.position] += touch.weight
    return weights


def test_neither_the_size_of_a_batch_nor_a_place_in_it_biases_the_sample():
    traffic = Traffic(Random(1))
    batch = [b"first"] * 100 + [b"middle"] * 200 + [b"last"] * 200
    for step in range(20_000):
        note(traffic, step / 1000, batch if step % 100 == 0 else [b"single"] * 5)
    expected = {b"first": 20_000, b"middle": 40_000, b"last": 40_000, b"single": 99_000}
    assert totals(traffic, 20) == pytest.approx(expected, rel=0.2)


def test_sorted_batches_are_split_by_load_in_their_middle():
    traffic, schema = Traffic(Random(1)), Schema.parse(range="n:int")
    batch = [schema.position([n]) for n in range(100)]
    cluster_map = SimpleNamespace(table_of=lambda record: SimpleNamespace(schema=schema))
    runtime = SimpleNamespace(map=cluster_map, clock=SimpleNamespace(now=lambda: 10))
    copy = SimpleNamespace(record=SimpleNamespace(layout=1, start=b"", end=END), runtime=runtime)
    assert _load_boundary(traffic, copy) is None
    for step in range(1000):
        note(traffic, step / 100, batch)
    assert schema.decode(_load_boundary(traffic, copy))[0] == pytest.approx(50, abs=5)


def test_a_request_costs_few_draws_however_many_rows_it_has():
    traffic, described = Traffic(Random(1)), []
    assert traffic.count(0, 1, 2000)
    traffic.draw(0, 1, range(2000), lambda slot: described.append(slot) or (b"k", "get"))
    assert len(described) == REQUEST_DRAWS_MAX
    assert totals(traffic, 0) == {b"k": 2000}


def test_the_sample_is_bounded_and_forgets():
    traffic = Traffic(Random(1))
    for step in range(60_000):
        note(traffic, step / 1000, [b"%d" % step])
    assert 1000 < len(traffic.touches(60)) <= SLICES_MAX * SLICE_DRAWS_MAX
    assert traffic.touches(91) == []


@pytest.mark.parametrize("partitions", [1, 12, 16, 64])
def test_a_busy_table_does_not_crowd_out_the_quiet_one_made_after_it(partitions):
    traffic, quiet = Traffic(Random(1)), 2 + partitions
    for step in range(10_000):
        note(traffic, step / 1000, [b"busy"] * 100)
        if step % 100 == 0:
            note(traffic, step / 1000, [b"quiet"], layout=quiet)
    assert len(traffic.touches(10, layout=quiet)) == 100


def test_the_scale_finds_the_largest_hash_key():
    scale = Scale(b"", 0)
    for position, size in [(b"aaaaaaaa1", 50), (b"bbbbbbbb1", 30), (b"bbbbbbbb2", 30), (b"c", 55)]:
        scale.add(position, size)
    assert (scale.largest.position[:8], scale.largest.bytes) == (b"bbbbbbbb", 60)
