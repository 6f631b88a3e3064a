"""Transactions beside the rest of the product, which must show each whole or not at all."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from shardkv import Conflict, InvalidRequest, NotFound, OutcomeUnknown
from shardkv.internal.requests.commits import CommitCall
from shardkv_proto.admin import SplitPartition
from shardkv_proto.operations import Status
from shardkv_proto.requests import Reply
from shardkv_proto.transactions import decode_commit
from tests.reshaping.plans import carry_out, meanwhile
from tests.transactions.steps import answer_lost, begin, commit, request_lost, values
from tests.waiting import wait_until

ACCOUNTS, TOTAL = 8, 1600


@pytest.fixture
def bank(db, name):
    tables = (
        db.create_table(name, hash="branch:int", sort="id:int", partitions=2),
        db.create_table(f"{name}_savings", range="branch:int,id:int"),
    )
    for table in tables:
        table.put_many({"branch": 0, "id": id, "value": 100} for id in range(ACCOUNTS))
    return tables


def transfers(db, bank):
    def transfer(number):
        draw = random.Random()
        sides = [(table, (0, draw.randrange(ACCOUNTS))) for table in draw.sample(bank, 2)]

        def move(tx):
            for (table, key), amount in zip(sides, (-3, 3), strict=True):
                row = tx.get(table, key)
                tx.put(table, row | {"value": row["value"] + amount})

        db.transact(move, timeout=60)

    return meanwhile(transfer, transfer)


def total(tables, **options):
    return sum(row["value"] for table in tables for row in table.scan(**options))


def test_snapshots_backups_and_the_feed_during_transfers(db, bank, tmp_path):
    names = [table.name for table in bank]
    with db.snapshot(*bank) as start, transfers(db, bank):
        for _ in range(10):
            with db.snapshot(*bank) as snapshot:
                assert total(bank, at=snapshot) == TOTAL
        db.backup(tmp_path / "saved", names)
    db.restore(tmp_path / "saved", {name: f"{name}_back" for name in names})
    assert total(db.table(f"{name}_back") for name in names) == TOTAL
    net = Counter()
    for change in db.changes(*bank, since=start.version, follow=False):
        net[change.version] += change.new["value"] - change.old["value"]
    assert set(net.values()) == {0}


def test_indexes_find_a_transaction_once_it_is_acknowledged(db, pair):
    for scope in ("local", "global"):
        pair.create_index(scope, on="value:int", scope=scope)
    for value in range(100, 110):
        with pair.atomic() as batch:
            for id in (1, 2):
                batch.put({"id": id, "value": value})
        for scope in ("local", "global"):
            assert values(pair.query(scope)) == {1: value, 2: value}


def test_transfers_go_on_through_a_split_a_salt_and_a_rekey(db, sh, bank):
    checking, savings = bank
    with transfers(db, bank):
        db.admin(SplitPartition(savings.name, savings.schema.prefix([0, 4])))
        carry_out(sh, "salt T 0 --buckets 3")
        carry_out(sh, "table rekey T --hash id:int,branch:int --partitions 2")
    assert total([db.table(checking.name), savings]) == TOTAL


def test_reads_and_doubts_from_before_a_rekey(db, sh, name, pair):
    table = db.create_table(name, hash="id:int", partitions=1)
    with answer_lost() as doubt, db.transaction() as tx:
        tx.put(table, {"id": 1, "value": 5})
        tx.delete(pair, 2)
    version = table.get(1).version
    reader, writer = begin(db, 2)
    assert reader.get(table, 1)
    reader.delete(pair, 1)
    writer.delete(pair, 1)
    writer.delete(table, 1)
    with request_lost() as lost, db.transaction() as tx:
        tx.put(table, {"id": 2, "value": 6})
    carry_out(sh, "table rekey T --range value:int")
    db.tables()
    with pytest.raises(Conflict):
        commit(reader)
    with pytest.raises(InvalidRequest, match="open it again"):
        commit(writer)
    assert (db.settle(doubt.value.request_id), values(pair.scan())) == (version, {1: 10})
    # The id names a home by the old key, so `settle` would not find a commit under the new one.
    with pytest.raises(Conflict), db.transaction(request_id=lost.value.request_id) as tx:
        tx.put(db.table(name), {"id": 2, "value": 6})
    assert (db.settle(lost.value.request_id), db.table(name).get(6)) == (None, None)
    db.drop_table(name)
    with pytest.raises(OutcomeUnknown, match="dropped"):
        db.settle(doubt.value.request_id)


def test_a_table_that_is_swapped_or_dropped_under_a_transaction(db, pair, make_table):
    other = make_table(range="id:int")
    writer, copier, reader, dropped = begin(db, 4)
    for tx in (writer, copier, reader):
        assert tx.get(pair, 1)
    writer.put(pair, {"id": 5, "value": 50})
    copier.put(other, {"id": 5, "value": 50})  # Which will be the very table that it read.
    db.rename_table(pair.name, other.name, swap=True)
    for tx in (writer, copier, reader):
        with pytest.raises(Conflict):
            commit(tx)
    dropped.put(pair, {"id": 5})
    dropped.delete(other, 1)
    db.drop_table(other.name)
    with pytest.raises(NotFound, match=other.name):
        commit(dropped)
    assert pair.count() == 0


@pytest.mark.parametrize("swapped", ["home", "other"])
def test_a_commit_in_doubt_is_not_sent_to_a_clone_that_has_it_already(db, make_table, swapped):
    tables = {role: make_table(range="id:int") for role in ("home", "other")}
    answered, name = CommitCall._answered, tables[swapped].name

    def add_one(tx):
        for table in tables.values():
            tx.update(table, 1, add={"value": 1}, upsert=True)

    def lose_until_the_swap(call, items, reply):
        (sent,) = map(decode_commit, call._landing.body.commits)
        if tables[swapped].record.layout in dict(sent.writes):
            call._refused(items, Reply(Status.IN_DOUBT, "lost"))
        else:
            answered(call, items, reply)

    with ThreadPoolExecutor() as pool, patch.object(CommitCall, "_answered", lose_until_the_swap):
        ending = pool.submit(db.transact, add_one, timeout=60)
        version = wait_until(lambda: tables["other"].get(1)).version
        db.clone_table(name, f"{name}_clone")
        db.rename_table(name, f"{name}_clone", swap=True)
        doubt = ending.exception()
    if swapped == "home":
        assert db.settle(doubt.request_id) == version
    else:
        assert doubt is None
    assert [table.get(1)["value"] for table in tables.values()] == [1, 1]
