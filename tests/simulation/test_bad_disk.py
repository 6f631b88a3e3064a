"""One machine's disk overrules no other, and each safeguard against that is needed."""

from copy import deepcopy
from random import Random
from unittest.mock import patch

import pytest
from msgspec import Struct
from msgspec.msgpack import decode, encode
from msgspec.structs import fields, replace

from shardkv_proto import admin
from shardkv_proto.encoding.rows import stored_row
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.reports.queries import COMPLETE
from shardkv_server.core import node as node_core
from shardkv_server.core.node import Node
from shardkv_server.core.partition import backfill
from shardkv_server.core.partition.scrubber import Scrubber
from shardkv_server.core.partition.state import PartitionState
from shardkv_server.core.replication import registration
from shardkv_server.core.replication.comparison import Comparison
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.learner import Learner
from shardkv_server.core.replication.takeover import Takeover
from shardkv_server.core.runtime import InvariantError
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.entries import EntryLog
from shardkv_server.core.storage.tallies import Tallies
from shardkv_server.core.storage.wal import WriteAheadLog
from tests.simulation import faults
from tests.simulation.control import SimulatedController
from tests.simulation.operations import ask
from tests.simulation.scripts import KEYS, play
from tests.simulation.simulation import Simulation
from tests.simulation.world import SimulationFailure

SEEDS = range(3)


def roll_back(stage, node, snapshot):
    stage.cluster.spend_a_disk()
    stage.cluster.forgetful.add(node.id)
    node.disk, node.log = snapshot


def tamper(stage):
    stage.cluster.spend_a_disk()
    stage.world.mark("tampered with")


def crash_everything(stage):
    stage.cluster.controller.crash()
    for node in stage.cluster.nodes:
        node.crash()


def restart_everything(stage, but=()):
    SimulatedController(stage.cluster)
    for node in stage.cluster.nodes:
        if node not in but:
            node.start()


def row_keys(stage, node):
    copy = stage.copy_on(node)
    return list(node.disk.records.irange(copy.start, copy.end))


# Logs.


def the_primary_loses_a_write_that_only_it_knew_to_be_committed(stage):
    yield from stage.put("old")
    yield from stage.settle()
    primary = stage.nodes[0]
    snapshot = deepcopy((primary.disk, primary.log))
    yield from stage.put("new")
    crash_everything(stage)
    roll_back(stage, primary, snapshot)
    restart_everything(stage)
    yield from stage.expect("new")


def the_only_other_copy_up_has_been_dropped_from_the_set(stage):
    yield from stage.put("old")
    yield from stage.settle()
    primary, *others = stage.nodes
    snapshot = deepcopy((primary.disk, primary.log))
    yield from stage.put("new")
    crash_everything(stage)
    roll_back(stage, primary, snapshot)
    restart_everything(stage, but=others)
    yield from stage.until(lambda: len(stage.partition.in_sync) == 2, "a smaller set")
    dropped, member = sorted(others, key=lambda node: node.id in stage.partition.in_sync)
    dropped.start()
    yield from stage.expect("new")
    member.start()


def an_old_directory_has_only_a_laggard_to_ask(stage):
    yield from stage.put("old")
    yield from stage.settle()
    primary, member, laggard = stage.nodes
    snapshot = deepcopy((primary.disk, primary.log))
    laggard.crash(noticed=True)
    yield from stage.put("new")
    yield 6  # The controller records how far each node has got.
    crash_everything(stage)
    roll_back(stage, primary, snapshot)
    restart_everything(stage, but=[member])
    yield from stage.expect("new", or_silence=True)
    member.start()
    yield from stage.expect("new")


def the_backups_have_committed_what_their_primary_lacks(stage):
    yield from stage.put("old")
    yield from stage.settle()
    primary = stage.nodes[0]
    snapshot = deepcopy((primary.disk, primary.log))
    for _ in range(3):
        yield from stage.put("new")
    yield from stage.settle()
    for node in stage.nodes[1:]:  # As when their logs have been trimmed.
        stage.copy_on(node).forget_through(stage.copy_on(node).progress.commit)
    primary.crash()
    roll_back(stage, primary, snapshot)
    primary.start()
    yield from stage.expect("new")


def only_the_data_file_is_put_back(stage):
    yield from stage.put("old")
    yield from stage.settle()
    primary, member, laggard = stage.nodes
    disk = deepcopy(primary.disk)
    laggard.crash(noticed=True)
    yield from stage.put("new")
    yield 1  # For a checkpoint.
    yield from stage.put("new", KEYS[:1])
    crash_everything(stage)
    newest = primary.log.stored.popitem()
    primary.log.stored = {newest[0]: without_entries(newest[1])}  # As if it had been trimmed.
    roll_back(stage, primary, (disk, primary.log))
    restart_everything(stage, but=[member])
    yield from stage.expect("new", or_silence=True)
    member.start()
    yield from stage.expect("new")


def without_entries(batch):
    return encode([[], *decode(batch)[1:]])


def the_primary_is_put_back_with_its_memory(stage):
    yield from stage.put("old")
    yield from stage.settle()
    primary = stage.nodes[0]
    yield from stage.until(lambda: primary.is_at_rest, "a quiet moment")
    snapshot = deepcopy(
        (primary.core, primary.disk, primary.log), {id(primary.clock): primary.clock}
    )
    stage.cluster.controller.crash()
    yield from stage.put("lost")
    yield from stage.until(lambda: primary.is_at_rest, "a quiet moment")
    primary.core = snapshot[0]
    roll_back(stage, primary, snapshot[1:])
    stage.client.timeout_s = 1
    is_acknowledged = yield from stage.put("new")
    SimulatedController(stage.cluster)
    stage.client.timeout_s = 10
    assert is_acknowledged or (yield from stage.put("new"))
    yield from stage.settle()
    yield from stage.expect("new")


def a_data_file_may_be_older_than_its_log(swap):
    swap(WriteAheadLog, "count_checkpoint", lambda self: None)


def entries_have_no_checksums(swap):
    swap(EntryLog, "checksum_at", lambda self, index: 0)


def logs_are_not_compared(swap):
    swap(Takeover, "is_over", True)
    swap(Takeover, "on_promise", lambda self, node, promise: None)


def outsiders_logs_are_not_compared(swap):
    on_promise = Takeover.on_promise

    def hear_members(self, node, promise):
        is_member = node in self._copy.record.in_sync
        on_promise(self, node, promise if is_member else replace(promise, last=(0, 0)))

    swap(Takeover, "on_promise", hear_members)


def positions_are_not_recorded(swap):
    swap(registration.Registration, "position", (0, 0))


def backups_acknowledge_whatever_they_have_forgotten(swap):
    holds = EntryLog.holds
    swap(EntryLog, "holds", lambda log, i, epoch: i < log.base_index or holds(log, i, epoch))
    swap(Copy, "vouches_for", lambda self, node, commit, commit_epoch: True)


# The tree.


def rows_are_hidden_while_the_primary_is_down(stage):
    yield from stage.put("kept")
    yield from stage.settle()
    primary = stage.nodes[0]
    hidden = row_keys(stage, primary)[3:6]
    crash_everything(stage)
    tamper(stage)
    for key in hidden:
        del primary.disk.records[key]
    restart_everything(stage)
    stage.client.timeout_s = 2
    yield from stage.expect("kept")


def rows_are_hidden_on_the_running_primary(stage):
    yield from stage.put("kept")
    yield from stage.settle()
    tamper(stage)
    del stage.nodes[0].disk.records[row_keys(stage, stage.nodes[0])[3]]
    yield from stage.settle()
    yield from stage.expect("kept")


def a_deleted_row_comes_back_on_a_backup(stage):
    yield from stage.put("kept")
    yield from stage.settle()
    tamper(stage)
    records, key = stage.nodes[1].disk.records, row_keys(stage, stage.nodes[1])[3]
    records[key + b"\0"] = records[key]
    yield from stage.settle()
    yield from stage.expect("kept")


def the_primary_stores_a_wrong_row_with_the_right_sums(stage):
    """As bad memory would have it do. Only the other copies can tell."""
    yield from stage.put("kept")
    yield from stage.settle()
    tamper(stage)
    primary = stage.nodes[0]
    key = row_keys(stage, primary)[3]
    primary.deliver(primary.core.store.put, key, stored_row(1, b"\x80"))
    yield from stage.put("kept", KEYS[:1])
    yield from stage.settle()
    yield from stage.expect("kept")


def a_copy_is_made_from_a_primary_that_has_lost_a_row(stage):
    yield from stage.put("kept")
    yield from stage.settle()
    tamper(stage)
    primary, _, learner = stage.nodes
    primary.core.scrubber.tick = lambda: None  # As on a node so large that a pass takes hours.
    del primary.disk.records[row_keys(stage, primary)[3]]
    learner.deliver(stage.copy_on(learner).damage, "for the test")
    for _ in range(100):
        yield 0.02
        if stage.copy_on(learner).is_complete and stage.copy_on(learner).size.count < len(KEYS):
            raise SimulationFailure("the loss was passed on")
    del primary.core.scrubber.tick
    yield from stage.settle()
    yield from stage.expect("kept")


def hide_a_row_until_a_late_pass(stage, seconds):
    yield from stage.put("kept")
    yield from stage.settle()
    tamper(stage)
    primary = stage.nodes[0]
    primary.core.scrubber._begins_at = primary.clock.now() + seconds
    del primary.disk.records[row_keys(stage, primary)[3]]


def a_partition_that_has_lost_a_row_is_split_and_copied(stage):
    yield from hide_a_row_until_a_late_pass(stage, 10)
    position = stage.cluster.table.schema.prefix([KEYS[-3]])
    yield from ask(stage.cluster, admin.SplitPartition("t", position))
    yield 0.5
    if stage.copy_on(stage.nodes[0]).size.count < len(KEYS) - 3:
        raise SimulationFailure("the split has made the loss add up")
    yield from stage.settle()
    yield from stage.expect("kept")


def a_table_that_has_lost_a_row_gets_a_new_key(stage, scrubbed_after_s=10, rate=None):
    yield from hide_a_row_until_a_late_pass(stage, scrubbed_after_s)
    cluster, layout = stage.cluster, stage.cluster.table.layout
    order = admin.RekeyTable("t", Schema.parse(hash="key:int"), "token")
    plan = yield from ask(cluster, order)
    yield from ask(cluster, admin.SteerPlan(plan.id, "approve", rate=rate))
    yield from stage.until(lambda: cluster.table.layout != layout, "the new key")
    yield from stage.expect("kept")


def the_loss_is_found_while_the_rows_get_their_new_key(stage):
    with patch.object(backfill, "STEP_ROWS", 1):
        yield from a_table_that_has_lost_a_row_gets_a_new_key(stage, 0.6, rate=1_000)


def the_outcome_of_a_write_is_hidden(stage):
    client, name = stage.client, stage.client.new_request_id()

    def put_under_that_name():
        with patch.object(client, "new_request_id", lambda: name):
            yield from stage.put("first")

    yield from put_under_that_name()
    yield from stage.put("kept")
    yield from stage.settle()
    tamper(stage)
    stage.nodes[0].disk.records.pop(
        sections.IDEMPOTENCY.prefix + name, None
    )  # Some runs forget it sooner.
    yield 4
    client.timeout_s = 0.5
    yield from put_under_that_name()
    client.timeout_s = 10
    yield from stage.expect("kept")


def nothing_is_scrubbed_at_the_start(swap):
    swap(Scrubber, "start", lambda self: setattr(self, "_begins_at", self.started_at + 3))


def nothing_is_scrubbed_later(swap):
    swap(Scrubber, "tick", lambda self: None)


def a_split_is_counted_only_up_to_its_boundary(swap):
    settle = Tallies.settle

    def settle_and_forget(self, *arguments):
        blamed = settle(self, *arguments)
        self._remainders.clear()
        return blamed

    swap(Tallies, "settle", settle_and_forget)


def a_backfill_is_not_followed_by_a_scrub(swap):
    swap(
        PartitionState,
        "rescrub_from",
        property(lambda self: b"", lambda self, key: None),
        raising=False,
    )


def followers_believe_each_step_of_a_backfill(swap):
    swap(PartitionState, "_bears_out", lambda self, step: True)


def copies_are_not_compared(swap):
    swap(Comparison, "renew", lambda self: None)


def a_fresh_copy_is_not_compared(swap):
    take = Learner._take

    def take_on_trust(self, chunk):
        take(self, chunk)
        if self._copy.progress.state == "damaged":
            self._copy.become(COMPLETE)

    swap(Learner, "_take", take_on_trust)


STORIES = [
    (the_primary_loses_a_write_that_only_it_knew_to_be_committed, logs_are_not_compared),
    (the_only_other_copy_up_has_been_dropped_from_the_set, outsiders_logs_are_not_compared),
    (an_old_directory_has_only_a_laggard_to_ask, positions_are_not_recorded),
    (only_the_data_file_is_put_back, a_data_file_may_be_older_than_its_log),
    (the_primary_is_put_back_with_its_memory, entries_have_no_checksums),
    (
        a_partition_that_has_lost_a_row_is_split_and_copied,
        a_split_is_counted_only_up_to_its_boundary,
    ),
    (a_table_that_has_lost_a_row_gets_a_new_key, a_backfill_is_not_followed_by_a_scrub),
    (the_loss_is_found_while_the_rows_get_their_new_key, followers_believe_each_step_of_a_backfill),
    (rows_are_hidden_while_the_primary_is_down, nothing_is_scrubbed_at_the_start),
    (rows_are_hidden_on_the_running_primary, nothing_is_scrubbed_later),
    (a_deleted_row_comes_back_on_a_backup, nothing_is_scrubbed_later),
    (the_outcome_of_a_write_is_hidden, nothing_is_scrubbed_later),
    (the_primary_stores_a_wrong_row_with_the_right_sums, copies_are_not_compared),
    (a_copy_is_made_from_a_primary_that_has_lost_a_row, a_fresh_copy_is_not_compared),
]


def check_safeguard(story, breakage, monkeypatch):
    for seed in SEEDS:
        play(story, seed)
    breakage(monkeypatch.setattr)
    with pytest.raises((SimulationFailure, InvariantError)):
        for seed in SEEDS:
            play(story, seed)


@pytest.mark.parametrize(("story", "breakage"), STORIES, ids=lambda each: each.__name__)
def test_nothing_is_lost_unless_the_safeguard_is_off(story, breakage, monkeypatch):
    check_safeguard(story, breakage, monkeypatch)


def test_backups_refuse_an_old_primary_even_if_it_has_passed_every_other_check(monkeypatch):
    logs_are_not_compared(monkeypatch.setattr)
    positions_are_not_recorded(monkeypatch.setattr)
    story = the_backups_have_committed_what_their_primary_lacks
    check_safeguard(story, backups_acknowledge_whatever_they_have_forgotten, monkeypatch)


@pytest.mark.parametrize(
    ("fault", "breakage"),
    [
        (faults.damaged_tail, logs_are_not_compared),
        (faults.hidden_records, nothing_is_scrubbed_at_the_start),
    ],
    ids=lambda each: each.__name__,
)
def test_random_faults_show_it_too(fault, breakage, monkeypatch):
    breakage(monkeypatch.setattr)
    monkeypatch.setattr(node_core, "check_own_records", lambda store: None)
    for seed in range(400):
        try:
            Simulation(seed, [fault]).run()
        except (SimulationFailure, InvariantError) as failure:
            if "no progress" not in str(failure):
                break
        except KeyError:  # It was the node's own records that were hidden.
            continue
    else:
        pytest.fail("every seed passed with the safeguard switched off")
    monkeypatch.undo()
    Simulation(seed, [fault]).run()


def test_a_copy_that_a_majority_has_gone_on_without_is_replaced():
    """Two machines' faults lose a write here. That must not end in an outage too."""

    def story(stage):
        stage.cluster.invariants.on_commit = lambda copy, entries: None
        stage.cluster.on_map = lambda before: None
        yield from stage.settle()
        primary, member, laggard = stage.nodes
        laggard.crash(noticed=True)
        yield from stage.put("old")
        yield 1
        stage.cluster.controller.crash()  # So that it records no position.
        snapshot = deepcopy((primary.disk, primary.log))
        yield from stage.put("lost")
        yield 0.3
        crash_everything(stage)
        roll_back(stage, primary, snapshot)
        restart_everything(stage, but=[member])
        assert (yield from stage.put("later"))
        member.start()
        yield from stage.settle()
        yield from stage.expect("later")

    play(story)


def test_lost_outcomes_are_not_forgotten_about_at_a_restart():
    def story(stage):
        yield from stage.put("x")
        yield from stage.settle()
        node = stage.nodes[0]
        crash_everything(stage)
        tamper(stage)
        node.disk.records[sections.IDEMPOTENCY.prefix + bytes(16)] = b"\x90"
        for _ in range(2):
            node.start()
            assert node.core.idempotency.has_gaps
            yield 1
            node.crash()
        restart_everything(stage)

    play(story)


# What peers send.


def garbled(value, random):
    """With one part changed, to something that still decodes."""
    match value:
        case Struct() if names := [field.name for field in fields(value)]:
            name = random.choice(names)
            return replace(value, **{name: garbled(getattr(value, name), random)})
        case list() | tuple() if value:
            at = random.randrange(len(value))
            changed = [*value[:at], garbled(value[at], random), *value[at + 1 :]]
            return type(value)(changed[1:] if random.random() < 0.3 else changed)
        case bool():
            return not value
        case int():
            return random.choice([-1, 0, value - 1, value + 1, value + 1_000])
        case bytes():
            return random.choice([b"", value[1:], value + b"\xff", random.randbytes(9)])
    return value


@pytest.mark.parametrize("seed", range(10))
def test_nothing_that_a_peer_sends_ends_a_node(seed, monkeypatch):
    """Lies can cost copies, which is why this is no ordinary fault, and the run is never healed."""
    receive, contain, random = Node.receive, Node._contain, Random(seed)
    simulation, told = Simulation(seed, [faults.slow_disk]), []

    def receive_lies(self, sender, messages):
        for message in messages:
            if simulation.metadata.map.tables and random.random() < 0.05:
                told.append(message := garbled(message, random))
            receive(self, sender, [message])

    monkeypatch.setattr(Node, "receive", receive_lies)
    monkeypatch.setattr(simulation.invariants, "on_commit", lambda copy, entries: None)
    simulation.on_map = lambda before: None
    simulation.workloads = simulation.workloads[:1]
    with simulation._instrumented(), patch.object(Node, "_contain", contain):
        simulation._found()
        simulation._work_under_faults()
    assert told
    assert not simulation.world.marks["data file replaced"]
