"""A node's queues have bounds, and past them it refuses. Simulated, so that disks can stall."""

import itertools

import pytest

from shardkv.expressions import update_of
from shardkv_proto.admin import CreateIndex
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.rows import encode_row
from shardkv_proto.expressions.updates import encode_update
from shardkv_proto.limits import BATCH_BYTES_MAX
from shardkv_proto.operations import Kind, Status, Write, request_id
from shardkv_proto.requests import Gets, Request
from shardkv_server.core.partition.outbox.messages import Batch, OutboxItem
from shardkv_server.core.partition.uncommitted import (
    NODE_UNCOMMITTED_ITEMS_MAX,
    PARTITION_UNCOMMITTED_BYTES_MAX,
)
from shardkv_server.core.requests.reads import TURN_S, WAITING_READS_MAX
from shardkv_server.core.storage.sections import (
    HISTORY,
    MARKERS,
    ROWS,
    history_key,
    position_in_history,
    under,
)
from shardkv_server.core.storage.store import BACKLOG_BYTES_MAX, CHECKPOINT_ITEMS, LIGHT_ITEMS
from tests.simulation.simulation import Simulation

ROW_BYTES = 500_000
BATCH_ROWS = 500


@pytest.fixture
def cluster():
    simulation = Simulation(seed=1, operations=[])
    simulation._found()
    simulation._wait(simulation.invariants.unsettled)
    return simulation


def flood(cluster, count):
    """Write large rows, a simulated 20 ms apart. Returns the answers so far."""
    table, answers = cluster.table, []
    for key in range(count):
        position, body = encode_row(table.schema, {"key": -key, "fill": bytes(ROW_BYTES)})
        node = cluster.by_id[cluster.metadata.map.layout(table.layout).at(position).primary]
        name = request_id(node.clock.wall_ms(), key.to_bytes(8))
        writes = [Write(0, position, Kind.PUT, body)]
        node.deliver(node.core.writes.write, answers.append, table.layout, name, writes)
        cluster.world.run_until(cluster.world.now + 0.02)
    return answers


def test_writes_are_refused_while_the_log_cannot_keep_up(cluster):
    for node in cluster.nodes:
        node.sync_s = 1e6
    answers = flood(cluster, 40)
    assert 40 - len(answers) == PARTITION_UNCOMMITTED_BYTES_MAX // ROW_BYTES + 1
    assert {(a.statuses[0], b"overloaded" in a.values[0]) for a in answers} == {
        (Status.RETRY, True)
    }


def test_the_memtable_stops_growing_while_the_data_file_cannot_keep_up(cluster):
    for node in cluster.nodes:
        node.checkpoint_s = 1e6
    statuses = [answer.statuses[0] for answer in flood(cluster, 130)]
    assert statuses[-10:] == [Status.RETRY] * 10
    accepted_bytes = statuses.count(Status.OK) * ROW_BYTES
    assert BACKLOG_BYTES_MAX * 0.9 < accepted_bytes < BACKLOG_BYTES_MAX * 1.1


def primary_of_a_large_row(cluster):
    flood(cluster, 1)
    cluster.world.run_until(cluster.world.now + 1)
    position = cluster.table.schema.position([0])
    partition = cluster.metadata.map.layout(cluster.table.layout).at(position)
    return cluster.by_id[partition.primary], position


def test_slow_reads_take_turns_and_past_the_queue_are_refused(cluster, monkeypatch):
    node, position = primary_of_a_large_row(cluster)
    readings = itertools.count(node.clock.now(), 2 * TURN_S)
    monkeypatch.setattr(node.clock, "now", lambda: next(readings))
    reads, layout = node.core.reads, cluster.table.layout
    for caller in range(WAITING_READS_MAX + 2):
        reads.get(caller, layout, [position], stale=True)

    def answered():
        return [(caller, answer.status) for caller, answer in node.core.flush().answers]

    assert answered() == [(0, Status.OK), (WAITING_READS_MAX + 1, Status.RETRY), (1, Status.OK)]
    for caller in range(2, WAITING_READS_MAX + 1):
        assert reads.is_behind
        assert answered() == [(caller, Status.OK)]
    assert not reads.is_behind


def test_updates_that_fail_use_up_a_request_as_those_that_succeed_do(cluster):
    node, position = primary_of_a_large_row(cluster)
    body = encode_update(cluster.table.schema, update_of(add={"fill": 1}))
    writes = [Write(ordinal, position, Kind.UPDATE, body) for ordinal in range(100)]
    name, answers = request_id(node.clock.wall_ms(), b"failures"), []
    node.deliver(node.core.writes.write, answers.append, cluster.table.layout, name, writes)
    cluster.world.run_until(cluster.world.now + 1)
    tried = BATCH_BYTES_MAX // ROW_BYTES + 1
    assert answers[0].statuses == [Status.INVALID] * tried + [Status.NO_ROOM] * (100 - tried)


def flood_with_small_rows(cluster, count):
    """Returns the answers so far."""
    table, answers = cluster.table, []
    for first in range(0, count, BATCH_ROWS):
        rows = [encode_row(table.schema, {"key": -1 - first - n}) for n in range(BATCH_ROWS)]
        writes = [Write(n, position, Kind.PUT, body) for n, (position, body) in enumerate(rows)]
        for node in cluster.nodes:  # Each takes the rows that it leads.
            name = request_id(node.clock.wall_ms(), first.to_bytes(8))
            node.deliver(node.core.writes.write, answers.append, table.layout, name, writes)
        cluster.world.run_until(cluster.world.now + 0.05)
    return answers


def test_small_rows_hold_the_memtable_back_too_since_each_may_dirty_a_page(cluster):
    for node in cluster.nodes:
        node.checkpoint_s = 1e6
    answers = flood_with_small_rows(cluster, 4 * CHECKPOINT_ITEMS)
    accepted = sum(answer.statuses.count(Status.OK) for answer in answers)
    assert CHECKPOINT_ITEMS - BATCH_ROWS <= accepted <= 2 * (CHECKPOINT_ITEMS + BATCH_ROWS)


def test_an_index_takes_its_updates_while_writers_are_let_in(cluster):
    index = Index(name="i", columns=parse_index_columns("tag:int"), scope="global", token="i")
    cluster.controller.submit(CreateIndex(cluster.table.id, index), lambda answer: None)
    cluster.world.run_until(cluster.world.now + 5)
    (index,) = cluster.table.indexes
    (partition,) = cluster.metadata.map.layout(index.id).partitions
    core, position = cluster.by_id[partition.primary].core, cluster.table.schema.position([1])
    for number in range(CHECKPOINT_ITEMS):
        core.store.put(b"%d" % number, None)
    assert core.store.is_backlogged
    update = OutboxItem(index.id, index.entries(position, {"tag": 1})[0], position, 1 << 40, True)
    core.receive(partition.primary, [Batch(partition.id, 0, 0, [update])])
    assert core.partitions[partition.id].leader.log.row(update.key)


def test_a_load_is_held_back_sooner_while_checkpoints_are_to_be_short(cluster):
    store = cluster.nodes[0].core.store
    store.keep_light()
    for is_light in True, True, False:
        for number in range(LIGHT_ITEMS):
            store.put(b"r%d" % number, None)
        assert store.is_backlogged == is_light
        store.begin_checkpoint()
        store.finish_checkpoint()


@pytest.mark.parametrize(
    ("callers", "need", "deleted"),
    [(0, "", 1_000), (3, "", 250), (50, "", 100), (50, "disk", 1_000), (50, "copy", 1_000)],
)
def test_range_deletions_give_way_to_callers_unless_the_room_is_needed(
    cluster, callers, need, deleted
):
    core = cluster.nodes[0].core
    copy = next(iter(core.manager.copies.values()))
    start, end = copy.ranges[ROWS] if need == "copy" else under(ROWS.of(99))
    core.store.put_run([(start + number.to_bytes(2), b"row") for number in range(2_000)])
    core.tick()
    core.deletions.add(start, end)
    copy.progress.state = "absent" if need == "copy" else copy.progress.state
    core.space.is_nearly_low = need == "disk"
    for _ in range(callers):
        core.serve(None, Request(core.runtime.id, cluster.table.layout, Gets([b"any"])))
    core.tick()
    assert 2_000 - len([*core.store.items(start, end)]) == deleted


def test_a_deletion_ends_though_the_history_grows_faster_than_it_is_walked(cluster):
    core, prefix, versions = cluster.nodes[0].core, HISTORY.of(99), itertools.count(1)

    def record_changes(position):
        keys = [history_key(prefix, next(versions), position) for _ in range(150)]
        core.store.put_run([(key, b"record") for key in keys])

    record_changes(b"leaving")
    core.deletions.add(*MARKERS.between(99, b"l", b"m"))
    for _ in range(10):
        record_changes(b"staying")
        core.runtime.calls = 50
        core.tick()
    assert not core.deletions.pending
    left = [position_in_history(key) for key, _ in core.store.items(*under(prefix))]
    assert left == [b"staying"] * 1_500


def test_small_rows_that_wait_are_bounded_since_they_will_commit_together(cluster):
    for node in cluster.nodes:
        node.sync_s = 1e6
    answers = flood_with_small_rows(cluster, NODE_UNCOMMITTED_ITEMS_MAX + 4 * BATCH_ROWS)
    assert sum(b"overloaded" in answer.values[0] for answer in answers) == 3
