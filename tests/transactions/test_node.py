"""The commit protocol, a message at a time."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from shardkv import F
from shardkv_proto import admin
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.ranges import Erase, Erased
from shardkv_proto.encoding.rows import fields_of
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import OutcomeUnknown
from shardkv_proto.limits import INT_MAX, TRANSACTION_WRITES_MAX
from shardkv_proto.operations import Kind, Status, Write
from shardkv_proto.requests import Changes, Commits, Gets, Now, Query, Scan, Writes
from shardkv_proto.transactions import Commit, Noted
from shardkv_server import metrics
from shardkv_server.core.features.transactions import staging, validation
from shardkv_server.core.features.transactions.messages import AskDecision, AskVote, Decision, Vote
from shardkv_server.core.partition import locks
from shardkv_server.core.partition.outbox.applier import Applier
from shardkv_server.core.partition.outbox.messages import Batch, Resolve
from tests.transactions.node_rig import A, B, C, NodeRig, add, at, delete, put, value_of

OK, CONFLICT = Status.OK, Status.CONFLICT
AROUND_B = [(at(100), at(200))]


@pytest.fixture
def rig(monkeypatch):
    return NodeRig(monkeypatch)


def decided_but_unresolved(rig, *writes):
    rig.hold(Resolve, AskDecision)
    outcome = rig.decide(rig.transaction(*writes))
    assert outcome.status == OK and rig.locks
    return outcome.version


def locked_but_undecided(rig, commit):
    rig.hold(Vote)
    replies = rig.submit(commit)
    rig.until(lambda: rig.held)
    home_vote, rig.held = rig.held, []
    core, sender, vote = home_vote[0]
    rig.by_id[sender].deliver(core.transactions.receive, sender, vote)
    rig.until(lambda: rig.held)
    return replies


def test_one_partition_is_one_entry_and_many_transactions_share_it(rig):
    log, id = rig.replica_at(at(A)).copy.log, rig.new_id()
    before = log.last_index
    commits = [
        replace(rig.transaction(add(A, 1), put(A + n + 1, n)), request_id=id, ordinal=n).encode()
        for n in range(20)
    ]
    reply = rig.reply(rig.start(Commits(commits), A))
    assert set(reply.statuses) == {OK} and len(set(reply.versions)) == 20
    assert log.last_index == before + 1 and rig.values(A) == [30]


def test_the_steps_of_transactions_across_partitions_share_entries(rig):
    logs = [rig.replica_at(at(n)).copy.log for n in (A, B)]
    before = sum(log.last_index for log in logs)
    commits = [rig.transaction(put(A + n, n), put(B + n, n)).encode() for n in range(50)]
    assert set(rig.reply(rig.start(Commits(commits), A)).statuses) == {OK}
    rig.until(lambda: not rig.locks)
    assert sum(log.last_index for log in logs) - before < 25


@pytest.mark.parametrize("age_of_second", [1, 3])
def test_of_two_that_each_read_what_the_other_writes_one_conflicts(rig, age_of_second):
    reads = [rig.note(A), rig.note(B)]
    first = rig.submit(rig.transaction(put(A, 0), reads=reads, began_ms=2))
    second = rig.submit(rig.transaction(put(B, 0), reads=reads, began_ms=age_of_second))
    assert sorted(rig.outcome(each).status for each in (first, second)) == [OK, CONFLICT]
    assert sorted(rig.values(A, B)) == [0, 10]


@pytest.mark.parametrize("others", [0, 40], ids=["quiet", "busy"])
@pytest.mark.parametrize("rows", [0, 40], ids=["small", "large"])
def test_a_scan_conflicts_with_a_row_that_came_and_went_and_with_no_other(
    rig, monkeypatch, rows, others
):
    monkeypatch.setattr(validation, "PAGE_ITEMS", 5)
    rig.decide(rig.transaction(put(B, 0), *(put(110 + n, 0) for n in range(rows))))
    scan = rig.note_scan(110, 160)
    rig.decide(rig.transaction(put(B, 1), *(put(160 + n, 0) for n in range(others))))
    assert rig.decide(rig.transaction(put(A, 1), reads=[scan])).status == OK
    rig.write([put(155, 0)])
    rig.write([delete(155)])
    assert rig.decide(rig.transaction(put(A, 2), reads=[scan])).status == CONFLICT
    assert rig.decide(Commit(reads=[scan])).status == CONFLICT


def test_an_absence_is_not_vouched_for_once_its_history_is_trimmed(monkeypatch):
    rig = NodeRig(monkeypatch, history_ms=1_000)
    absent, present = rig.note(150), rig.note(B)
    rig.write([put(150, 0)])
    version = rig.write([delete(150)])[0].version
    rig.until(lambda: rig.replica_at(at(B)).state.history.horizon >= version)
    assert rig.decide(Commit(reads=[absent])).status == CONFLICT
    assert rig.decide(Commit(reads=[present])).status == OK


def test_conditional_updates_of_two_hot_rows_never_conflict(rig):
    take = [add(n, -1, F("v") >= 1) for n in (A, B)]
    started = [rig.submit(rig.transaction(*take[:: 1 if n % 2 else -1])) for n in range(16)]
    statuses = sorted(rig.outcome(each).status for each in started)
    assert statuses == [OK] * 10 + [Status.CONDITION_FAILED] * 6
    assert rig.values(A, B) == [0, 0]


def test_the_first_failure_is_named_unless_the_reads_are_out_of_date(rig):
    writes = put(A, 1), add(B, 1, F("v") > 10), add(A, 1, F("v") > 10), add(C + 1, 1)
    read = rig.note(C)
    failure = rig.decide(rig.transaction(*writes, reads=[read]))
    assert (failure.status, failure.detail.index) == (Status.CONDITION_FAILED, 1)
    assert value_of(failure.detail.old) == 10
    rig.write([put(C, 11)])
    assert rig.decide(rig.transaction(*writes, reads=[read])).status == CONFLICT
    assert rig.values(A, B) == [10, 10] and not rig.locks


def test_a_commit_sent_again_while_it_waits_for_a_lock_takes_effect_once(rig):
    decided_but_unresolved(rig, add(A, 1), add(B, 1))
    commit = rig.transaction(add(C, 1), add(B, 1), returns_rows=True)
    twice = [rig.submit(commit), rig.submit(commit)]
    plain = Writes(rig.new_id(), [add(B, 100)])
    twice += [rig.start(plain, B), rig.start(plain, B)]
    rig.sleep(0.2)
    assert not any(twice)
    rig.release()
    first, second, *writes = map(rig.outcome, twice)
    assert first == second == rig.decide(commit) and writes[0] == writes[1]
    assert value_of(first.detail.rows[0]) == 11 and rig.values(B, C) == [112, 11]


def test_a_request_id_tells_nothing_to_a_commit_on_another_table(rig):
    other = rig.another_table()
    decided_but_unresolved(rig, add(A, 1), add(B, 1))
    pairs = ((ours, theirs) for ours in (A, C) for theirs in (A, B))
    home, row = next((a, b) for a, b in pairs if rig.primary_of(a) is rig.primary_of(b, other))
    commit = rig.transaction(add(home, 1), add(B, 1), returns_rows=True)
    asking = replace(commit, writes=[], home_layout=other.layout, home_position=at(row))
    waiting, meanwhile = rig.submit(commit), rig.submit(asking)
    rig.sleep(0.2)
    rig.release()
    assert rig.outcome(waiting).detail.rows
    assert rig.outcome(meanwhile).status == Status.RETRY
    assert rig.decide(asking).status == Status.INVALID


def test_settling_gives_the_outcome_or_else_rules_one_out(rig):
    done, late = rig.transaction(add(A, 1), add(B, 1)), rig.transaction(add(A, 5), add(B, 5))
    assert rig.decide(done) == rig.decide(replace(done, writes=[]))
    assert rig.decide(replace(late, writes=[])).status == rig.decide(late).status == CONFLICT
    assert rig.values(A, B) == [11, 11]


def test_a_late_twin_of_a_lock_is_not_resolved_again(rig):
    rig.hold(AskVote, Resolve)
    replies = rig.submit(rig.transaction(add(A, 1), add(B, 1)))
    rig.until(lambda: rig.held)
    twin, rig.held = rig.held, []
    rig.hold(Resolve)
    rig.deliver(twin)
    rig.until(lambda: replies and rig.held)
    resolve = list(rig.held)
    rig.release()
    rig.until(lambda: not rig.locks)
    rig.deliver(twin)
    rig.until(lambda: rig.locks)
    rig.deliver(resolve)
    assert rig.values(A, B) == [11, 11] and not rig.locks


def test_all_that_touches_a_locked_row_waits_for_it(rig):
    rig.index("i", "v:int", scope="local")
    before = rig.reply(rig.start(Now(AROUND_B), B)).version
    version = decided_but_unresolved(rig, put(A, 1), put(B, 1), put(B + 1, 1))
    waiting = [
        rig.start(body, B)
        for body in (
            Gets([at(B)]),
            Gets([at(B)], at=version),
            Scan(at(100), at(200)),
            Scan(at(100), at(200), at=version),
            Query(rig.table.indexes[0].id, AROUND_B, Scan(b"", END)),
            Changes(AROUND_B, before, through=version),
            Now(AROUND_B),
        )
    ]
    assert value_of(rig.reply(rig.start(Gets([at(B)], stale=True), B)).values[0]) == 10
    assert value_of(rig.reply(rig.start(Gets([at(B)], at=before), B)).values[0]) == 10
    rig.sleep(0.05)
    assert not any(waiting)
    rig.release()
    *reads, feed, now = map(rig.reply, waiting)
    assert [list(map(value_of, each.values)) for each in reads] == [[1]] * 2 + [[1, 1]] * 3
    assert [change.version for change in feed.changes] == [version] * 2 and now.version >= version


def test_a_stuck_lock_holds_up_no_other_key_and_is_reported(rig):
    decided_but_unresolved(rig, put(A, 1), put(B, 1))
    assert rig.reply(rig.start(Gets([at(B), at(B + 1)]), B)).statuses == [Status.RETRY, OK]
    waiter = rig.submit(rig.transaction(put(C, 2), put(B, 2), wait_ms=2_000))
    rig.sleep(1.5)
    (report,) = rig.primary_of(B).core.transactions.long_locks()
    homes = [rig.partition_at(at(n)).id for n in (B, A)]
    assert [report.partition, report.home, report.rows, report.waiting] == [*homes, 1, 1]
    families = metrics._transactions(SimpleNamespace(node=rig.primary_of(B).core))
    shown = {family.name: family.samples[0].value for family in families}
    assert shown["shardkv_locked_rows"] >= 1 and shown["shardkv_lock_age_seconds"] >= 1.5
    assert rig.values(C) == [10] and rig.outcome(waiter).status == CONFLICT


def test_a_range_deletion_takes_a_row_that_is_only_a_lock_so_far(rig):
    decided_but_unresolved(rig, put(A, 1), put(B + 1, 1))

    def erase(start):
        step = Write(0, start, Kind.ERASE, Erase(at(200), b"").encode())
        return rig.start(Writes(rig.new_id(), [step]), B)

    assert Erased.decode(rig.outcome(erase(at(100))).value) == Erased(1, at(B + 1), 1)
    rest = erase(at(B + 1))
    rig.sleep(0.1)
    rig.release()
    assert Erased.decode(rig.outcome(rest).value) == Erased(1, at(200), 1)


def test_a_locked_row_neither_expires_nor_has_its_history_trimmed(monkeypatch):
    rig = NodeRig(monkeypatch, history_ms=1_000)
    rig.write([put(B, 10, ttl_ms=500)])
    version = decided_but_unresolved(rig, put(A, 1), put(B, 1))
    rig.write([put(B + 1, 1)])
    rig.sleep(4)
    hosted = rig.replica_at(at(B))
    assert hosted.state.row(at(B)) and hosted.state.history.horizon < version
    rig.release()
    assert rig.values(B) == [1]


def test_a_row_that_expired_before_it_was_read_gives_no_conflict(rig):
    rig.write([put(B, 10, ttl_ms=1)])
    rig.sleep(0.01)
    assert rig.decide(rig.transaction(put(B, 1), reads=[rig.note(B)])).status == OK


def test_an_index_build_sees_a_row_that_was_locked_before_it(rig):
    decided_but_unresolved(rig, put(A, 1), put(B + 1, "text"))
    index = Index(name="i", columns=parse_index_columns("v:int"), token="i", scope="global")
    rig.command(admin.CreateIndex(rig.table.id, index))
    rig.sleep(2)
    assert rig.table.indexes[0].state == "building"
    rig.release()
    rig.until(lambda: rig.table.indexes[0].state == "failed")


def test_the_answer_and_its_repeat_wait_for_another_partitions_synchronous_index(rig):
    rig.index("i", "v:int", scope="global")
    commit = rig.transaction((rig.another_table(), put(A, 1)), put(B, 1))
    rig.hold(Batch)
    for _ in range(2):
        assert rig.outcome(rig.submit(commit)).status == Status.IN_DOUBT
    assert rig.values(B) == [1]
    rig.release()
    assert rig.decide(commit).status == OK


@pytest.mark.parametrize("who", [A, B, None], ids=["home", "participant", "every node"])
@pytest.mark.parametrize("is_decided", [False, True])
def test_a_crash_leaves_all_of_it_or_none(rig, who, is_decided):
    if is_decided:
        decided_but_unresolved(rig, put(A, 1), put(B, 1))
    else:
        locked_but_undecided(rig, rig.transaction(put(A, 1), put(B, 1)))
    victims = [rig.primary_of(who)] if who else rig.nodes
    for node in victims:
        node.crash(noticed=True)
    rig.hold()
    rig.sleep(0.5)
    for node in victims:
        node.start()
    assert rig.values(A, B) == [1 if is_decided else 10] * 2
    rig.until(lambda: not rig.locks)


def test_a_lock_whose_abort_is_lost_asks_its_home_with_no_controller(rig):
    rig.controller.crash()
    rig.hold(Decision)
    failed = rig.decide(rig.transaction(put(A, 1), put(B, 1), add(C, 1, F("v") < 0)))
    assert failed.status == Status.CONDITION_FAILED and rig.locks
    rig.hold()
    assert rig.values(A, B) == [10, 10]


@pytest.mark.parametrize("point", [A + 1, B + 1], ids=["home", "participant"])
def test_a_split_between_decide_and_resolve_loses_no_row(rig, point):
    decided_but_unresolved(rig, put(A + 1, 1), put(B, 1), put(B + 1, 1))
    rig.command(admin.SplitPartition("t", at(point)))
    rig.hold()
    assert rig.values(A + 1, B, B + 1) == [1, 1, 1]


@pytest.mark.parametrize("is_home", [True, False])
def test_a_rekey_waits_for_commit_records_and_for_locks(rig, is_home):
    other = rig.another_table()
    writes = [put(A, 1), (other, put(B, 1))][:: 1 if is_home else -1]
    read, old = rig.note(C), rig.table
    rig.hold(Batch)  # So that the backfill has ended, and is not yet in.
    plan = rig.command(admin.RekeyTable("t", Schema.parse(range="n:int:desc"), "rekey"))
    rig.command(admin.SteerPlan(plan.id, "approve"))
    rig.until(lambda: len({batch.source for _, _, batch in rig.held}) == 3)
    rig.hold(Batch, Resolve, AskDecision)
    rig.submit(rig.transaction(*writes))
    rig.until(lambda: any(type(message) is Resolve for _, _, message in rig.held))
    rig.hold(Resolve, AskDecision)
    rig.until(lambda: rig.table.rekeying and rig.table.rekeying.seal)
    rig.until(lambda: not rig.table.rekeying or not rig.table.rekeying.seal)
    assert rig.table.layout == old.layout
    rig.hold()
    rig.until(lambda: rig.table.retired_layouts)
    rig.settle()
    moved = rig.get([rig.table.schema.position([A])])
    assert [value_of(moved.values[0]), *rig.values(B, table=other)] == [1, 1]
    assert rig.decide(rig.transaction((other, put(A, 1)), reads=[read])).status == CONFLICT


def test_a_drop_waits_for_its_commit_records(rig):
    other = rig.another_table()
    decided_but_unresolved(rig, (other, put(A, 1)), put(B, 1), put(C, 1))
    answers = []
    rig.controller.submit(admin.DropTable(other.id), answers.append)
    rig.until(lambda: answers)
    assert isinstance(answers[0], OutcomeUnknown) and rig.metadata.map.tables["u"].dropping
    rig.hold()
    rig.until(lambda: "u" not in rig.metadata.map.tables)
    assert rig.values(B, C) == [1, 1]


def test_a_dropped_home_aborts_what_it_had_not_decided(rig):
    other = rig.another_table()
    locked_but_undecided(rig, rig.transaction((other, put(A, 1)), put(B, 1)))
    rig.hold(Vote, Decision)
    rig.command(admin.DropTable(other.id))
    assert rig.values(B) == [10]


def test_a_table_with_a_lost_partition_can_be_dropped(rig):
    lost = rig.command(admin.CreateTable("u", rig.table.schema, "u", replicas=1)).table
    rig.settle()
    rig.primary_of(A, lost).crash(noticed=True)
    rig.command(admin.DropTable(lost.id))
    assert "u" not in rig.metadata.map.tables


def test_a_read_conflicts_with_a_rename_and_a_write_is_sent_again(rig):
    other, read = rig.another_table(), rig.note(A)
    rig.command(admin.RenameTable(rig.table.id, "u", "swap", rig.metadata.map.revision, swap=True))
    rig.settle()
    renamed = {other.layout: rig.table.renamed.revision}
    assert rig.outcome(rig.submit(rig.transaction(put(B, 1)))).status == Status.RETRY
    assert rig.decide(rig.transaction(put(B, 1), reads=[read], renamed=renamed)).status == CONFLICT


def test_a_bad_commit_fails_alone_and_writes_nothing(rig):
    good, layout = rig.transaction(put(A, 1), put(B, 1)), rig.table.layout
    bad = {
        "malformed": b"\x01",
        "limit of 1,000 writes": rig.transaction(*[put(A, 2)] * (TRANSACTION_WRITES_MAX + 1)),
        "4 MiB": rig.transaction(*[put(A, "x" * 1_000_000)] * 5),
        "no request id": replace(good, request_id=b""),
        "position is not": rig.transaction(replace(put(C, 2), position=at(A))),
        "puts, updates": rig.transaction(replace(delete(A), kind=Kind.ERASE)),
        "not an interval": rig.transaction(put(A, 2), reads=[Noted(layout, b"b", b"a", 1)]),
    }
    encoded = [each if isinstance(each, bytes) else each.encode() for each in (*bad.values(), good)]
    reply = rig.reply(rig.start(Commits(encoded), A))
    for complaint, status, reason in zip(bad, reply.statuses, reply.values, strict=False):
        assert status == Status.INVALID and complaint in reason.decode()
    denied = rig.reply(rig.start(Commits([rig.transaction(put(A, 3)).encode()], read_only=True), A))
    assert denied.statuses == [Status.INVALID] and rig.values(A, B, C) == [1, 1, 10]


@pytest.mark.parametrize("is_crowded", [False, True])
def test_the_limit_on_changed_rows_is_on_all_partitions_together(rig, monkeypatch, is_crowded):
    rows = A, B, C
    rig.write([replace(put(n, "x" * 1_000), ordinal=n) for n in rows])
    monkeypatch.setattr(staging, "TRANSACTION_HISTORY_BYTES_MAX", 1_500)
    if is_crowded:  # As when the transaction's own locks have filled a node.
        crowded = rig.primary_of(C).core.manager.backlog
        crowded.locked_bytes = locks.NODE_LOCKED_BYTES_MAX
        assert rig.outcome(rig.submit(rig.transaction(delete(A), delete(C)))).status == Status.RETRY
        rig.until(lambda: not rig.locks)
    outcome = rig.outcome(rig.submit(rig.transaction(*map(delete, rows))))
    assert outcome.status == Status.INVALID and b"before and after" in outcome.value
    assert all(rig.values(*rows))


def test_the_limit_on_elements_is_on_all_partitions_together(rig, monkeypatch):
    table = rig.another_table()
    index = Index(name="i", columns=parse_index_columns("v[]:int"), scope="local", token="i")
    rig.command(admin.CreateIndex(table.id, index))
    rig.settle()
    monkeypatch.setattr(staging, "TRANSACTION_ELEMENTS_MAX", 5)
    writes = [(table, put(n, [1, 2, 3])) for n in (A, B)]
    assert b"indexed elements" in rig.decide(rig.transaction(*writes)).value
    assert rig.values(A, B, table=table) == [None, None]


def test_a_lock_weighs_as_much_as_the_row_that_it_will_delete(rig, monkeypatch):
    rig.write([put(B, "x" * 10_000)])
    monkeypatch.setattr(locks, "NODE_LOCKED_BYTES_MAX", 10_000)
    decided_but_unresolved(rig, put(A, 1), delete(B))
    later = rig.transaction(put(C, 1), put(B + 1, 1))
    assert b"overloaded" in rig.outcome(rig.submit(later)).value
    rig.release()
    assert rig.decide(later).status == OK


@pytest.mark.parametrize("is_a_swap", [False, True])
def test_a_new_key_that_a_transaction_passes_between_partitions_is_no_collision(
    rig, monkeypatch, is_a_swap
):
    def unless_cut_off(applier, hosted, sender, batch):
        if batch.items[0].position not in cut_off:
            receive(applier, hosted, sender, batch)

    rig.write([replace(put(n, n), ordinal=n) for n in (A, B, C)])
    cut_off, receive, by_value = {at(C)}, Applier.receive, Schema.parse(range="v:int")
    monkeypatch.setattr(Applier, "receive", unless_cut_off)
    rig.command(admin.SteerPlan(rig.command(admin.RekeyTable("t", by_value, "r")).id, "approve"))
    rig.sleep(2)  # The shadow has A and B, and the plan waits for C.
    cut_off.add(at(B))
    rig.submit(rig.transaction(put(A, B), put(B, A) if is_a_swap else delete(B)))
    rig.sleep(0.3)
    cut_off.clear()
    rig.until(lambda: not rig.table.rekeying)
    assert rig.table.schema == by_value
    rig.settle()
    rows = [rig.get([by_value.position([v])]).values[0] for v in (A, B)]
    assert [row and fields_of(row)["n"] for row in rows] == [B if is_a_swap else b"", A]


def test_a_position_counts_as_read_at_the_earliest_of_the_scans_that_cover_it():
    scans = [(b"a", b"m", 7), (b"b", b"d", 3), (b"c", b"e", 9), (b"p", b"q", 1)]
    cover = validation._Cover([Noted(1, *each) for each in scans])
    stamps = [cover.stamp_at(each.encode()) for each in "0acdfmpq"]
    assert stamps == [INT_MAX, 7, 3, 7, 7, INT_MAX, 1, INT_MAX]


def test_a_recovered_home_does_not_deny_a_commit_that_it_may_have_lost(rig):
    table = rig.command(admin.CreateTable("u", rig.table.schema, "u", replicas=1)).table
    rig.settle()
    lost, (partition,) = rig.primary_of(A, table), rig.metadata.map.partitions_of(table)
    n = next(n for n in (A, B, C) if rig.primary_of(n) is not lost)
    commit = rig.transaction((table, put(A, 1)), add(n, 1))
    assert rig.decide(commit).status == OK and rig.values(n) == [11]
    lost.crash(noticed=True)
    rig.until(lambda: rig.metadata.map.nodes[partition.primary].state != "up")
    rig.command(admin.UnsafeRecover(partition.id, rig.partition_at(at(n)).primary, (), 0))
    for again in commit, replace(commit, writes=[]):
        assert rig.decide(again).status == Status.EXPIRED
    assert rig.values(n) == [11]
    rig.sleep(0.1)
    assert rig.decide(rig.transaction((table, put(A, 1)), add(n, 1))).status == OK
