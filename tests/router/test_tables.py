from uuid import UUID

import pytest

from shardkv_proto.admin import CreateTable, DropTable, GetRevision, SetProperties
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import ConditionFailed, InvalidRequest, Unavailable
from shardkv_router.controller import Controller
from tests.router.rig import HASHED, Rig

RANGED = Schema.parse(range="n:int,s:str")


def at(*numbers):
    return tuple(RANGED.prefix([number]) for number in numbers)


def edges(partitions):
    assert [p.end for p in partitions] == [*(p.start for p in partitions[1:]), END]
    assert partitions[0].start == b""
    return tuple(p.start for p in partitions[1:])


def test_a_hash_table_starts_with_four_partitions_a_node():
    rig = Rig("abcd")
    created = rig.create()
    assert (created.table.partitioning.split_bytes, created.warnings) == (64_000_000, [])
    assert edges(rig.partitions()) == tuple(bytes([n << 4]) + bytes(7) for n in range(1, 16))
    for p in rig.partitions():
        assert (p.version, p.epoch, p.copies, p.primary) == (1, 1, 3, p.replicas[0])
        assert p.in_sync == p.founders == p.replicas


def test_a_range_table_starts_at_its_split_points():
    rig = Rig()
    rig.create("whole", RANGED)
    rig.create("cut", RANGED, split_at=at(5, -1, 5))
    rig.create("proportional", RANGED, partitions_per_node=1, split_at=at(1, 2))
    rig.create("uuids", uuids := Schema.parse(range="id:uuid"), partitions=2)
    assert edges(rig.partitions("whole")) == ()
    assert edges(rig.partitions("cut")) == at(-1, 5)
    assert edges(rig.partitions("proportional")) == at(1, 2)
    assert edges(rig.partitions("uuids")) == (uuids.prefix([UUID(int=1 << 127)]),)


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
    rig = Rig()
    revision = rig.revision
    with pytest.raises(InvalidRequest, match=words):
        rig.create(**options)
    assert rig.revision == revision


def test_a_table_goes_only_on_nodes_that_are_up():
    rig = Rig()
    rig.close("a")
    with pytest.raises(Unavailable, match="2 of 3 are up"):
        rig.create()
    rig.create(replicas=2)
    assert {node for p in rig.partitions() for node in p.replicas} == {"b", "c"}


def test_a_table_may_start_on_a_quorum_with_a_place_for_the_absent():
    rig = Rig()
    rig.close("a")
    rig.create(quorum_suffices=True)
    for partition in rig.partitions():
        assert (partition.copies, partition.replicas[2]) == (3, "a")
        assert set(partition.in_sync) == set(partition.founders) == {"b", "c"}
    rig.close("b")
    with pytest.raises(Unavailable, match="needs 2 nodes"):
        rig.create("other", quorum_suffices=True)


def test_creation_warns_of_two_copies_and_of_a_count_that_caps_growth():
    rig = Rig()
    assert "two copies" in "".join(rig.create("two", replicas=2).warnings)
    assert "caps growth" in "".join(rig.create("few", partitions=4).warnings)
    assert rig.create("many", partitions=48).warnings == []


def test_commands_can_be_sent_again_and_ids_are_never_reused():
    rig = Rig()
    first = rig.create().table
    used = {first.id, first.layout, *rig.map.partitions}
    assert rig.create().table == first
    with pytest.raises(ConditionFailed, match="already exists"):
        rig.create(token="another")
    rig.execute(DropTable(first.id))
    assert (rig.map.tables, rig.map.partitions) == ({}, {})
    rig.elect()
    second = rig.create().table
    assert used.isdisjoint({second.id, second.layout, *rig.map.partitions})
    assert rig.execute(DropTable(first.id)) == rig.execute(GetRevision())
    assert rig.map.tables == {"t": second}


def test_a_large_table_is_seen_whole_or_not_at_all_whichever_writes_are_lost():
    rig = Rig()
    ticket = rig.core.submit(CreateTable("t", HASHED, "token", partitions=4000))
    attempts = 0
    while not (decision := rig.core.decide()).answers:
        attempts += 1
        if attempts % 2 == 0:
            rig.store(decision)
        rig.core.reload(rig.revision, rig.records)
        assert not rig.map.tables or len(rig.partitions()) == 4000
    assert attempts >= 6
    assert decision.answers[ticket].table == rig.map.table("t")
    assert len(rig.map.partitions) == 4000

    rig.core.committed(decision)
    rig.core.submit(DropTable(rig.map.table("t").id))
    rig.step()
    assert rig.map.table("t").dropping
    rig.step()
    assert (len(rig.map.tables), len(rig.map.partitions)) == (0, 4000)
    rig.settle()
    assert not rig.map.partitions


def test_a_table_is_seen_with_all_its_indexes_or_not_at_all():
    rig, columns = Rig(), parse_index_columns("v:int")
    scopes = {"a": "local", "b": "global", "c": "local", "d": "global", "e": "local"}
    indexes = tuple(Index(name=name, columns=columns, scope=scopes[name]) for name in scopes)
    ticket = rig.core.submit(CreateTable("t", HASHED, "token", partitions=4000, indexes=indexes))
    while ticket not in rig.step().answers:
        assert set(rig.map.tables) in (set(), {"t", "t/b", "t/d"})
    made = rig.map.table("t").indexes
    assert {index.state for index in made} == {"ready"}
    assert len(rig.map.partitions) == 4002
    ids = [*(index.id for index in made), *rig.map.partitions, rig.create("next").table.id]
    assert len(set(ids)) == len(ids)
    with pytest.raises(InvalidRequest, match="same name"):
        rig.create("twice", indexes=indexes[:1] * 2)


def test_properties_change_one_by_one_within_their_limits():
    rig = Rig()
    id = rig.create(tags={"a": "1", "b": "2"}).table.id
    rig.execute(SetProperties(id, {"a": None, "c": "3"}, {"s": "x"}))
    for excess in (
        {"tags": dict.fromkeys(map(str, range(49)), "")},
        {"settings": {"t": "x" * 64_000}},
    ):
        with pytest.raises(InvalidRequest, match="at most"):
            rig.execute(SetProperties(id, **excess))
    table = rig.map.table("t")
    assert (table.tags, table.settings) == ({"b": "2", "c": "3"}, {"s": "x"})


def test_the_next_controller_collects_a_half_made_table():
    rig = Rig()
    rig.core.submit(CreateTable("t", HASHED, "token", partitions=4000))
    rig.step()
    leftovers = set(rig.map.partitions)
    assert 0 < len(leftovers) < 4000
    rig.elect()
    assert not rig.map.partitions
    rig.create(partitions=3)
    assert min(rig.map.partitions) > max(leftovers)


def test_a_table_designed_on_a_stale_reading_takes_fresh_ids():
    rig = Rig()
    stale = Controller(rig.revision, rig.records, rig.now)
    stale.submit(CreateTable("late", HASHED, "late"))
    assert stale.decide().changes
    rig.create("early")
    early = rig.partitions("early")
    stale.reload(rig.revision, rig.records)
    rig.core = stale
    rig.settle()
    assert rig.partitions("early") == early
    assert len(rig.partitions("late")) == 12
