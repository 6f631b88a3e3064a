"""The anomalies of the Hermitage list, each of which a serializable store must prevent."""

import pytest

from shardkv import Conflict, F
from tests.transactions.steps import begin, commit, roll_back, values


def put(tx, table, id, value):
    tx.put(table, {"id": id, "value": value})


def value(tx, table, id):
    return tx.get(table, id)["value"]


def test_g0_write_cycles(db, pair):
    t1, t2 = begin(db, 2)
    put(t1, pair, 1, 11)
    put(t2, pair, 1, 12)
    put(t2, pair, 2, 22)
    put(t1, pair, 2, 21)
    commit(t1)
    assert values(pair.scan()) == {1: 11, 2: 21}
    commit(t2)
    assert values(pair.scan()) == {1: 12, 2: 22}


def test_g1a_aborted_reads(db, pair):
    t1, t2 = begin(db, 2)
    put(t1, pair, 1, 101)
    assert values(t2.scan(pair)) == {1: 10, 2: 20}
    roll_back(t1)
    assert values(t2.scan(pair)) == {1: 10, 2: 20}
    commit(t2)
    assert values(pair.scan()) == {1: 10, 2: 20}


def test_g1b_intermediate_reads(db, pair):
    t1, t2 = begin(db, 2)
    put(t1, pair, 1, 101)
    assert value(t2, pair, 1) == 10
    put(t1, pair, 1, 11)
    commit(t1)
    assert value(t2, pair, 1) == 10
    assert pair.get(1, at=t1.version)["value"] == 11
    assert pair.get(1, at=t1.version - 1)["value"] == 10
    with pytest.raises(Conflict):
        commit(t2)


def test_g1c_circular_information_flow(db, pair):
    t1, t2 = begin(db, 2)
    put(t1, pair, 1, 11)
    put(t2, pair, 2, 22)
    assert (value(t1, pair, 2), value(t2, pair, 1)) == (20, 10)
    commit(t1)
    with pytest.raises(Conflict):
        commit(t2)
    assert values(pair.scan()) == {1: 11, 2: 20}


def test_otv_observed_transaction_vanishes(db, pair):
    t1, t2, t3 = begin(db, 3)
    put(t1, pair, 1, 11)
    put(t1, pair, 2, 19)
    put(t2, pair, 1, 12)
    commit(t1)
    assert value(t3, pair, 1) == 11
    put(t2, pair, 2, 18)
    assert value(t3, pair, 2) == 19
    commit(t2)
    assert (value(t3, pair, 2), value(t3, pair, 1)) == (19, 11)


def test_pmp_predicate_many_preceders(db, pair):
    t1, t2 = begin(db, 2)
    assert list(t1.scan(pair, where=F("value") == 30)) == []
    put(t2, pair, 3, 30)
    commit(t2)
    with pytest.raises(Conflict):
        list(t1.scan(pair, where=F("value") >= 30))
    with pytest.raises(Conflict):
        commit(t1)


def test_pmp_for_a_write_predicate(db, pair):
    t1, t2 = begin(db, 2)
    for row in t1.scan(pair):
        t1.update(pair, row["id"], add={"value": 10})
    for row in t2.scan(pair, where=F("value") == 20):
        t2.delete(pair, row["id"])
    commit(t1)
    with pytest.raises(Conflict):
        commit(t2)
    assert values(pair.scan()) == {1: 20, 2: 30}


def test_p4_lost_update(db, pair):
    t1, t2 = begin(db, 2)
    for tx in (t1, t2):
        put(tx, pair, 1, value(tx, pair, 1) + 1)
    commit(t1)
    with pytest.raises(Conflict):
        commit(t2)
    assert (pair.get(1)["value"], pair.get(1).version, t2.version) == (11, t1.version, None)


@pytest.mark.parametrize("then", ["reads", "writes by a predicate", "raises"])
def test_g_single_read_skew(db, pair, then):
    t1, t2 = begin(db, 2)
    assert value(t1, pair, 1) == 10
    put(t2, pair, 1, value(t2, pair, 1) + 2)
    put(t2, pair, 2, value(t2, pair, 2) - 2)
    commit(t2)
    assert value(t1, pair, 2) == 18  # The sum is 28, which it never was.
    if then == "writes by a predicate":
        t1.delete(pair, 2, where=F("value") == 20)
    with pytest.raises(Conflict):
        (roll_back if then == "raises" else commit)(t1)
    assert values(pair.scan()) == {1: 12, 2: 18}


def test_g2_item_write_skew(db, pair):
    t1, t2 = begin(db, 2)
    for id, tx in enumerate((t1, t2), 1):
        assert values(tx.get_many(pair, [1, 2])) == {1: 10, 2: 20}
        put(tx, pair, id, 0)
    commit(t1)
    with pytest.raises(Conflict):
        commit(t2)
    assert values(pair.scan()) == {1: 0, 2: 20}


def test_g2_anti_dependency_cycles(db, pair):
    t1, t2 = begin(db, 2)
    for id, tx in ((0, t1), (4, t2)):
        assert list(tx.scan(pair, where=F("value") >= 30)) == []
        put(tx, pair, id, 30 + id)
    commit(t1)
    with pytest.raises(Conflict):
        commit(t2)
    assert values(pair.scan()) == {0: 30, 1: 10, 2: 20}


def test_g2_with_two_anti_dependencies_and_a_reader(db, pair):
    t1, t2, t3 = begin(db, 3)
    assert values(t1.scan(pair)) == {1: 10, 2: 20}
    t2.update(pair, 2, add={"value": 5})
    commit(t2)
    assert values(t3.scan(pair)) == {1: 10, 2: 25}
    commit(t3)
    put(t1, pair, 1, 0)
    with pytest.raises(Conflict):
        commit(t1)
