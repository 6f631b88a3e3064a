"""Snapshots and feeds under faults, and that a check fails without each of their rules."""

import re
from collections import Counter

import pytest
from msgspec.structs import replace

from shardkv_proto import admin
from shardkv_proto.cluster.backups import Origin
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.versions import FIRST_STAMP
from shardkv_proto.limits import INT_MAX
from shardkv_proto.operations import Status
from shardkv_proto.requests import Now, Request, Writes
from shardkv_router.controller.catalog import tables
from shardkv_server.core.features.history import closing
from shardkv_server.core.features.history.trimmer import Trimmer
from shardkv_server.core.features.rekey.source import ShadowTrigger
from shardkv_server.core.features.transactions.entry import SharedEntry
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.history import CopyHistory
from shardkv_server.core.partition.manager import PartitionManager
from shardkv_server.core.partition.proposal import Proposal
from shardkv_server.core.partition.stamps import Stamps
from shardkv_server.core.partition.uncommitted import Uncommitted
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.learner import Learner
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.requests import admission, snapshots
from shardkv_server.core.storage import sections
from shardkv_server.core.storage.deletions import RangeDeletions
from tests.history.rig import ALL, SECOND, HistoryRig, rekey
from tests.simulation import faults
from tests.simulation.control import ROUTERS
from tests.simulation.history import (
    SHORT_HISTORY_S,
    HistorySimulation,
    Snapshots,
    skewed_count,
    step_of_time,
)
from tests.simulation.operations import ask, drain, join
from tests.simulation.world import SimulationFailure

SEEDS_A_TEST = 6
SEEDS_MAX = 60
RANGE = Schema.parse(range="g:int,n:int")


def run_seeds(first):
    marks = Counter()
    for seed in range(first, first + SEEDS_A_TEST):
        try:
            marks += HistorySimulation(seed).run()
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.simulation history {seed}")
            raise
    return marks


def test_snapshots_and_feeds_hold_under_faults():
    marks = run_seeds(0)
    hard_cases = [
        "read of the past",
        "change: expire",
        "feed resumed",
        "refused: HistoryGone",
        "change of primary",
        "copied afresh",
        "step: cut over",
    ]
    assert [case for case in hard_cases if not marks[case]] == []


@pytest.mark.soak
@pytest.mark.parametrize("first", range(SEEDS_A_TEST, 2_000, SEEDS_A_TEST))
def test_they_hold_for_many_more_seeds(first):
    assert run_seeds(first)["read at a version"]


# Rules that chance soon puts to the test.


def writes_ignore_what_their_client_has_seen(patch):
    version_in = admission.version_in
    patch(admission, "version_in", lambda body: 0 if type(body) is Writes else version_in(body))


def a_read_leaves_the_stamps_behind(patch):
    close = closing.close

    def forgetful(leader, version):
        is_closed = close(leader, version)
        leader.stamps.highest = FIRST_STAMP
        return is_closed

    patch(snapshots, "close", forgetful)


def reads_pass_uncommitted_changes(patch):
    patch(Uncommitted, "changes_above", INT_MAX)


def a_snapshots_time_needs_no_lease(patch):
    patch(Primary, "was_primary_at", lambda self, moment: True)


def a_snapshots_time_is_only_the_clock(patch):
    now = snapshots.SnapshotReads._now

    def by_the_clock(self, *request):
        reply = now(self, *request)
        return reply and replace(reply, version=min(reply.version, self._stamps.clock.time_us()))

    patch(snapshots.SnapshotReads, "_now", by_the_clock)


def a_deleted_row_leaves_no_marker(patch):
    put = Proposal.put
    patch(Proposal, "put", lambda self, at, *rest: at == sections.MARKERS or put(self, at, *rest))


def a_batch_has_a_version_for_each_write(patch):
    put = SharedEntry.put
    patch(SharedEntry, "put", lambda self, at, row, _: put(self, at, row, self.fresh_stamp()))


def trimming_leaves_the_horizon(patch):
    apply = CopyHistory.apply
    patch(CopyHistory, "apply", lambda self, effect: apply(self, replace(effect, horizon=0)))


def a_learner_is_sent_no_history(patch):
    patch(CopyHistory, "read_page", lambda self, cursor, bytes_max: ([], None))
    patch(CopyHistory, "digest", property(lambda self: type(self.progress.tally)()))


def records_age_by_cluster_time(patch):
    begin_round = Trimmer._begin_round
    patch(Trimmer, "_begin_round", lambda self, now_ms: begin_round(self, self._clock.time_ms()))


def a_departed_interval_leaves_its_records(patch):
    patch(RangeDeletions, "_history_left", lambda *arguments: None)


WRONG = "a read of . at .* is wrong|a feed"
MISTAKES = [
    (writes_ignore_what_their_client_has_seen, [skewed_count], "a client wrote"),
    (reads_pass_uncommitted_changes, [faults.slow_disk], WRONG),
]
SOAK_MISTAKES = [
    (a_deleted_row_leaves_no_marker, [faults.pause], WRONG),
    (a_batch_has_a_version_for_each_write, [faults.pause], "an atomic batch"),
    (a_snapshots_time_is_only_the_clock, [faults.crash], "lacks the acknowledged write"),
    (a_read_leaves_the_stamps_behind, [skewed_count], WRONG),
    (trimming_leaves_the_horizon, [faults.pause], "a feed"),
    (a_learner_is_sent_no_history, [faults.wiped_disk], "a feed"),
    (records_age_by_cluster_time, [step_of_time], "cut short"),
    (a_departed_interval_leaves_its_records, [faults.pause], "history of no partition"),
]


@pytest.mark.parametrize(
    ("mistake", "kinds", "complaint"),
    [*MISTAKES, *(pytest.param(*each, marks=pytest.mark.soak) for each in SOAK_MISTAKES)],
)
def test_the_simulator_notices(mistake, kinds, complaint, monkeypatch):
    def run(seed):
        history_s = SHORT_HISTORY_S if mistake is trimming_leaves_the_horizon else 600
        moves = mistake is a_departed_interval_leaves_its_records
        HistorySimulation(
            seed,
            Snapshots,
            faults=kinds,
            history_s=history_s,
            reshapes=False,
            operations=[join, drain] if moves else [],
        ).run()

    mistake(monkeypatch.setattr)
    for seed in range(SEEDS_MAX):
        try:
            run(seed)
        except SimulationFailure as failure:
            if re.search(complaint, str(failure)):  # Another check may come first.
                print(f"seed {seed}: {failure!s:.200}")
                break
    else:
        pytest.fail(f"{SEEDS_MAX} seeds passed that check")
    monkeypatch.undo()
    run(seed)  # The mistake was the cause.


# The ceiling. It matters only where a successor's clock and stamps are both behind a read.


def fail_over(rig):
    before = rig.primary
    before.crash(noticed=True)
    rig.until(lambda: rig.primary is not before)


def copy_afresh_and_fail_over(rig):
    partition = rig.partition_at(b"")
    for node in set(partition.replicas) - {partition.primary}:
        rig.by_id[node].core.manager.copies[partition.id].damage("it is wanted afresh")
        rig.sleep(1)
        rig.settle()
    fail_over(rig)


def split(rig):
    rig.finish(ask(rig, admin.SplitPartition("t", rig.position(5))))
    rig.until(lambda: len(rig.metadata.map.partitions) == 2)


def reads_wait_for_no_ceiling(patch):
    patch(closing, "closed_through", lambda leader, now: min(leader.log.changes_above, now))


def a_primary_ignores_the_ceiling(patch):
    patch(Copy, "promised", property(lambda copy: copy.log.last_index and copy.progress.version))


def a_learner_is_not_told_the_ceiling(patch):
    take = Learner._take
    patch(Learner, "_take", lambda self, chunk: take(self, replace(chunk, ceiling=0)))


def a_child_forgets_the_ceiling(patch):
    inherit = PartitionManager._inherit

    def forgetful(self, state):
        is_complete = inherit(self, state)
        state.copy.progress.ceiling = 0
        return is_complete

    patch(PartitionManager, "_inherit", forgetful)


def a_cutover_forgets_the_ceiling(patch):
    stored = ShadowTrigger._on_stored

    def forgetful(self, sealed):
        stored(self, replace(sealed, row_version=self._leader.primary.version))

    patch(ShadowTrigger, "_on_stored", forgetful)


def writes_after_a_read(event):
    """Whether a write lands above a version that was read, although time has gone back an hour."""
    rig, time_us = HistoryRig(RANGE), NodeClock.time_us
    rig.put(1, "before")
    for pause_s in 2, 0.3:  # The second read lies above every stamp, and below the first's ceiling.
        rig.sleep(pause_s)
        at = rig.now()
        assert rig.value_at(1, at) == "before"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(NodeClock, "time_us", lambda self: time_us(self) - 3_600 * SECOND)
        for node in rig.nodes:  # As on nodes that have had no part in it.
            node.core.stamps.highest = FIRST_STAMP
        event(rig)
        return rig.put(1, "after") > at


@pytest.mark.parametrize(
    ("event", "mistake"),
    [
        (fail_over, reads_wait_for_no_ceiling),
        (fail_over, a_primary_ignores_the_ceiling),
        (copy_afresh_and_fail_over, a_learner_is_not_told_the_ceiling),
        (split, a_child_forgets_the_ceiling),
        (rekey, a_cutover_forgets_the_ceiling),
    ],
)
def test_no_successor_commits_below_a_version_that_was_read(event, mistake, monkeypatch):
    assert writes_after_a_read(event)
    mistake(monkeypatch.setattr)
    assert not writes_after_a_read(event)


def a_replaced_primary_gives_a_time_too_early():
    """Its clock is behind, and it has not heard of its successor or of a write there."""
    rig = HistoryRig(RANGE)
    rig.put(1, "before")
    old, answers = rig.primary, []
    old.drop_connection()
    for other in [ROUTERS, *(node.name for node in rig.nodes if node is not old)]:
        rig.world.cuts.update([(old.name, other), (other, old.name)])
    rig.until(lambda: rig.primary is not old)
    acknowledged = rig.put(1, "after")
    old.core.clock.origin_ms -= 2_000
    old.deliver(old.core.serve, answers.append, Request("", rig.table.layout, Now(ALL)))
    rig.until(lambda: answers)
    return answers[0].status == Status.OK and answers[0].version < acknowledged


def test_a_snapshots_time_comes_from_primaries_under_lease(monkeypatch):
    assert not a_replaced_primary_gives_a_time_too_early()
    a_snapshots_time_needs_no_lease(monkeypatch.setattr)
    assert a_replaced_primary_gives_a_time_too_early()


def a_restored_table_counts_from_its_rows(patch):
    design = tables.design

    def from_nothing(*args):
        made = design(*args)
        partitions = [replace(partition, version_floor=0) for partition in made.partitions]
        return tables.Blueprint(replace(made.table, created=0), partitions)

    patch(tables, "design", from_nothing)


def writes_after_a_restore():
    """Whether a write lands above a backup that was taken by a clock an hour ahead."""
    rig = HistoryRig(RANGE)
    origin = Origin(rig.table, (), (), rig.now() + 3_600 * SECOND)
    rig.finish(ask(rig, admin.DropTable(rig.table.id)))
    rig.finish(ask(rig, admin.CreateTable("t", RANGE, "restore", origin=origin)))
    rig.finish(ask(rig, admin.FinishRestore(rig.table.id)))
    return rig.put(1, "after") > origin.version


def test_a_restored_table_starts_above_its_backup(monkeypatch):
    assert writes_after_a_restore()
    a_restored_table_counts_from_its_rows(monkeypatch.setattr)
    assert not writes_after_a_restore()


def lead_after_splits():
    rig = HistoryRig(RANGE)
    for n in range(6, 0, -1):
        rig.put(0, n)
        rig.finish(ask(rig, admin.SplitPartition("t", rig.position(n))))
    assert len(rig.metadata.map.partitions) == 7
    return rig.put(0, "last") - rig.primary.core.clock.time_us()


def test_handovers_in_a_row_leave_versions_within_a_second_of_the_time(monkeypatch):
    assert lead_after_splits() < 1.1 * SECOND
    monkeypatch.setattr(Stamps, "ceiling", lambda self, reserve_us: self.highest + reserve_us)
    assert lead_after_splits() > 3 * SECOND
