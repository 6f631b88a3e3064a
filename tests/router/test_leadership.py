import random
from collections import Counter

import pytest

from shardkv_proto.control import Propose, Resign
from shardkv_router.controller import WRITE_BYTES_MAX
from shardkv_router.controller.leadership import Leadership
from tests.router.bench import Bench


def one_partition(nodes="abc", **options):
    bench = Bench(nodes)
    bench.create(partitions=1, **options)
    assert bench.partitions()[0].replicas[:3] == ("a", "b", "c")
    return bench


def lead(bench):
    bench.settle()
    (partition,) = bench.partitions()
    return partition.primary, partition.epoch, "".join(sorted(partition.in_sync))


def petition(bench, kind, argument):
    bench.settle()
    (partition,) = bench.partitions()
    bench.beat(partition.primary, kind(partition.id, partition.version, argument))


def test_a_failover_is_one_write_that_spreads_the_primaries():
    bench = Bench()
    bench.create(partitions=600)
    before = bench.partitions()
    bench.close("a")
    assert len(bench.settle()) == 1
    assert Counter(p.primary for p in bench.partitions()) == {"b": 300, "c": 300}
    for old, new in zip(before, bench.partitions(), strict=True):
        assert (new.version, new.epoch) == (2, 2 if old.primary == "a" else 1)
        assert set(new.in_sync) == {"b", "c"}


def test_a_huge_failover_is_cut_into_writes_that_fit():
    bench = Bench()
    bench.create(partitions=5000)
    bench.close("a")
    assert len(bench.settle()) > 1
    assert all(sum(map(len, write.changes.values())) < WRITE_BYTES_MAX for write in bench.writes)
    assert all(write.reasons.keys() == write.changes.keys() for write in bench.writes)
    assert not any("a" in partition.in_sync for partition in bench.partitions())


def test_an_idle_controller_looks_at_no_partition(monkeypatch):
    bench = Bench()
    bench.create(partitions=50)
    monkeypatch.setattr(Leadership, "review", lambda *_: pytest.fail("a partition was reviewed"))
    bench.run(5)


@pytest.mark.parametrize("state", ["stopping", "faulty"])
def test_a_node_that_is_not_up_loses_its_place(state):
    bench = one_partition()
    bench.attach("a", state=state)
    assert lead(bench) == ("b", 2, "bc")


def test_only_a_member_leads_and_the_set_keeps_its_quorum():
    bench = one_partition()
    bench.close("a")
    assert lead(bench) == ("b", 2, "bc")
    bench.close("b")
    assert lead(bench) == ("c", 3, "bc")
    bench.close("c")
    bench.attach("a")
    bench.run(5)
    assert lead(bench) == ("c", 3, "bc")
    bench.attach("b")
    assert lead(bench) == ("b", 4, "bc")
    petition(bench, Propose, ("b", "a"))
    assert lead(bench) == ("a", 5, "ab")  # Swapped in, and handed its partition back.


@pytest.mark.parametrize("proposed", ["bcd", "ab", "aab", "abcf", "abcde", "abce", "abcc"])
def test_an_unsound_proposal_only_raises_the_version(proposed):
    bench = one_partition("abcdef", replicas=5)
    bench.close("d")
    bench.close("e")
    bench.settle()
    bench.attach("d")
    if proposed == "abcde":
        bench.attach("e")
    version = bench.partitions()[0].version
    petition(bench, Propose, tuple(proposed))
    assert lead(bench) == ("a", 1, "abc")
    assert bench.partitions()[0].version == version + 1


def test_a_petition_counts_only_from_the_primary_at_the_exact_version():
    bench = one_partition()
    id = bench.partitions()[0].id
    bench.beat("b", Propose(id, 1, ("a", "b")), Resign(id, 1, "isolated"))
    bench.beat("a", Propose(id, 0, ("a", "b")), Resign(id, 2, "isolated"), Propose(99, 1, ()))
    assert bench.settle() == []


def test_a_restarted_primary_gets_a_new_epoch():
    bench = one_partition()
    petition(bench, Resign, "restarted")
    assert lead(bench) == ("a", 2, "abc")


@pytest.mark.parametrize("reason", ["incomplete", "isolated"])
def test_a_primary_that_cannot_lead_leaves_the_set(reason):
    bench = one_partition()
    petition(bench, Resign, reason)
    assert lead(bench) == ("b", 2, "bc")


def test_with_nobody_else_up_an_isolated_primary_leads_on_and_an_incomplete_one_waits():
    bench = one_partition()
    bench.close("b")
    bench.settle()
    bench.close("c")
    petition(bench, Resign, "isolated")
    assert lead(bench) == ("a", 2, "ac")
    petition(bench, Resign, "incomplete")
    assert lead(bench) == ("a", 2, "ac")
    bench.attach("c")
    assert lead(bench) == ("c", 3, "ac")


def test_two_incomplete_members_do_not_spin():
    bench = one_partition()
    bench.close("c")
    for _ in range(100):
        petition(bench, Resign, "incomplete")
        bench.run(0.1)
    assert 4 <= lead(bench)[1] <= 12


def test_a_partition_goes_back_to_its_preferred_primary_ever_more_warily():
    bench = one_partition()
    bench.close("a")
    bench.settle()
    bench.attach("a")
    petition(bench, Propose, ("a", "b", "c"))
    bench.run(1)
    assert lead(bench) == ("b", 2, "abc")
    bench.run(1)
    assert lead(bench) == ("a", 3, "abc")
    for back_off in (5, 10, 20):
        petition(bench, Resign, "isolated")
        petition(bench, Propose, ("a", "b", "c"))
        bench.run(back_off - 0.5)
        assert lead(bench)[0] != "a"
        bench.run(1)
        assert lead(bench)[0] == "a"


@pytest.mark.parametrize("lands", [False, True])
def test_a_write_of_unknown_outcome_takes_effect_once(lands):
    bench = one_partition()
    bench.close("a")
    decision = bench.core.decide()
    if lands:
        bench.store(decision)
    bench.core.reload(bench.revision, bench.records)
    assert lead(bench) == ("b", 2, "bc")
    assert bench.states()["a"] == "down"


@pytest.mark.parametrize("seed", range(20))
def test_no_run_of_events_breaks_a_rule(seed):
    chance = random.Random(seed)
    bench = Bench("abcde")
    bench.create(partitions=4, replicas=chance.choice([2, 3, 5]))
    proposals, changes = set(), 0
    for _ in range(400):
        id, target = chance.choice("abcde"), chance.choice(bench.partitions())
        at = target.id, target.version - chance.choice([0, 0, 0, 1])
        sender = chance.choice([id, target.primary, target.primary])
        match chance.randrange(6):
            case 0 if id in bench.streams:
                bench.close(id)
            case 1 | 2:
                bench.attach(id, state=chance.choice(["up"] * 6 + ["stopping", "faulty"]))
            case 3 if sender in bench.streams:
                members = tuple(chance.sample("abcde", chance.randint(1, 5)))
                proposals.update((sender, *at, member) for member in members)
                bench.beat(sender, Propose(*at, members))
            case 4 if sender in bench.streams:
                reason = chance.choice(["restarted", "incomplete", "isolated"])
                bench.beat(sender, Resign(*at, reason))
            case _:
                bench.now += 0.5
                bench.core.tick(bench.now)
        before = bench.partitions()
        bench.step()
        for old, new in zip(before, bench.partitions(), strict=True):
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
