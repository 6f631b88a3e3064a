"""Each rule of replication is needed, and the simulator can tell: with it off, a check fails."""

import pytest
from msgspec.structs import replace

from shardkv.internal.requests.calls import WriteCall
from shardkv.internal.retry import WriteRetries
from shardkv_proto.cluster.control import Sealed
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.expressions.conditions import compile_where, encode_where
from shardkv_proto.expressions.tree import Or
from shardkv_proto.operations import Detail, Status
from shardkv_router.controller.partitions.leadership import Leadership
from shardkv_router.controller.partitions.split_merge import SplitMerge
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.idempotency import IdempotencyRecords
from shardkv_server.core.partition.uncommitted import Uncommitted
from shardkv_server.core.replication.copy import Copy
from shardkv_server.core.replication.lease import Grant
from shardkv_server.core.replication.membership import Membership
from shardkv_server.core.replication.messages import Append
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.replication.replica import Replica
from shardkv_server.core.replication.takeover import Takeover
from shardkv_server.core.requests import admission
from shardkv_server.core.runtime import InvariantError
from shardkv_server.core.storage.entries import EntryLog
from tests.simulation import faults, operations
from tests.simulation.control import Metadata
from tests.simulation.nodes import SimulatedNode
from tests.simulation.simulation import Simulation
from tests.simulation.world import SimulationFailure

SEEDS_MAX = 400


def any_controller_may_write(patch):
    patch(Metadata, "accepts", lambda self, term, revision: True)


def one_follower_is_enough(patch):
    def await_one(self, joining):
        self._joining, self.required = joining, self._members[:1]

    patch(Membership, "_await", await_one)


def a_proposed_member_is_not_waited_for(patch):
    def await_members(self, joining):
        self._joining, self.required = joining, self._members

    patch(Membership, "_await", await_members)


def any_replica_may_lead(patch):
    appoint = Leadership._appoint

    def appoint_anyone(self, partition, resigned):
        if change := appoint(self, replace(partition, in_sync=partition.replicas), resigned):
            in_sync = tuple(dict.fromkeys([*partition.in_sync, change[0].primary]))
            return replace(change[0], in_sync=in_sync), change[1]
        return None

    patch(Leadership, "_appoint", appoint_anyone)


def a_wiped_disk_keeps_its_id(patch):
    patch(SimulatedNode, "new_storage_id", lambda self: self.name)


def a_restarted_primary_keeps_its_epoch(patch):
    on_record = Replica.on_record

    def lead_on(self, record):
        copy = self.copy
        was_leading = record.primary == copy.runtime.id and record.epoch == copy.progress.epoch
        if was_leading and copy.is_complete and not isinstance(self.role, Primary):
            self._enter(record.epoch, leading=True)
        on_record(self, record)

    patch(Replica, "on_record", lead_on)
    # Rule 10 covers for this one wherever the follower that has the lost entries answers.
    patch(Takeover, "is_over", True)
    patch(Takeover, "on_promise", lambda self, node, promise: None)
    patch(EntryLog, "checksum_at", lambda self, index: 0)


def old_epochs_are_accepted(patch):
    receive = Replica.receive

    def receive_any(self, sender, message):
        receive(self, sender, message)
        if message.epoch < self.copy.progress.epoch and not isinstance(self.role, Primary):
            self.role.receive(sender, message)
            # Rule 10 covers for this one once the follower has heard from the new primary.
            if isinstance(message, Append) and self.copy.is_complete and self.role._fits(message):
                self.copy.merge(message.entries)

    patch(Replica, "receive", receive_any)


def conditions_see_only_committed_rows(patch):
    patch(Uncommitted, "row", lambda self, position: self._copy.machine.row(position))


def conditions_on_values_alone_see_only_committed_rows(patch):
    run = Evaluation.run

    def judge_early(self, write):
        if write.where:
            stored = self._leader.state.row(write.position)
            holds = compile_where(write.where)(fields_of(stored) if stored else {})
            write = replace(write, where=b"" if holds else encode_where(Or(())))
        return run(self, write)

    patch(Evaluation, "run", judge_early)


def _showing_committed_rows(patch, status):
    run = Evaluation.run

    def show_committed(self, write):
        outcome = run(self, write)
        if outcome.status != status or not outcome.detail:
            return outcome
        return replace(outcome, detail=Detail(self._leader.state.row(write.position) or b""))

    patch(Evaluation, "run", show_committed)


def a_failure_gives_the_committed_row(patch):
    _showing_committed_rows(patch, Status.CONDITION_FAILED)


def a_write_returns_the_committed_row(patch):
    _showing_committed_rows(patch, Status.OK)


def logs_are_not_cut_back(patch):
    patch(EntryLog, "holds", lambda self, index, epoch: index <= self.last_index)


def a_new_primary_serves_at_once(patch):
    def has_begun(self):
        return self._first_index and self.copy.is_complete and not self._has_stopped

    patch(Primary, "has_taken_over", property(has_begun))


def a_replica_joins_before_it_has_caught_up(patch):
    def first_willing(self, first_index):
        outside = (f for f in self.followers.values() if f not in self._members)
        return next(filter(self._may_join, outside), None)

    patch(Membership, "_newcomer", first_willing)


def reads_need_no_lease(patch):
    patch(Primary, "was_primary_at", lambda self, moment: True)


def leases_are_not_waited_out(patch):
    patch(Grant, "has_ended", lambda self, now: True)


def outcomes_are_not_remembered(patch):
    patch(IdempotencyRecords, "outcomes", lambda self, request: {})


def outcomes_have_no_horizon(patch):
    patch(admission, "id_refusal", lambda *arguments: None)


def a_client_gives_a_write_in_doubt_a_new_id(patch):
    send = WriteCall._send

    def send_renamed(self, items):
        self._expired += filter(self._retries.in_doubt, self._writes)
        send(self, items)

    patch(WriteCall, "_send", send_renamed)


def a_client_calls_a_write_in_doubt_unavailable(patch):
    patch(WriteRetries, "give_up", lambda self, write, error: error)


def entries_count_before_they_are_synced(patch):
    append = Copy.append

    def append_and_claim(self, entries):
        append(self, entries)
        self.synced_index = self.log.last_index

    patch(Copy, "append", append_and_claim)


FAILOVERS = [faults.crash, faults.isolation, faults.bad_network]

# The number of the rule in docs/architecture.md, how it is broken, and the faults that show it.
BREAKAGES = [
    (1, any_controller_may_write, [faults.controller_change, faults.crash]),
    (2, one_follower_is_enough, FAILOVERS),
    (2, a_proposed_member_is_not_waited_for, FAILOVERS),
    (2, entries_count_before_they_are_synced, [faults.power_cut, faults.slow_disk]),
    (3, any_replica_may_lead, FAILOVERS),
    (4, a_wiped_disk_keeps_its_id, [faults.wiped_disk]),
    (5, a_restarted_primary_keeps_its_epoch, [faults.power_cut, faults.slow_disk]),
    (5, old_epochs_are_accepted, [faults.partial_isolation]),
    (6, conditions_see_only_committed_rows, [faults.slow_disk]),
    (6, conditions_on_values_alone_see_only_committed_rows, [faults.slow_disk]),
    (6, a_failure_gives_the_committed_row, [faults.slow_disk]),
    (6, a_write_returns_the_committed_row, [faults.slow_disk]),
    (6, logs_are_not_cut_back, FAILOVERS),
    (7, a_new_primary_serves_at_once, FAILOVERS),
    (7, a_replica_joins_before_it_has_caught_up, FAILOVERS),
    (8, reads_need_no_lease, [faults.isolation]),
    (8, leases_are_not_waited_out, [faults.isolation]),
    (9, outcomes_are_not_remembered, FAILOVERS),
    (9, a_client_gives_a_write_in_doubt_a_new_id, FAILOVERS),
    (9, a_client_calls_a_write_in_doubt_unavailable, FAILOVERS),
    (9, outcomes_have_no_horizon, [faults.bad_network, faults.wrong_clock]),
]


@pytest.mark.parametrize(
    ("breakage", "kinds"),
    [pytest.param(b, kinds, id=f"{rule}-{b.__name__}") for rule, b, kinds in BREAKAGES],
)
def test_a_check_fails_without_the_rule(breakage, kinds, monkeypatch):
    breakage(monkeypatch.setattr)
    for seed in range(SEEDS_MAX):
        try:
            Simulation(seed, kinds).run()
        except (SimulationFailure, InvariantError) as failure:
            if "no progress" not in str(failure):  # Only a broken promise counts, not a stall.
                print(f"seed {seed}: {failure}")
                break
    else:
        pytest.fail(f"{SEEDS_MAX} seeds passed with the rule switched off")
    monkeypatch.undo()
    Simulation(seed, kinds).run()  # The breakage was the cause.


def test_a_check_fails_if_a_split_does_not_wait_for_its_seal(monkeypatch):
    def run(seed):
        Simulation(seed, [faults.isolation], operations=[operations.split]).run()

    def take_any_entry(self, job):
        self._requests |= {id: Sealed(id, 0, 0, 0) for id in job.parents}
        return True

    monkeypatch.setattr(SplitMerge, "_is_sealed", take_any_entry)
    with pytest.raises((SimulationFailure, InvariantError), match=r"^(?!no progress)"):
        for seed in range(SEEDS_MAX):
            run(seed)
    monkeypatch.undo()
    run(seed)
