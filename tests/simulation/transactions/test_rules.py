"""Each rule of transactions is needed: a story that ends well ends badly with the rule off."""

import pytest

from shardkv.internal.transactions.attempt import Attempt as ClientAttempt
from shardkv_proto.limits import INT_MAX
from shardkv_server.core.features.history.peers import PeerClocks
from shardkv_server.core.features.history.trimmer import Trimmer
from shardkv_server.core.features.rekey.source import ShadowTrigger
from shardkv_server.core.features.transactions import Transactions, recovery, validation
from shardkv_server.core.features.transactions.coordinator import Attempt
from shardkv_server.core.features.transactions.entry import SharedEntry
from shardkv_server.core.features.transactions.participant import Participant
from shardkv_server.core.partition.backfill import Backfill
from shardkv_server.core.partition.leader import Leader
from shardkv_server.core.partition.locks import Locks
from shardkv_server.core.partition.uncommitted import Uncommitted
from shardkv_server.core.requests import admission
from shardkv_server.core.requests.feeds import Feeds
from shardkv_server.core.requests.reads import Read
from shardkv_server.core.requests.snapshots import SnapshotReads
from shardkv_server.core.requests.writes import WriteRequests
from tests.simulation.transactions import stories
from tests.simulation.transactions.simulation import TransactionSimulation
from tests.simulation.transactions.stage import play
from tests.simulation.world import SimulationFailure

RULES = []
SEEDS_MAX = 100

TORN = "left .* not|G-single"
TWICE = "more than once|twice|do not rise"
MISREAD = "read .* which held|G-single|G2-item"
LEFT = "a lock or a record is left"
OUT_OF_ORDER = "do not rise"


def shown_by(story, complaint):
    def note(omission):
        RULES.append(pytest.param(omission, story, complaint, id=omission.__name__))
        return omission

    return note


def always(answer):
    return lambda *arguments: answer


def around(patch, owner, name):
    """Replace a function with one that is first given the original."""
    original = getattr(owner, name)
    return lambda wrapper: patch(owner, name, lambda *given: wrapper(original, *given))


# Step 1.


@shown_by(stories.a_participant_runs_ahead, TORN)
def the_version_ignores_the_locks(patch):
    patch(Attempt, "commit_version", lambda self: self._coordinator.stamps.now() + 1)


@shown_by(stories.a_row_from_ahead_is_read, MISREAD)
def the_version_ignores_the_reads(patch):
    patch(PeerClocks, "accept", always(True))


@shown_by(stories.a_request_for_a_lock_comes_again_after_the_commit, TWICE)
def a_lock_has_an_old_stamp(patch):
    patch(Participant, "stamp_for_locks", always(1))


@shown_by(stories.a_row_of_the_home_is_written_before_the_decision, OUT_OF_ORDER)
def the_homes_own_locks_stop_no_write(patch):
    patch(Locks, "blocks", lambda self, at: at in self.held and self.held[at].is_logged)


@shown_by(stories.a_row_of_the_home_is_read_while_the_decision_is_pending, MISREAD)
def the_home_lets_go_before_its_decision_commits(patch):
    @around(patch, SharedEntry, "release")
    def at_once(release, self, lock):
        release(self, lock)
        if not lock.is_logged:
            self.locks.settle(self._released.pop())


@shown_by(stories.a_read_passes_a_later_lock, MISREAD)
def a_read_notes_a_stamp_above_a_lock(patch):
    around(patch, Locks, "stamp_to_note")(lambda stamp, self, locks: stamp(self, ()))


# Step 2.


@shown_by(stories.a_row_changes, MISREAD)
def a_changed_row_is_valid(patch):
    patch(validation, "key_has_changed", always(False))


@shown_by(stories.a_row_is_deleted, MISREAD)
def a_deleted_row_is_valid(patch):
    @around(patch, validation, "key_has_changed")
    def if_it_is_there(has_changed, leader, read):
        return leader.state.row(read.start) and has_changed(leader, read)


@shown_by(stories.a_row_is_deleted_and_forgotten, MISREAD)
def a_read_from_before_the_horizon_is_valid(patch):
    patch(validation, "may_be_trimmed", always(False))


@shown_by(stories.a_row_is_about_to_change, MISREAD)
def a_pending_row_is_valid(patch):
    patch(validation, "key_is_pending", always(False))


@shown_by(stories.each_reads_what_the_other_writes, "G2-item")
def a_locked_row_is_valid(patch):
    patch(validation, "locks_on", always([]))


@shown_by(stories.a_phantom_appears, MISREAD)
def a_changed_interval_is_valid(patch):
    patch(validation, "interval_has_changed", always(False))


@shown_by(stories.a_phantom_is_about_to_appear, MISREAD)
def a_pending_interval_is_valid(patch):
    patch(validation, "interval_is_pending", always(False))


@shown_by(stories.each_scans_where_the_other_inserts, "G2-item")
def a_locked_interval_is_valid(patch):
    @around(patch, validation, "locks_on")
    def keys_only(locks_on, leader, reads, attempt):
        return locks_on(leader, [read for read in reads if not read.end], attempt)


@shown_by(stories.a_replaced_primary_is_asked_to_validate, "G-single-realtime")
def validation_needs_no_lease(patch):
    patch(Participant, "has_lease", always(True))


@shown_by(stories.a_row_is_written_after_a_home_that_runs_ahead_has_read_it, MISREAD)
def validation_does_not_close(patch):
    patch(Participant, "close", always(True))


@shown_by(stories.the_same_after_a_failover, MISREAD)
def validation_needs_no_ceiling(patch):
    around(patch, Participant, "close")(lambda close, *given: close(*given) or True)


async def _nothing(*arguments):
    return None


@shown_by(stories.a_reader_sees_half_of_a_transaction, "G-single")
def a_transaction_with_no_writes_is_not_validated(patch):
    patch(ClientAttempt, "_validate", _nothing)


@shown_by(stories.and_then_its_function_raises, "G-single")
def an_exception_is_not_validated(patch):
    patch(ClientAttempt, "abort", _nothing)


@shown_by(stories.and_then_a_condition_fails, "G-single")
def a_failed_condition_is_not_validated(patch):
    @around(patch, Attempt, "_validate")
    def unless_failed(validate, self):
        return self._await_decision() if self.outcome else validate(self)


# Step 3.


@shown_by(stories.a_commit_comes_again_while_it_waits_for_a_lock, TWICE)
def the_id_is_checked_only_on_arrival(patch):
    patch(Attempt, "known_outcome", lambda self, entry: self.transaction.known)


@shown_by(stories.a_commit_comes_again_once_it_is_forgotten, TWICE)
def an_id_has_no_horizon(patch):
    patch(admission, "id_refusal", always(None))


@shown_by(
    stories.a_refused_commit_comes_again_when_it_could_succeed, "was refused, but took effect"
)
def a_refusal_is_not_logged(patch):
    @around(patch, Attempt, "log_outcome")
    def if_it_commits(log, self, entry, outcome):
        return outcome.status or log(self, entry, outcome)


@shown_by(stories.a_home_is_dropped_before_it_decides, TORN)
def a_sealed_home_decides(patch):
    patch(Participant, "refusal_to_decide", always(""))
    patch(Attempt, "tick", always(None))


@shown_by(stories.a_commit_is_acknowledged_and_its_row_looked_up, "index global lacks")
def the_caller_does_not_wait_for_indexes(patch):
    patch(Attempt, "keeps_writers", always(False))


# Step 4.


@shown_by(stories.a_participant_splits_between_two_locks, TORN)
def commit_records_clear_all_at_once(patch):
    @around(patch, Leader, "on_ack")
    def and_the_rest(on_ack, self, ack):
        on_ack(self, ack)
        if ack.committed:
            self.resolver.give_up()


@shown_by(stories.a_request_for_a_lock_comes_again_after_the_commit, TWICE)
def any_lock_of_the_attempt_resolves(patch):
    patch(Participant, "is_committed_by", lambda self, lock, version: version > 0)


@shown_by(stories.a_participant_is_rekeyed, "no progress .* a rekey")
def a_seal_keeps_resolves_out(patch):
    patch(Leader, "_may_resolve", Leader.is_serving)


# Waiting.


@shown_by(stories.a_locked_row_is_read, "G-single-realtime")
def a_read_does_not_wait(patch):
    patch(Read, "awaits", always(False))


@shown_by(stories.a_locked_row_is_written, OUT_OF_ORDER)
def a_write_does_not_wait(patch):
    patch(WriteRequests, "_wait_for_locks", lambda self, leader, request, slots, known: slots)


@shown_by(stories.a_write_comes_again_while_it_waits, TWICE)
def a_waiting_write_does_not_check_its_id_again(patch):
    patch(WriteRequests, "recalls_id", always(True))
    patch(Uncommitted, "outcomes", always({}))


@shown_by(stories.two_lock_in_opposite_orders, "no progress")
def the_younger_waits_too(patch):
    patch(Participant, "may_wait_for", always(True))


@shown_by(stories.the_older_of_two_gives_way_last, "overtook")
def giving_way_loses_the_age(patch):
    @around(patch, Attempt, "_give_way")
    def as_new(give_way, self, contested):
        self.transaction.age = self._coordinator.stamps.clock.request_ms() << 20
        give_way(self, contested)


@shown_by(stories.a_vote_comes_after_its_attempt_has_ended, TORN)
def attempts_share_an_id(patch):
    @around(patch, Attempt, "__init__")
    def by_request(begin, self, coordinator, transaction):
        begin(self, coordinator, transaction)
        del coordinator.attempts[self.id]
        self.id = int.from_bytes(transaction.commit.request_id[-7:])
        coordinator.attempts[self.id] = self


# Locks that last.


@shown_by(stories.the_home_and_the_client_die, "a lock is left")
def a_lock_never_asks(patch):
    patch(recovery, "ask_homes", always([]))


@shown_by(stories.a_lock_asks_before_the_decision, TORN)
def a_running_attempt_is_called_aborted(patch):
    patch(Transactions, "is_running", always(False))


@shown_by(stories.a_lock_asks_about_a_decision_that_is_then_lost, TORN)
def a_pending_decision_is_called_committed(patch):
    @around(patch, Transactions, "is_running")
    def until_decided(is_running, self, attempt):
        return is_running(self, attempt) and bool(self.coordinator.attempts[attempt]._awaited)


@shown_by(stories.a_lock_asks_after_the_decision, TORN)
def a_committed_attempt_is_called_aborted(patch):
    patch(recovery, "committed_version", always(0))


@shown_by(stories.a_lock_asks_a_replaced_primary, TORN)
def any_primary_may_say_aborted(patch):
    patch(Transactions, "tell_aborted", lambda self, home, *sent: self._runtime.send(*sent))


@shown_by(stories.the_home_is_dropped_and_its_abort_is_lost, "a lock is left")
def a_lock_waits_for_a_home_that_has_gone(patch):
    around(patch, recovery, "ask_homes")(lambda ask, leader: [*ask(leader)][:0])


# Work in the background.


@shown_by(stories.a_locked_row_expires, OUT_OF_ORDER)
def expiry_does_not_wait(patch):
    patch(Locks, "blocks", always(False))


@shown_by(stories.a_range_with_a_locked_row_is_deleted, OUT_OF_ORDER)
def a_range_deletion_does_not_wait(patch):
    patch(Locks, "first_held", lambda self, start, end: end)


@shown_by(stories.an_index_is_built_over_a_lock, "index global lacks")
def an_index_build_does_not_wait(patch):
    patch(Backfill, "awaits_locks", always(False))


@shown_by(stories.a_participant_is_rekeyed, LEFT)
def a_cutover_does_not_wait_for_locks(patch):
    patch(ShadowTrigger, "awaits_locks", always(False))


@shown_by(stories.a_lock_is_asked_for_under_the_seal, LEFT)
def a_sealed_table_takes_new_locks(patch):
    patch(Participant, "_refusal_to_lock", always(""))


@shown_by(stories.a_home_is_rekeyed, TORN)
def a_cutover_does_not_wait_for_commit_records(patch):
    patch(ShadowTrigger, "awaits_commit_records", always(False))


@shown_by(stories.a_home_is_dropped, TORN)
def a_drop_does_not_wait_for_commit_records(patch):
    @around(patch, Leader, "advance")
    def as_if_drained(advance, self):
        records = self.outbox.commit_records
        if not self.table.dropping:
            return advance(self)
        self.outbox.commit_records = 0
        request = advance(self)
        self.outbox.commit_records = records
        return request


# Snapshots and the feed.


@shown_by(stories.a_locked_row_is_read_at_its_commit_version, "a read of u at .* is wrong")
def a_read_of_the_past_does_not_wait(patch):
    patch(SnapshotReads, "may_commit_by", always(False))


@shown_by(stories.a_snapshot_is_taken_of_a_participant_alone, "a snapshot lacks")
def a_snapshots_time_does_not_wait(patch):
    patch(SnapshotReads, "awaits_locks", always(False))


@shown_by(stories.a_feed_meets_a_lock, "a feed passed")
def the_feed_goes_past_a_lock(patch):
    patch(Feeds, "below_locks", always(INT_MAX))


@shown_by(stories.a_lock_outlasts_the_history, "history was trimmed")
def trimming_goes_past_a_lock(patch):
    patch(Trimmer, "limit", always(INT_MAX))


@pytest.mark.parametrize(("omission", "story", "complaint"), RULES)
def test_a_check_fails_without_the_rule(omission, story, complaint, monkeypatch):
    play(story)
    omission(monkeypatch.setattr)
    with pytest.raises(SimulationFailure, match=complaint):
        play(story)


@pytest.mark.soak
@pytest.mark.parametrize(
    "omission",
    [
        a_changed_interval_is_valid,
        a_locked_row_is_valid,
        a_read_does_not_wait,
        any_lock_of_the_attempt_resolves,
        a_lock_never_asks,
    ],
)
def test_seeds_come_upon_it_too(omission, monkeypatch):
    omission(monkeypatch.setattr)
    with pytest.raises(SimulationFailure):
        for seed in range(SEEDS_MAX):
            TransactionSimulation(seed).run()
    print(f"seed {seed}")
    monkeypatch.undo()
    TransactionSimulation(seed).run()  # The omission was the cause.
