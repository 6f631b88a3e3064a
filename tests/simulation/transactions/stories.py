"""Scripts, each of which makes the one thing happen that some rule of transactions is there for.

Most judge nothing themselves: the stage's judges do that afterwards.
"""

from functools import partial

from shardkv.internal.history import merge, primaries
from shardkv.internal.history.cursors import Place
from shardkv_proto import admin
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.errors import HistoryGone
from shardkv_server.core.features.transactions.messages import AskDecision, AskVote, Decision, Vote
from shardkv_server.core.partition.outbox.messages import Batch, BatchAck, Resolve
from shardkv_server.core.replication.messages import Ack, Append
from tests.simulation.transactions.records import SCRATCH, Declined, Row
from tests.simulation.transactions.stage import A2, B2, C2, A, B, C, staged
from tests.simulation.world import SimulationFailure

X = Row(SCRATCH, 0, 10)
ASKED_S = 0.6  # By then a lock has asked its home.

# With one copy of each partition, no node learns another's stamps by following it.
apart = staged(replicas=1)
short_history = staged(history_s=1)


def undecided(stage, *rows):
    """A transaction that holds its locks, and waits at a gate to have its read of C validated."""
    gate = stage.hold(AskVote, C, lambda ask: not ask.writes)
    task = stage.append(*rows, reading=[C])
    yield from stage.reach(gate)
    return gate, task


def unresolved(stage, home=A, other=B):
    """A transaction that has been acknowledged. News of that waits at a gate, outside its lock."""
    gate = stage.hold(Resolve | Decision)
    record = yield from stage.expect(stage.append(home, other))
    return gate, record


def with_scratch_table(stage):
    stage.order(stage.table_order(SCRATCH))
    yield from stage.until_all_know(SCRATCH, bool)


def with_an_index(stage):
    index = Index(name="global", columns=parse_index_columns("tag:int"), token="i", scope="global")
    stage.order(admin.CreateIndex(stage.table.id, index))
    yield 0


# Step 1: locks, and the commit version.


@apart
def a_participant_runs_ahead(stage):
    stage.run_ahead(B)
    yield from stage.expect(stage.append(A, B))


@apart
def a_row_from_ahead_is_read(stage):
    stage.run_ahead(C)
    yield from stage.expect(stage.plain_append(C))
    yield from stage.expect(stage.append(A, reading=[C]))


def a_row_of_the_home_is_written_before_the_decision(stage):
    yield from undecided(stage, A, B)
    stage.plain_append(A)


def a_row_of_the_home_is_read_while_the_decision_is_pending(stage):
    """The reader would note a stamp above the commit version, and yet not see the commit."""
    validation, _ = yield from undecided(stage, A)
    yield from stage.expect(stage.plain_append(A2))
    acks = stage.hold(Ack, A)
    validation.open()
    yield from stage.reach(acks)
    stage.append(B, reading=[A], after=(go := stage.client().loop.create_future()))
    yield 0.05
    acks.open()
    yield 0.05
    go.set_result(None)


def a_read_passes_a_later_lock(stage):
    """It waits for B, and meanwhile B2 is locked. Its stamp must lie below that lock."""
    stage.hold(AskDecision)
    homes = stage.partition(A).id, stage.partition(C).id
    first = stage.hold(Resolve, where=lambda batch: batch.source == homes[0])
    second = stage.hold(Resolve, where=lambda batch: batch.source == homes[1])
    yield from stage.expect(stage.append(A, B))
    stage.append(A2, reading=["u"], after=(go := stage.client().loop.create_future()))
    yield 0.02
    yield from stage.expect(stage.append(C, B2))
    for gate in first, second:
        gate.open()
        yield 0.05
    go.set_result(None)


# Step 2: validation.


def _changed_after_the_read(stage, read, change, *, is_pending=False, after_s=0):
    yield from stage.expect(stage.plain_append(C))
    commit = yield from stage.read(read, then_append=[A])
    if is_pending:
        acks, _ = stage.hold(Ack, C), change()
        yield from stage.reach(acks)
    else:
        yield from stage.expect(change())
    yield after_s
    commit()


def a_row_changes(stage, **options):
    yield from _changed_after_the_read(stage, C, partial(stage.plain_append, C), **options)


def a_row_is_about_to_change(stage):
    yield from a_row_changes(stage, is_pending=True)


def a_row_is_deleted(stage, **options):
    delete = partial(stage.plain, lambda tx: tx.delete(C))
    yield from _changed_after_the_read(stage, C, delete, **options)


@short_history
def a_row_is_deleted_and_forgotten(stage):
    yield from a_row_is_deleted(stage, after_s=3)


def a_phantom_appears(stage, **options):
    yield from _changed_after_the_read(stage, "v", partial(stage.plain_append, C2), **options)


def a_phantom_is_about_to_appear(stage):
    yield from a_phantom_appears(stage, is_pending=True)


def each_reads_what_the_other_writes(stage, reads=(B, A)):
    gate = stage.hold(AskVote)
    stage.append(A, reading=reads[:1])
    stage.append(B, reading=reads[1:])
    yield from stage.until(lambda: len(gate.held) == 2)


def each_scans_where_the_other_inserts(stage):
    yield from each_reads_what_the_other_writes(stage, reads="ut")


@apart
def a_row_is_written_after_a_home_that_runs_ahead_has_read_it(stage):
    stage.run_ahead(A)
    yield from stage.expect(stage.append(A, reading=[C]))
    yield from stage.expect(stage.plain_append(C))


def the_same_after_a_failover(stage):
    stage.run_ahead(A, seconds=30)
    yield from stage.expect(stage.append(A, reading=[C]))
    yield 0.5
    stage.forget_stamps()
    yield from stage.fail_over(C)
    yield from stage.expect(stage.plain_append(C))


def _reads_on_both_sides_of(stage, meanwhile, end=lambda tx: None):
    """A transaction reads C before some writes, and A after them."""
    go = stage.client().loop.create_future()

    async def body(tx):
        await tx.get(C)
        await go
        await tx.get(A)
        end(tx)

    task = stage.start(body)
    stage.stop_the_map(stage.calls[task])
    yield 0.05
    yield from meanwhile
    go.set_result(None)
    yield 0.1


def a_replaced_primary_is_asked_to_validate(stage):
    """Its ceiling is still above all that was read, so that only its lease can stop it."""

    def meanwhile():
        yield from stage.replace_primary(C)
        yield from stage.expect(stage.plain_append(C))
        yield 0.05
        stage.forget_stamps()
        yield from stage.expect(stage.plain_append(A))

    yield from stage.expect(stage.plain_append(C))
    yield from _reads_on_both_sides_of(stage, meanwhile())


def a_reader_sees_half_of_a_transaction(stage, end=lambda tx: None):
    def meanwhile():
        yield from stage.expect(stage.append(A, C))

    yield from _reads_on_both_sides_of(stage, meanwhile(), end)


def and_then_a_condition_fails(stage):
    yield from a_reader_sees_half_of_a_transaction(stage, lambda tx: tx.check(B, least=1))


def and_then_its_function_raises(stage):
    def decline(tx):
        raise Declined

    yield from a_reader_sees_half_of_a_transaction(stage, decline)


# Step 3: the decision.


class _Unlisted(dict):
    """So that a repeat does not simply join the transaction that is running."""

    def __setitem__(self, key, value):
        pass

    def __delitem__(self, key):
        pass


def a_commit_comes_again_while_it_waits_for_a_lock(stage):
    stage.primary(A).core.transactions.coordinator.running = _Unlisted()
    yield from unresolved(stage)
    stage.append(A2, B)
    yield 0.05
    stage.send_again(stage.requests[-1], A)


@staged(retention_ms=1_000)
def a_commit_comes_again_once_it_is_forgotten(stage):
    yield from stage.expect(stage.append(A, B))
    yield 3
    stage.send_again(stage.requests[-1], A)


def a_refused_commit_comes_again_when_it_could_succeed(stage):
    async def withdraw(tx):
        tx.add(A, 1)
        tx.add(B, -1, least=1)

    yield stage.start(withdraw)
    request = stage.requests[-1]
    yield from stage.expect(stage.plain(lambda tx: tx.add(B, 5)))
    stage.send_again(request, A)


def a_home_is_dropped_before_it_decides(stage):
    """Its nodes know of the seal, but not yet that the table has gone."""
    yield from with_scratch_table(stage)
    validation, task = yield from undecided(stage, X, B)
    stage.stop_the_map(stage.calls[task])
    stage.order(admin.DropTable(stage.record_of(SCRATCH).id))
    yield from stage.until(lambda: stage.record_of(SCRATCH).dropping)
    stage.stop_the_map(*stage.nodes)
    yield from stage.until(lambda: not stage.record_of(SCRATCH))
    stage.hold(Resolve | AskDecision)
    validation.open()
    yield 0.1
    stage.world.cuts.clear()
    yield from stage.until(lambda: not stage.is_locked(B))


def a_commit_is_acknowledged_and_its_row_looked_up(stage):
    async def write(tx):
        tx.add(B, 1)
        tx.add(A, 1)

    async def write_and_look_up(client):
        await stage.look_up(client, await stage.records.once(client, write))

    yield from with_an_index(stage)
    yield from stage.until_all_know("t", lambda t: [i.state for i in t.indexes] == ["ready"])
    stage.hold(Batch)
    stage.run_beside(write_and_look_up)
    yield 0.3


# Step 4: resolution.


def a_request_for_a_lock_comes_again_after_the_commit(stage):
    asks, _ = stage.hold(AskVote, B), stage.hold(BatchAck, A)
    task = stage.append(A, B)
    yield from stage.reach(asks)
    asks.open()
    yield from stage.expect(task)
    yield from stage.until(lambda: not stage.is_locked(B))
    asks.open()
    yield ASKED_S


def a_participant_splits_between_two_locks(stage):
    questions, resolves = stage.hold(AskDecision), stage.hold(Resolve, B)
    yield from stage.expect(stage.append(A, B, B2))
    stage.hold(Resolve, where=lambda batch: batch.items[0].key == stage.position(B2))
    stage.order(admin.SplitPartition("u", stage.position(B2)))
    yield from stage.until(lambda: stage.partition(B) != stage.partition(B2) and stage.leader(B))
    resolves.lose()
    yield from stage.until(lambda: not stage.is_locked(B))
    yield 0.05
    questions.lose()
    yield ASKED_S


# Waiting for locks.


def a_locked_row_is_read(stage):
    yield from unresolved(stage)
    stage.plain_get(B)


def a_locked_row_is_written(stage):
    yield from unresolved(stage)
    stage.plain_append(B)


def a_write_comes_again_while_it_waits(stage):
    yield from a_locked_row_is_written(stage)
    yield 0.05
    stage.send_again(stage.requests[-1], B)


def two_lock_in_opposite_orders(stage):
    gate = stage.hold(AskVote)
    tasks = stage.append(A, B), stage.append(B, A)
    yield from stage.until(lambda: len(gate.held) == 2)
    gate.open()
    for task in tasks:
        yield from stage.expect(task, seconds=0.3)


def the_older_of_two_gives_way_last(stage):
    holder, _ = yield from undecided(stage, B)
    late = stage.hold(AskVote, B)
    older = stage.append(A, B)
    yield from stage.reach(late)
    late.lose()
    yield 0.01
    younger = stage.append(C2, B)
    for gate in late, holder:
        yield 0.05
        gate.open()
    if (yield from stage.expect(older)).version > (yield from stage.expect(younger)).version:
        raise SimulationFailure("a younger transaction overtook one that had given way")


def a_vote_comes_after_its_attempt_has_ended(stage):
    votes = stage.hold(Vote, where=lambda vote: vote.number == 2)  # The first is the home's own.
    stage.append(A, B)
    yield from stage.reach(votes)
    asks = stage.hold(AskVote, B)
    yield from stage.reach(asks)
    yield from stage.until(lambda: not stage.is_locked(B))
    votes.open()
    yield 0.1


# Locks that last.


def a_lock_asks_before_the_decision(stage):
    yield from undecided(stage, A, B)
    yield ASKED_S


def a_lock_asks_about_a_decision_that_is_then_lost(stage):
    appends, task = stage.hold(Append, A, lambda append: append.entries), stage.append(A, B)
    yield from stage.reach(appends)
    stage.calls[task].crash()
    yield ASKED_S
    appends.lose()
    yield from stage.fail_over(A)


def a_lock_asks_after_the_decision(stage):
    stage.hold(Resolve)
    yield from stage.expect(stage.append(A, B))
    yield ASKED_S


def a_lock_asks_a_replaced_primary(stage):
    old = yield from stage.replace_primary(A)
    questions = stage.hold(AskDecision)
    yield from undecided(stage, A, B)
    yield from stage.reach(questions)
    questions.open(to=old)


def the_home_and_the_client_die(stage):
    _, task = yield from undecided(stage, A, B)
    stage.calls[task].crash()
    yield from stage.fail_over(A)
    yield from stage.demand(lambda: not stage.is_locked(B), "a lock is left", seconds=1)


def the_home_is_dropped_and_its_abort_is_lost(stage):
    yield from with_scratch_table(stage)
    stage.hold(Decision)
    yield from undecided(stage, X, B)
    stage.order(admin.DropTable(stage.record_of(SCRATCH).id))
    yield from stage.demand(lambda: not stage.is_locked(B), "a lock is left", seconds=2)


# Work in the background.


def a_locked_row_expires(stage):
    yield from stage.expect(stage.plain(lambda tx: tx.put(B, ttl=0.2)))
    yield from unresolved(stage)
    yield 2


def a_range_with_a_locked_row_is_deleted(stage):
    yield from stage.expect(stage.plain_append(B))
    yield from unresolved(stage)
    stage.erased.add(B)
    stage.beside(lambda client: client.delete_range(stage.record_of("u"), lt=50))


def an_index_is_built_over_a_lock(stage):
    _, record = yield from unresolved(stage, home=B, other=A)
    yield from with_an_index(stage)
    yield 1
    stage.run_beside(lambda client: stage.look_up(client, record))


def _is_sealed(table):
    return table.rekeying and table.rekeying.seal


def _rekeyed(stage, name):
    yield from stage.demand(lambda: stage.record_of(name).retired_layouts, "a rekey", seconds=3)


def a_participant_is_rekeyed(stage):
    """The lock comes after the copying has begun, which would otherwise wait for it."""
    yield from stage.expect(stage.plain_append(B2))
    copying = stage.hold(Batch)
    stage.rekey("u")
    yield from stage.reach(copying)
    news, _ = stage.hold(Resolve | Decision), stage.append(A, B)
    yield from stage.reach(news)
    copying.open()
    yield from stage.until(lambda: _is_sealed(stage.record_of("u")))
    yield 0.5
    news.open()
    yield from _rekeyed(stage, "u")


def a_lock_is_asked_for_under_the_seal(stage):
    """Its nodes know of the seal, but not yet of the cutover."""
    commit = yield from stage.read(C, then_append=[A, B])
    stage.stop_the_map(*stage.clients)
    stage.rekey("u")
    yield from stage.until(lambda: _is_sealed(stage.record_of("u")))
    stage.stop_the_map(*stage.nodes)
    yield from _rekeyed(stage, "u")
    news = stage.hold(Resolve | Decision)
    commit()
    yield 0.1
    stage.world.cuts.clear()
    yield from stage.until_all_know("u", lambda table: table.retired_layouts)
    news.open()


def a_home_is_rekeyed(stage):
    news, _ = yield from unresolved(stage)
    stage.rekey("t")
    yield 1
    news.open()
    yield from _rekeyed(stage, "t")


def a_home_is_dropped(stage):
    yield from with_scratch_table(stage)
    news, _ = yield from unresolved(stage, home=X)
    stage.order(admin.DropTable(stage.record_of(SCRATCH).id))
    yield 1
    news.open()
    yield from stage.demand(lambda: not stage.record_of(SCRATCH), "a drop")


# Snapshots and the feed.


def a_locked_row_is_read_at_its_commit_version(stage):
    _, record = yield from unresolved(stage)
    stage.beside(lambda client: stage.readers.scan(client, stage.record_of("u"), record.version))


@apart
def a_snapshot_is_taken_of_a_participant_alone(stage):
    async def take(client):
        if await primaries.present(client.network, [stage.record_of("u")]) < record.version:
            raise SimulationFailure("a snapshot lacks an acknowledged transaction")

    stage.run_ahead(A)
    _, record = yield from unresolved(stage)
    stage.run_beside(take)


def a_feed_meets_a_lock(stage, locked_s=0.3):
    """A later change of the same partition has committed already."""

    async def follow(client):
        reader, changes = merge.Merge([stage.record_of("u")], Place(start)), []
        while not changes or changes[-1].record.position != stage.position(B2):
            try:
                changes += await reader.next(client.network, 0.2)
            except HistoryGone:
                raise SimulationFailure("history was trimmed that no feed could read") from None
        reader.close(client.network)
        if len(changes) < 2:
            raise SimulationFailure("a feed passed a transaction by")

    start = stage.primary(B).core.stamps.now()
    yield from unresolved(stage)
    yield from stage.expect(stage.plain_append(B2))
    stage.run_beside(follow)
    yield locked_s


@short_history
def a_lock_outlasts_the_history(stage):
    yield from a_feed_meets_a_lock(stage, locked_s=3)
