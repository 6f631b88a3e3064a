import random
from collections import Counter

import pytest

from shardkv_proto.cluster.control import Propose, Resign
from shardkv_router.controller import WRITE_BYTES_MAX
from shardkv_router.controller.partitions.leadership import Leadership
from tests.router.rig import Rig


def one_partition(nodes="abc", **options):
    rig = Rig(nodes)
    rig.create(partitions=1, **options)
    assert rig.partitions()[0].replicas[:3] == ("a", "b", "c")
    return rig


def lead(rig):
    rig.settle()
    (partition,) = rig.partitions()
    return partition.primary, partition.epoch, "".join(sorted(partition.in_sync))


def request(rig, kind, argument):
    rig.settle()
    (partition,) = rig.partitions()
    rig.beat(partition.primary, kind(partition.id, partition.version, argument))


def test_a_failover_is_one_write_that_spreads_the_primaries():
    rig = Rig()
    rig.create(partitions=600)
    before = rig.partitions()
    rig.close("a")
    assert len(rig.settle()) == 1
    assert Counter(p.primary for p in rig.partitions()) == {"b": 300, "c": 300}
    for old, new in zip(before, rig.partitions(), strict=True):
        assert (new.version, new.epoch) == (2, 2 if old.primary == "a" else 1)
        assert set(new.in_sync) == {"b", "c"}


def test_a_huge_failover_is_cut_into_writes_that_fit():
    rig = Rig()
    rig.create(partitions=5000)
    rig.close("a")
    assert len(rig.settle()) > 1
    assert all(sum(map(len, write.changes.values())) < WRITE_BYTES_MAX for write in rig.writes)
    assert all(write.reasons.keys() == write.changes.keys() for write in rig.writes)
    assert not any("a" in partition.in_sync for partition in rig.partitions())


def test_an_idle_controller_looks_at_no_partition(monkeypatch):
    rig = Rig()
    rig.create(partitions=50)
    monkeypatch.setattr(Leadership, "review", lambda *_: pytest.fail("a partition was reviewed"))
    rig.run(5)


@pytest.mark.parametrize("state", ["stopping", "faulty"])
def test_a_node_that_is_not_up_loses_its_place(state):
    rig = one_partition()
    rig.attach("a", state=state)
    assert lead(rig) == ("b", 2, "bc")


def test_only_a_member_leads_and_the_set_keeps_its_quorum():
    rig = one_partition()
    rig.close("a")
    assert lead(rig) == ("b", 2, "bc")
    rig.close("b")
    assert lead(rig) == ("c", 3, "bc")
    rig.close("c")
    rig.attach("a")
    rig.run(5)
    assert lead(rig) == ("c", 3, "bc")
    rig.attach("b")
    assert lead(rig) == ("b", 4, "bc")
    request(rig, Propose, ("b", "a"))
    assert lead(rig) == ("a", 5, "ab")  # Swapped in, and handed its partition back.


@pytest.mark.parametrize("proposed", ["bcd", "ab", "aab", "abcf", "abcde", "abce", "abcc"])
def test_an_unsound_proposal_only_raises_the_version(proposed):
    rig = one_partition("abcdef", replicas=5)
    rig.close("d")
    rig.close("e")
    rig.settle()
    rig.attach("d")
    if proposed == "abcde":
        rig.attach("e")
    version = rig.partitions()[0].version
    request(rig, Propose, tuple(proposed))
    assert lead(rig) == ("a", 1, "abc")
    assert rig.partitions()[0].version == version + 1


def test_a_request_counts_only_from_the_primary_at_the_exact_version():
    rig = one_partition()
    id = rig.partitions()[0].id
    rig.beat("b", Propose(id, 1, ("a", "b")), Resign(id, 1, "isolated"))
    rig.beat("a", Propose(id, 0, ("a", "b")), Resign(id, 2, "isolated"), Propose(99, 1, ()))
    assert rig.settle() == []


def test_a_restarted_primary_gets_a_new_epoch():
    rig = one_partition()
    request(rig, Resign, "restarted")
    assert lead(rig) == ("a", 2, "abc")


@pytest.mark.parametrize("reason", ["incomplete", "isolated"])
def test_a_primary_that_cannot_lead_leaves_the_set(reason):
    rig = one_partition()
    request(rig, Resign, reason)
    assert lead(rig) == ("b", 2, "bc")


def test_with_nobody_else_up_an_isolated_primary_leads_on_and_an_incomplete_one_waits():
    rig = one_partition()
    rig.close("b")
    rig.settle()
    rig.close("c")
    request(rig, Resign, "isolated")
    assert lead(rig) == ("a", 2, "ac")
    request(rig, Resign, "incomplete")
    assert lead(rig) == ("a", 2, "ac")
    rig.attach("c")
    assert lead(rig) == ("c", 3, "ac")


def test_two_incomplete_members_do_not_spin():
    rig = one_partition()
    rig.close("c")
    for _ in range(100):
        request(rig, Resign, "incomplete")
        rig.run(0.1)
    assert 4 <= lead(rig)[1] <= 12


def test_a_partition_goes_back_to_its_preferred_primary_ever_more_warily():
    rig = one_partition()
    rig.close("a")
    rig.settle()
    rig.attach("a")
    request(rig, Propose, ("a", "b", "c"))
    rig.run(1)
    assert lead(rig) == ("b", 2, "abc")
    rig.run(1)
    assert lead(rig) == ("a", 3, "abc")
    for back_off in (5, 10, 20):
        request(rig, Resign, "isolated")
        request(rig, Propose, ("a", "b", "c"))
        rig.run(back_off - 0.5)
        assert lead(rig)[0] != "a"
        rig.run(1)
        assert lead(rig)[0] == "a"


@pytest.mark.parametrize("lands", [False, True])
def test_a_write_of_unknown_outcome_takes_effect_once(lands):
    rig = one_partition()
    rig.close("a")
    decision = rig.core.decide()
    if lands:
        rig.store(decision)
    rig.core.reload(rig.revision, rig.records)
    assert lead(rig) == ("b", 2, "bc")
    assert rig.states()["a"] == "down"


@pytest.mark.parametrize("seed", range(20))
def test_no_run_of_events_breaks_a_rule(seed):
    chance = random.Random(seed)
    rig = Rig("abcde")
    rig.create(partitions=4, replicas=chance.choice([2, 3, 5]))
    proposals, changes = set(), 0
    for _ in range(400):
        id, target = chance.choice("abcde"), chance.choice(rig.partitions())
        at = target.id, target.version - chance.choice([0, 0, 0, 1])
        sender = chance.choice([id, target.primary, target.primary])
        match chance.randrange(6):
            case 0 if id in rig.streams:
                rig.close(id)
            case 1 | 2:
                rig.attach(id, state=chance.choice(["up"] * 6 + ["stopping", "faulty"]))
            case 3 if sender in rig.streams:
                members = tuple(chance.sample("abcde", chance.randint(1, 5)))
                proposals.update((sender, *at, member) for member in members)
                rig.beat(sender, Propose(*at, members))
            case 4 if sender in rig.streams:
                reason = chance.choice(["restarted", "incomplete", "isolated"])
                rig.beat(sender, Resign(*at, reason))
            case _:
                rig.now += 0.5
                rig.core.tick(rig.now)
        before = rig.partitions()
        rig.step()
        for old, new in zip(before, rig.partitions(), strict=True):
            if new != old:
                changes += 1
                assert new.version == old.version + 1
                assert new.epoch - old.epoch in ((0, 1) if new.primary == old.primary else (1,))
                assert new.primary in new.in_sync
                assert len(set(new.in_sync)) == len(new.in_sync) >= new.quorum
                added = set(new.in_sync) - set(old.in_sync)
                assert len(added) <= 1
                assert added <= set(old.replicas)
                assert all((old.primary, old.id, old.version, n) in proposals for n in added)
    assert changes > 20
