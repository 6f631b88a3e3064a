"""What the core's layers promise to whatever is built on them, on a simulated cluster."""

import pytest

from shardkv_proto.admin import DropTable
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.operations import Kind, Status, Write
from shardkv_router.controller.partitions import sizing
from shardkv_server.core.replication.copy import OVERRULED
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.sections import SCHEDULE, Section
from tests.indexes.rig import Rig
from tests.simulation.operations import ask

LOCKS = Section(b"l", sections.Kind.PARTITIONED, is_digested=True)
RECORDS = {n.to_bytes(2): b"held" for n in range(1_500)}  # More than a page.


@pytest.fixture
def rig(monkeypatch):
    """Its nodes know one more section, and its table has records there."""
    monkeypatch.setattr(sections, "PARTITIONED", [*sections.PARTITIONED, LOCKS])
    rig = Rig(Schema.parse(range="n:int"), replicas=3)
    committed = []

    def propose():
        leader = rig.replica_at(b"").admit()
        proposal = leader.begin()
        for position, value in RECORDS.items():
            proposal.put(LOCKS, position, value)
        leader.propose(proposal, committed.append)

    rig.until(lambda: not isinstance(rig.replica_at(b"").admit(), str))
    holders(rig)[0].deliver(propose)
    rig.until(lambda: committed == [True])
    rig.settle()
    return rig


def holders(rig):
    """The primary first."""
    partition = rig.partition_at(b"")
    return [rig.by_id[id] for id in sorted(partition.replicas, key=partition.primary.__ne__)]


def copy_on(rig, node):
    return node.core.manager.copies[rig.partition_at(b"").id]


def records(node, section=LOCKS):
    return {key[sections.PREFIX_BYTES :]: v for key, v in node.core.store.items(*section.keys)}


def await_fresh_copy(rig, node):
    """Returns what was wrong with the old one."""
    copy = copy_on(rig, node)
    old = copy.progress
    rig.until(lambda: copy.progress.id != old.id and copy.is_complete)
    assert records(node) == RECORDS
    return old.problem


def test_a_new_section_is_replicated(rig):
    assert [records(node) for node in holders(rig)] == [RECORDS] * 3


def test_a_new_section_is_digested_and_copied_to_a_learner(rig):
    follower = holders(rig)[1]
    follower.core.store.put(LOCKS.of(rig.table.layout) + b"stray", b"held")  # Its own sums agree.
    rig.write(rig.puts([{"n": 1}]))  # An idle partition is not compared again.
    assert await_fresh_copy(rig, follower) == OVERRULED


def test_a_new_section_is_scrubbed(rig):
    follower, key = holders(rig)[1], LOCKS.of(rig.table.layout) + b"\0\7"
    rig.until(lambda: key in follower.disk.records)
    del follower.disk.records[key]
    assert "running sum" in await_fresh_copy(rig, follower)


def test_a_new_section_is_deleted_with_its_table(rig):
    nodes = holders(rig)
    rig.controller.submit(DropTable(rig.table.id), lambda answer: None)
    rig.until(lambda: not any(map(records, nodes)))


@pytest.mark.parametrize("harm", ["hidden", "damaged"])
def test_a_harmed_schedule_is_derived_again_and_the_copy_stays(harm):
    rig = Rig(Schema.parse(range="n:int"), replicas=3)
    rig.write(rig.puts([{"n": n} for n in range(20)], ttl_ms=3_600_000))
    node = holders(rig)[0]
    slots, progress = records(node, SCHEDULE), copy_on(rig, node).progress
    assert len(slots) == 20
    key = SCHEDULE.of(rig.table.layout) + min(slots)
    rig.until(lambda: key in node.disk.records)
    if harm == "hidden":
        del node.disk.records[key]
    else:
        node.disk.damaged.add(key)
    rig.until(lambda: "the schedule of expiry had damage" in node.core.runtime.damage[1])
    rig.until(lambda: key in node.disk.records and key not in node.disk.damaged)
    assert records(node, SCHEDULE) == slots
    assert copy_on(rig, node).progress is progress
    assert progress.problem == ""


def test_a_busy_partition_splits_where_the_requests_fall(monkeypatch):
    monkeypatch.setattr(sizing, "HOT_FOR_S", 1.0)
    rig = Rig(Schema.parse(range="n:int"))
    rows = rig.puts([{"n": n} for n in range(1_000)])
    rig.write(rows)
    hot = [write.position for write in rows[900:]]
    for _ in range(1_000):
        rig.get(hot)
        rig.world.run_until(rig.world.now + 0.02)
        if boundary := rig.partition_at(hot[-1]).start:
            break
    assert 930 <= rig.table.schema.decode(boundary)[0] <= 970


def test_a_copy_that_is_given_up_lets_go_of_its_log():
    rig = Rig(Schema.parse(hash="n:int"), partitions=1)
    rig.write(rig.puts([{"n": n} for n in range(100)]))
    partition = rig.partition_at(b"")
    logs = [rig.by_id[id].core.manager.copies[partition.id].log for id in partition.replicas]
    assert any(log.bytes_between(0, log.last_index) for log in logs)
    rig.finish(ask(rig, DropTable(rig.table.id)))
    rig.until(lambda: not any(node.core.partitions for node in rig.nodes))
    assert not any(log.bytes_between(0, log.last_index) for log in logs)


def test_repeated_writes_to_a_large_indexed_row_are_bounded():
    """Each is compared with the row as it was before them all, which is read again for that."""
    rig = Rig(Schema.parse(hash="n:int"), partitions=1, replicas=1)
    rig.index("i", "v:int", scope="global")
    (put,) = rig.puts([{"n": 1, "v": 1, "filling": bytes(1_000_000)}])
    rig.write([put])
    statuses = rig.send([Write(n, put.position, Kind.DELETE, b"") for n in range(100)]).statuses
    assert statuses == [Status.OK] * 17 + [Status.NO_ROOM] * 83


def test_a_transaction_counts_a_rows_old_elements_once():
    rig = Rig(Schema.parse(hash="n:int"), partitions=1, replicas=1)
    rig.index("i", "tags[]:int", scope="local")
    rig.write(rig.puts([{"n": 1, "tags": list(range(200))}]))
    batch = rig.puts([{"n": 1, "tags": [tag]} for tag in range(100)])
    assert rig.commit(batch).statuses == [Status.OK]
