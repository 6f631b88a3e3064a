"""Writes go on without a slow node, and nobody is dropped where all are slow."""

from functools import partial

import pytest

from shardkv_router.controller.members import slowness
from shardkv_server.core.replication.delays import Delays
from tests.simulation.faults import stutter
from tests.simulation.scripts import play
from tests.simulation.world import SimulationFailure

QUICK_SYNC_S = 0.002


def stuttering(stopped_s, running_s):
    def slow_down(stage, nodes, seconds):
        yield from stutter(nodes, seconds, stopped_s, running_s)

    return slow_down


def slow_disks(stage, nodes, seconds):
    for node in nodes:
        node.sync_s = 0.1
    yield seconds
    for node in nodes:
        node.sync_s = QUICK_SYNC_S


WAYS = {
    "stops for long": stuttering(2.0, 0.2),
    "stops often": stuttering(0.2, 0.02),
    "stops until it is down": stuttering(3.5, 0.7),
    "slow disk": slow_disks,
}


def writes_a_second(stage, seconds):
    began, count = stage.world.now, 0
    while stage.world.now < began + seconds:
        count += yield from stage.put("x", [0])
        yield 0.02
    return count / (stage.world.now - began)


def one_is_slow(slow_down, rank):
    def story(stage):
        yield from stage.settle()
        usual, node = (yield from writes_a_second(stage, 2)), stage.nodes[rank]
        stage.world.spawn(slow_down(stage, [node], 30))
        yield from writes_a_second(stage, 15)
        if (rate := (yield from writes_a_second(stage, 12))) < usual / 2:
            raise SimulationFailure(f"{rate:.0f} writes a second, down from {usual:.0f}")
        assert [n for n in stage.cluster.nodes if stage.record_of(n).slow] == [node]
        assert node.id not in stage.partition.in_sync

    return story


def all_are_slow(slow_down):
    def story(stage):
        yield from stage.settle()
        stage.world.spawn(slow_down(stage, stage.cluster.nodes, 20))
        for _ in range(20):
            yield from writes_a_second(stage, 1)
            if any(stage.record_of(node).slow for node in stage.cluster.nodes):
                raise SimulationFailure("a node was singled out")

    return story


@pytest.mark.parametrize("rank", [0, 1], ids=["primary", "follower"])
@pytest.mark.parametrize("way", WAYS)
def test_writes_go_on_without_it_and_it_rejoins_once_it_is_well(way, rank):
    play(one_is_slow(WAYS[way], rank))


def test_writes_leave_a_primary_whose_disk_hangs():
    def hanging_disks(stage, nodes, seconds):
        for node in nodes:
            node.disk_hangs = True
        yield seconds
        for node in nodes:
            node.disk_hangs = False

    play(one_is_slow(hanging_disks, 0))


def test_they_do_not_if_nobody_is_blamed(monkeypatch):
    monkeypatch.setattr(Delays, "report", lambda self: {})
    with pytest.raises(SimulationFailure, match="writes a second"):
        play(one_is_slow(slow_disks, 1))


@pytest.mark.parametrize("way", ["stops for long", "stops often", "slow disk"])
def test_nobody_is_dropped_where_all_are_slow(way):
    play(all_are_slow(WAYS[way]))


def test_somebody_is_if_blame_alone_decides(monkeypatch):
    monkeypatch.setattr(slowness, "_is_minority", lambda some, nodes: True)
    with pytest.raises(SimulationFailure, match="singled out"):
        play(all_are_slow(WAYS["stops for long"]))


def test_a_slow_node_stands_in_for_one_that_dies():
    def story(stage):
        yield from stage.settle()
        _, dying, slow = stage.nodes
        stage.world.spawn(slow_disks(stage, [slow], 25))
        yield from writes_a_second(stage, 12)
        assert slow.id not in stage.partition.in_sync
        dying.crash(noticed=True)
        assert (yield from stage.put("x"))
        assert stage.record_of(slow).slow
        dying.start()

    play(story)


def test_one_slow_machine_is_dropped_though_it_has_most_of_the_nodes():
    judge, hosts = slowness.Slowness(), {"a1": "a", "a2": "a", "a3": "a", "b": "b", "c": "c"}
    judge.hear("b", dict.fromkeys(["a1", "a2", "a3"], 10.0), 0)
    assert judge.judge(hosts, set(), 0) == {"a1", "a2", "a3"}


def test_a_distant_node_is_not_slow():
    def story(stage):
        far, send = stage.nodes[2].name, stage.world.send

        def send_far(source, target, *arguments, **options):
            delay_s = 0.04 if far in (source, target) else 0
            stage.world.after(delay_s, partial(send, source, target, *arguments, **options))

        stage.world.send = send_far
        stage.nodes[0].core.shared.delays._distances_s.clear()
        yield from writes_a_second(stage, 1)
        yield from stage.settle()
        yield from writes_a_second(stage, 12)
        assert len(stage.partition.in_sync) == 3

    play(story)


def test_the_pause_doubles():
    judge, slow, spells = slowness.Slowness(), set(), []
    for now in range(200):
        judge.hear("a", {} if slow else {"b": 10.0}, now)
        was_slow, slow = slow, judge.judge(dict.fromkeys("abc", "host"), slow, now)
        spells += [0] if slow and not was_slow else []
        spells[-1] += len(slow)
    assert spells[:4] == [10, 20, 40, 80]
