import pytest

from shardkv_proto.cluster.control import Heartbeat
from tests.router.rig import Rig, node

ALL_UP = {"a": "up", "b": "up", "c": "up"}


def test_a_node_is_down_as_soon_as_its_stream_closes_and_up_at_its_next_heartbeat():
    rig = Rig()
    rig.close("a")
    rig.settle()
    assert rig.states() == ALL_UP | {"a": "down"}
    rig.attach("a", address="elsewhere:1")
    rig.settle()
    assert rig.map.nodes["a"] == node("a", address="elsewhere:1")


def test_only_the_latest_stream_speaks_for_a_node():
    rig = Rig()
    old, _ = rig.streams["a"]
    rig.attach("a")
    assert not rig.core.heartbeat(old, Heartbeat("ours", node("a", state="stopping"))).final
    rig.core.closed("a", old, rig.now)
    assert rig.settle() == []


def test_a_silent_node_is_down_after_three_seconds():
    rig = Rig()
    rig.run(2.8, silent="a")
    assert rig.states() == ALL_UP
    rig.run(0.4, silent="a")
    assert rig.states() == ALL_UP | {"a": "down"}


def test_a_paused_controller_blames_nobody_for_silence_or_for_giving_up_on_it():
    rig = Rig()
    rig.now += 60
    rig.close("a")
    rig.run(0.2, silent="bc")
    rig.close("b")
    rig.run(1.5, silent="c")
    assert rig.states() == ALL_UP
    rig.attach("a")
    rig.run(1.5)
    assert rig.states() == ALL_UP | {"b": "down"}


def test_a_new_controller_gives_every_node_the_full_time_to_find_it():
    rig = Rig()
    rig.now += 60
    rig.elect()
    rig.run(2.8)
    assert rig.states() == ALL_UP
    rig.attach("a")
    rig.run(0.4)
    assert rig.states() == {"a": "up", "b": "down", "c": "down"}


def test_a_node_of_another_cluster_is_refused_but_not_told_to_stop():
    rig = Rig()
    refusal = rig.attach("d", cluster="theirs")
    assert not refusal.final
    assert "'theirs'" in refusal.reason
    assert "'ours'" in refusal.reason
    assert rig.settle() == []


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
    rig = Rig()
    assert rig.attach(id, **fields).final
    assert rig.settle() == []


def test_a_name_passes_to_a_new_disk_only_once_its_holder_is_down():
    rig = Rig()
    rig.create(partitions=3)
    assert not rig.attach("a2", name="a").final
    rig.elect()
    assert not rig.attach("a2", name="a").final  # The holder may be on its way.
    for id in "abc":
        rig.attach(id)
    rig.close("a")
    assert rig.attach("a2", name="a") is None
    assert "has been retired" in rig.attach("a").reason
    rig.settle()
    assert rig.states() == ALL_UP | {"a": "retired", "a2": "up"}
    assert all(set(p.in_sync) == {"b", "c"} and "a2" not in p.replicas for p in rig.partitions())
    rig.elect()
    assert "has been retired" in rig.attach("a").reason


def test_a_second_process_on_a_cloned_directory_is_refused_while_the_first_runs():
    rig = Rig()
    rig.attach("a", incarnation=1)
    rig.settle()
    clone = {"incarnation": 2, "address": "clone:1"}
    refusal = rig.attach("a", **clone)
    assert refusal.reason == "node a is running at a:1 on a copy of this directory"
    assert not refusal.final
    rig.beat("a")
    assert rig.settle() == []
    rig.run(3.2, silent="a")
    assert rig.attach("a", **clone) is None
    assert "running at clone:1" in rig.attach("a", incarnation=1).reason


@pytest.mark.parametrize("fields", [{"incarnation": 2}, {"incarnation": 1, "address": "new:1"}])
def test_a_quick_restart_or_a_new_address_is_not_taken_for_a_clone(fields):
    rig = Rig()
    rig.attach("a", incarnation=1)
    assert rig.attach("a", **fields) is None


@pytest.mark.parametrize(
    ("others", "host"), [("closed", "new"), ("silent", "new"), ("running", "old")]
)
def test_a_new_host_id_passes_to_the_hosts_other_nodes_unless_they_are_running(others, host):
    rig = Rig()
    for id in "ab":
        rig.attach(id, host="old")
    rig.attach("c", host="other")
    if others == "closed":
        rig.close("b")
    elif others == "silent":  # A machine that loses its power closes no connection.
        rig.run(3.2, silent="ab")
    rig.attach("a", host="new")
    rig.settle()
    assert [rig.map.nodes[id].host for id in "abc"] == ["new", host, "other"]
