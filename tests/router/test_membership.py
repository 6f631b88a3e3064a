import pytest

from shardkv_proto.control import Heartbeat
from tests.router.bench import Bench, node

ALL_UP = {"a": "up", "b": "up", "c": "up"}


def test_a_node_is_down_as_soon_as_its_stream_closes_and_up_at_its_next_heartbeat():
    bench = Bench()
    bench.close("a")
    bench.settle()
    assert bench.states() == ALL_UP | {"a": "down"}
    bench.attach("a", address="elsewhere:1")
    bench.settle()
    assert bench.map.nodes["a"] == node("a", address="elsewhere:1")


def test_only_the_latest_stream_speaks_for_a_node():
    bench = Bench()
    old, _ = bench.streams["a"]
    bench.attach("a")
    assert not bench.core.heartbeat(old, Heartbeat("ours", node("a", state="stopping"))).final
    bench.core.closed("a", old, bench.now)
    assert bench.settle() == []


def test_a_silent_node_is_down_after_three_seconds():
    bench = Bench()
    bench.run(2.8, silent="a")
    assert bench.states() == ALL_UP
    bench.run(0.4, silent="a")
    assert bench.states() == ALL_UP | {"a": "down"}


def test_a_paused_controller_blames_nobody_for_silence_or_for_giving_up_on_it():
    bench = Bench()
    bench.now += 60
    bench.close("a")
    bench.run(0.2, silent="bc")
    bench.close("b")
    bench.run(1.5, silent="c")
    assert bench.states() == ALL_UP
    bench.attach("a")
    bench.run(1.5)
    assert bench.states() == ALL_UP | {"b": "down"}


def test_a_new_controller_gives_every_node_the_full_time_to_find_it():
    bench = Bench()
    bench.now += 60
    bench.elect()
    bench.run(2.8)
    assert bench.states() == ALL_UP
    bench.attach("a")
    bench.run(0.4)
    assert bench.states() == {"a": "up", "b": "down", "c": "down"}


def test_a_node_of_another_cluster_is_refused_for_good():
    bench = Bench()
    refusal = bench.attach("d", cluster="theirs")
    assert refusal.final
    assert "'theirs'" in refusal.reason
    assert "'ours'" in refusal.reason
    assert bench.settle() == []


@pytest.mark.parametrize(
    ("id", "fields"),
    [
        ("d/e", {"name": "d"}),
        ("d", {"name": "two\nlines"}),
        ("d", {"zone": "-z"}),
        ("d", {"state": "retired"}),
        ("d", {"fault": "x" * 100_000}),
    ],
)
def test_a_malformed_node_is_refused(id, fields):
    bench = Bench()
    assert bench.attach(id, **fields).final
    assert bench.settle() == []


def test_a_name_passes_to_a_new_disk_only_once_its_holder_is_down():
    bench = Bench()
    bench.create(partitions=3)
    assert not bench.attach("a2", name="a").final
    bench.elect()
    assert not bench.attach("a2", name="a").final  # The holder may be on its way.
    for id in "abc":
        bench.attach(id)
    bench.close("a")
    assert bench.attach("a2", name="a") is None
    assert not bench.attach("a").final  # Not until the retirement is on record.
    bench.settle()
    assert bench.states() == ALL_UP | {"a": "retired", "a2": "up"}
    assert all(set(p.in_sync) == {"b", "c"} and "a2" not in p.replicas for p in bench.partitions())
    bench.elect()
    assert bench.attach("a").final
