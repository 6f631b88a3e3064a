"""Exact moments, on simulated nodes whose time can be set and whose disks can stall."""

from itertools import count

import pytest
from msgspec.structs import replace

from shardkv.expressions import update_of
from shardkv_proto.admin import DropTable, GetPlan, RekeyTable, SteerPlan
from shardkv_proto.cluster.clock import SteadyClock
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.rows import encode_row, fields_of
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.expressions.updates import encode_update
from shardkv_proto.operations import ABSENT, Kind, Status, Write, request_id
from shardkv_server.core.features.expiry.reaper import Reaper
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.requests.admission import CompiledScan
from shardkv_server.core.storage import sections
from tests.simulation.simulation import Simulation

MINUTE_MS = 60_000


class Rig:
    """Keys below 40 share a partition."""

    def __init__(self):
        self.cluster = cluster = Simulation(seed=1, operations=[])
        cluster._found()
        cluster._wait(cluster.invariants.unsettled)
        self.table, self._names = cluster.table, count()
        partition = cluster.metadata.map.layout(self.table.layout).partitions[0]
        self.primary = cluster.by_id[partition.primary]
        self.follower = cluster.by_id[partition.replicas[1]]
        self.replica = self.primary.core.partitions[partition.id]

    def run(self, seconds):
        self.cluster.world.run_until(self.cluster.world.now + seconds)

    def hurry(self, *nodes):
        """Put their counts of cluster time a minute ahead, and let nobody put them right."""
        for node in nodes:
            steady = node.core.clock
            steady.origin_ms += MINUTE_MS
            steady.take = lambda answer, asked_at: None
            steady.reading = SteadyClock(node.clock).reading

    def position(self, key):
        return self.table.schema.position([key])

    def send(self, node, request, *arguments):
        answers = []
        node.deliver(request, answers.append, self.table.layout, *arguments)
        return answers

    def write(self, *writes):
        name = request_id(self.primary.clock.wall_ms(), next(self._names).to_bytes(8))
        return self.send(self.primary, self.primary.core.writes.write, name, writes)

    def put(self, keys, ttl_ms):
        rows = [encode_row(self.table.schema, {"key": key}) for key in keys]
        self.write(
            *(Write(n, at, Kind.PUT, row, ttl_ms=ttl_ms) for n, (at, row) in enumerate(rows))
        )
        self.run(0.3)

    def get(self, keys, node=None):
        positions, asked = list(map(self.position, keys)), node or self.primary
        return self.send(asked, asked.core.reads.get, positions, node is not None)

    def stored(self, node, section=sections.ROWS.prefix):
        return list(node.core.store.items(*sections.under(section)))


@pytest.fixture
def rig():
    return Rig()


@pytest.fixture
def no_reaper(monkeypatch):
    monkeypatch.setattr(Reaper, "begin_round", lambda self, now_ms: None)


@pytest.mark.usefixtures("no_reaper")
def test_a_read_is_answered_only_once_the_deletion_has_committed(rig):
    rig.put([1], MINUTE_MS)
    rig.hurry(rig.primary)
    answers = rig.get([1])
    assert not answers
    rig.run(0.3)
    assert (answers[0].statuses, answers[0].values) == ([Status.OK], [b""])
    assert rig.stored(rig.follower) == []


@pytest.mark.usefixtures("no_reaper")
def test_a_row_that_is_being_prolonged_is_not_called_gone(rig):
    rig.put([1, 2], MINUTE_MS)
    rig.get([1])  # For a lease.
    rig.run(0.05)
    body = encode_update(rig.table.schema, update_of())
    rig.write(Write(0, rig.position(1), Kind.UPDATE, body, ttl_ms=9 * MINUTE_MS))
    rig.hurry(rig.primary)
    answers = rig.get([1, 2])
    rig.run(0.3)
    assert answers[0].statuses == [Status.RETRY, Status.OK]
    assert [fields_of(row) for _, row in rig.stored(rig.primary)] == [{"key": 1}]


@pytest.mark.usefixtures("no_reaper")
def test_a_failed_condition_commits_the_expiry_that_it_rests_on(rig):
    rig.put([1, 2], MINUTE_MS)
    rig.hurry(rig.primary)
    answers = rig.write(
        Write(0, rig.position(1), Kind.DELETE, b"", if_version=1),
        Write(1, rig.position(2), Kind.DELETE, b"", if_version=ABSENT),
    )
    rig.run(0.3)
    assert answers[0].statuses == [Status.CONDITION_FAILED, Status.OK]
    assert rig.stored(rig.follower) == []


def test_a_backups_count_hides_rows_from_stale_reads_and_deletes_nothing(rig):
    rig.put([1], MINUTE_MS)
    rig.hurry(rig.follower)
    rig.run(3)
    assert rig.get([1], rig.follower)[0].values == [b""]
    assert len(rig.stored(rig.follower)) == len(rig.stored(rig.primary)) == 1


@pytest.mark.parametrize("stale", [False, True])
def test_a_node_that_lacks_the_time_refuses_only_rows_that_have_an_expiry(rig, stale):
    rig.put([1], 0)
    rig.put([2], 2_000)
    rig.cluster.controller.crash()
    for node in rig.cluster.nodes:
        node.clock.leap(6)
    rig.run(1)
    node = rig.follower if stale else rig.primary
    got = rig.get([1, 2, 3], node if stale else None)
    scans = [CompiledScan(b"", end, stale=stale) for end in (rig.position(2), END)]
    pages = [rig.send(node, node.core.reads.scan, scan) for scan in scans]
    rig.run(0.3)
    assert got[0].statuses == [Status.OK, Status.RETRY, Status.OK]
    assert b"does not know the time" in got[0].values[1]
    assert [page.status for (page,) in pages] == [Status.OK, Status.RETRY]


def test_a_rekey_waits_for_the_time_to_judge_a_collision(rig, monkeypatch):
    def order(command):
        answers = []
        rig.cluster.controller.submit(command, answers.append)
        rig.run(1)
        return answers[0]

    for key, ttl_ms in [(1, 1_000), (2, 0)]:
        position, row = encode_row(rig.table.schema, {"key": key, "alias": 7})
        rig.write(Write(0, position, Kind.PUT, row, ttl_ms=ttl_ms))
    rig.run(0.3)
    monkeypatch.setattr(NodeClock, "trusted_ms", lambda self: 0)
    plan = order(RekeyTable("t", Schema.parse(hash="alias:int"), "rekey"))
    order(SteerPlan(plan.id, "approve"))
    rig.run(3)
    assert order(GetPlan(plan.id)).state == "running"
    monkeypatch.undo()
    rig.run(8)
    assert order(GetPlan(plan.id)).state == "done"


def test_a_new_primary_reaps_what_it_passed_over_as_a_backup(rig):
    rig.put([1], MINUTE_MS)
    rig.hurry(*(node for node in rig.cluster.nodes if node is not rig.primary))
    rig.run(2)
    assert len(rig.stored(rig.follower)) == 1
    rig.primary.crash(noticed=True)
    rig.run(4)
    assert rig.stored(rig.follower) == rig.stored(rig.follower, sections.SCHEDULE.prefix) == []


def test_a_sealed_partition_logs_nothing_and_is_reaped_afterwards(rig):
    rig.put([1], MINUTE_MS)
    copy = rig.replica.copy
    record, last_index = copy.record, copy.log.last_index
    copy.record = replace(record, sealed=True)
    (primary := rig.replica.leader.primary).on_record()
    rig.hurry(rig.primary)
    rig.run(3)
    assert copy.log.last_index == last_index
    copy.record = record
    primary.on_record()
    rig.run(2)
    assert rig.stored(rig.follower) == []


@pytest.mark.usefixtures("no_reaper")
def test_a_small_limit_crosses_many_due_rows_in_one_page(rig):
    rig.put(range(-300, 0), MINUTE_MS)
    rig.put([1, 2], 0)
    rig.hurry(rig.primary)
    answers = rig.send(rig.primary, rig.primary.core.reads.scan, CompiledScan(b"", END, limit=1))
    rig.run(0.3)
    assert list(map(fields_of, answers[0].values)) == [{"key": 1}]
    assert answers[0].resume == rig.position(1) + b"\0"


def test_the_reaper_reads_due_rows_only_and_then_rests(rig, monkeypatch):
    rig.put(range(-1_500, 0), 9 * MINUTE_MS)
    rig.put([1, 2, 3], MINUTE_MS)
    read, looked_at = Evaluation.read, []
    monkeypatch.setattr(Evaluation, "read", lambda e, at: looked_at.append(at) or read(e, at))
    rig.hurry(rig.primary)
    rig.run(3)
    assert looked_at == list(map(rig.position, [1, 2, 3]))
    assert (
        len(rig.stored(rig.follower))
        == len(rig.stored(rig.follower, sections.SCHEDULE.prefix))
        == 1_500
    )
    monkeypatch.setattr(Reaper, "_step", lambda self, walk: pytest.fail("nothing is due"))
    rig.run(3)


def test_a_dropped_table_leaves_nothing_behind(rig):
    rig.put(range(30), MINUTE_MS)
    rig.cluster.controller.submit(DropTable(rig.table.id), lambda answer: None)
    rig.run(4)
    assert rig.stored(rig.follower, sections.SCHEDULE.prefix) == []
    assert rig.follower.core.expiry.schedule.cursors == {}


def test_rows_that_never_expire_have_no_schedule(rig):
    rig.put([1], 0)
    assert rig.stored(rig.primary, sections.SCHEDULE.prefix) == []
    assert rig.primary.core.expiry.schedule.cursors == {}
