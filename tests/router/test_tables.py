from uuid import UUID

import pytest

from shardkv_proto.admin import CreateTable, DropTable, GetRevision
from shardkv_proto.errors import ConditionFailed, InvalidRequest, Unavailable
from shardkv_proto.keys import END
from shardkv_proto.schema import Schema
from shardkv_router.controller import Controller
from tests.router.bench import HASHED, Bench

RANGED = Schema.parse(range="n:int,s:str")


def at(*numbers):
    return tuple(RANGED.prefix([number]) for number in numbers)


def edges(partitions):
    assert [p.end for p in partitions] == [*(p.start for p in partitions[1:]), END]
    assert partitions[0].start == b""
    return tuple(p.start for p in partitions[1:])


def test_a_hash_table_starts_with_four_partitions_a_node():
    bench = Bench("abcd")
    created = bench.create()
    assert (created.table.partitioning.split_bytes, created.warnings) == (64_000_000, [])
    assert edges(bench.partitions()) == tuple(bytes([n << 4]) + bytes(7) for n in range(1, 16))
    for p in bench.partitions():
        assert (p.version, p.epoch, p.copies, p.primary) == (1, 1, 3, p.replicas[0])
        assert p.in_sync == p.founders == p.replicas


def test_a_range_table_starts_at_its_split_points():
    bench = Bench()
    bench.create("whole", RANGED)
    bench.create("cut", RANGED, split_at=at(5, -1, 5))
    bench.create("proportional", RANGED, partitions_per_node=1, split_at=at(1, 2))
    bench.create("uuids", uuids := Schema.parse(range="id:uuid"), partitions=2)
    assert edges(bench.partitions("whole")) == ()
    assert edges(bench.partitions("cut")) == at(-1, 5)
    assert edges(bench.partitions("proportional")) == at(1, 2)
    assert edges(bench.partitions("uuids")) == (uuids.prefix([UUID(int=1 << 127)]),)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": "a/b"}, "cannot name a table"),
        ({"schema": Schema((), ())}, "a key has 1 to"),
        ({"token": ""}, "token"),
        ({"replicas": 0}, "at least 1"),
        ({"replicas": 4}, "4 copies on 3 nodes"),
        ({"partitions": -1}, "at least 1"),
        ({"partitions": 10_001}, "at most 10,000"),
        ({"partitions_per_node": 4000}, "limit is 10,000"),
        ({"split_bytes": 1}, "at least 1,000"),
        ({"partitions": 4, "split_bytes": 1 << 20}, "only one of"),
        ({"split_at": at(1)}, "only a range table"),
        ({"schema": RANGED, "partitions": 4, "split_at": at(1)}, "needs 3 different split points"),
        ({"schema": RANGED, "split_at": (b"",)}, "split point"),
        ({"schema": RANGED, "split_at": (b"abc",)}, "malformed"),
        ({"schema": RANGED, "split_at": (RANGED.position([1, "a"]) + b"x",)}, "split point"),
    ],
)
def test_a_bad_request_is_refused_and_writes_nothing(options, words):
    bench = Bench()
    revision = bench.revision
    with pytest.raises(InvalidRequest, match=words):
        bench.create(**options)
    assert bench.revision == revision


def test_a_table_goes_only_on_nodes_that_are_up():
    bench = Bench()
    bench.close("a")
    with pytest.raises(Unavailable, match="2 of 3 are up"):
        bench.create()
    bench.create(replicas=2)
    assert {node for p in bench.partitions() for node in p.replicas} == {"b", "c"}


def test_creation_warns_of_two_copies_and_of_a_count_that_caps_growth():
    bench = Bench()
    assert "two copies" in "".join(bench.create("two", replicas=2).warnings)
    assert "caps growth" in "".join(bench.create("few", partitions=4).warnings)
    assert bench.create("many", partitions=48).warnings == []


def test_commands_can_be_sent_again_and_ids_are_never_reused():
    bench = Bench()
    first = bench.create().table
    used = {first.id, first.layout, *bench.map.partitions}
    assert bench.create().table == first
    with pytest.raises(ConditionFailed, match="already exists"):
        bench.create(token="another")
    bench.order(DropTable(first.id))
    assert (bench.map.tables, bench.map.partitions) == ({}, {})
    bench.elect()
    second = bench.create().table
    assert used.isdisjoint({second.id, second.layout, *bench.map.partitions})
    assert bench.order(DropTable(first.id)) == bench.order(GetRevision())
    assert bench.map.tables == {"t": second}


def test_a_large_table_is_seen_whole_or_not_at_all_whichever_writes_are_lost():
    bench = Bench()
    ticket = bench.core.submit(CreateTable("t", HASHED, "token", partitions=4000))
    attempts = 0
    while not (decision := bench.core.decide()).answers:
        attempts += 1
        if attempts % 2 == 0:
            bench.store(decision)
        bench.core.reload(bench.revision, bench.records)
        assert not bench.map.tables or len(bench.partitions()) == 4000
    assert attempts >= 6
    assert decision.answers[ticket].table == bench.map.table("t")
    assert len(bench.map.partitions) == 4000

    bench.core.committed(decision)
    bench.core.submit(DropTable(bench.map.table("t").id))
    bench.step()
    assert (len(bench.map.tables), len(bench.map.partitions)) == (0, 4000)
    bench.settle()
    assert not bench.map.partitions


def test_the_next_controller_collects_a_half_made_table():
    bench = Bench()
    bench.core.submit(CreateTable("t", HASHED, "token", partitions=4000))
    bench.step()
    leftovers = set(bench.map.partitions)
    assert 0 < len(leftovers) < 4000
    bench.elect()
    assert not bench.map.partitions
    bench.create(partitions=3)
    assert min(bench.map.partitions) > max(leftovers)


def test_a_table_designed_on_a_stale_reading_takes_fresh_ids():
    bench = Bench()
    stale = Controller(bench.revision, bench.records, bench.now)
    stale.submit(CreateTable("late", HASHED, "late"))
    assert stale.decide().changes
    bench.create("early")
    early = bench.partitions("early")
    stale.reload(bench.revision, bench.records)
    bench.core = stale
    bench.settle()
    assert bench.partitions("early") == early
    assert len(bench.partitions("late")) == 12
