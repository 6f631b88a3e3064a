"""Each rule of unique indexes has a story that ends well with it, and badly without it."""

from collections import Counter

import pytest
from msgspec.structs import replace

from shardkv_proto import admin
from shardkv_proto.encoding.indexes import Index, owners_in, parse_index_columns
from shardkv_proto.encoding.rows import encode_row, fields_of
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.operations import Kind, Status, Write
from shardkv_proto.requests import Commits, Gets, Request, Writes
from shardkv_proto.transactions import Commit, Noted
from shardkv_server.core.features.global_index.unique import claimant, entries, grants, trigger
from shardkv_server.core.features.global_index.unique.messages import (
    ClaimEntries,
    EntriesClaimed,
    TellOwners,
)
from shardkv_server.core.features.transactions import shares
from shardkv_server.core.features.transactions.messages import AskDecision
from shardkv_server.core.partition.backfill import Backfill
from shardkv_server.core.partition.outbox.applier import Applier
from shardkv_server.core.partition.outbox.messages import Batch, Resolve
from tests.simulation.indexes import Indexes
from tests.simulation.unique import UniqueSimulation
from tests.transactions.node_rig import SCHEMA, A, B, C, NodeRig, at, delete

OK, TAKEN = Status.OK, Status.CONDITION_FAILED
INDEX = Index(name="i", columns=parse_index_columns("u[]:int"), scope="global", unique=True)
SEEDS_A_TEST = 10
UniqueTrigger = trigger.UniqueTrigger


class Wrong(Exception):
    """The ending. A story that cannot even be told fails in another way."""


def give(n, *values):
    position, body = encode_row(SCHEMA, {"n": n, "u": list(values)})
    return Write(0, position, Kind.PUT, body)


class Story(NodeRig):
    def build(self):
        self.index("i", "u[]:int", scope="global", unique=True)
        self.sleep(1)

    def begin(self, write):
        """One attempt, whose reply will be added to the list."""
        return self.start(Writes(self.new_id(), [write]), SCHEMA.decode(write.position)[0])

    def attempt(self, write):
        return self.outcome(self.begin(write))

    def keep(self, kind, action):
        """The messages of a kind that an action leads to, and its result. Later ones pass."""
        self.hold(kind)
        result = action()
        self.until(lambda: self.held)
        kept, self.held = self.held, []
        self.hold()
        return kept, result

    @property
    def entries(self):
        return self.metadata.map.layout(self.table.indexes[0].id)

    def owners(self):
        contents = Indexes(self)._contents(self.entries.table.layout)
        return [SCHEMA.decode(o.position)[0] for _, stored in contents for o in owners_in(stored)]

    def note_free(self, value):
        layout, entry, replies = self.entries, INDEX.prefix([value]), []
        node = self.by_id[layout.at(entry).primary]
        request = Request("", layout.table.layout, Gets([entry], noted=True))
        node.deliver(node.core.serve, replies.append, request)
        assert self.reply(replies).values == [b""]
        return Noted(layout.table.layout, entry, b"", replies[0].versions[0])

    def expect_no_duplicate(self):
        self.sleep(0.2)
        rows = [fields_of(stored) for _, stored in Indexes(self)._contents(self.table.layout)]
        if max(Counter(value for row in rows for value in row.get("u", ())).values()) > 1:
            raise Wrong(rows)

    def rekey(self):
        plan = self.command(admin.RekeyTable("t", Schema.parse(hash="n:int"), "rekey"))
        self.command(admin.SteerPlan(plan.id, "approve"))


def a_claim_is_refused_while_the_entry_names_another_row(rig):
    rig.build()
    rig.write([give(A, 1)])
    rig.attempt(give(B, 1))
    rig.expect_no_duplicate()


def a_claim_that_another_has_taken_over_is_not_used(rig):
    rig.build()
    grant, late = rig.keep(EntriesClaimed, lambda: rig.begin(give(B, 1)))
    assert rig.attempt(give(C, 1)).status == Status.RETRY  # It holds nothing, so it gives way.
    assert rig.attempt(give(A, 1, 2)).status == OK
    rig.deliver(grant)
    rig.reply(late)
    rig.expect_no_duplicate()


def a_late_removal_spares_a_newer_claim(rig):
    rig.build()
    rig.write([give(A, 1)])
    rig.sleep(1)
    removal, _ = rig.keep(Batch, lambda: rig.write([delete(A)]))
    grant, again = rig.keep(EntriesClaimed, lambda: rig.begin(give(A, 1)))
    rig.deliver(removal)
    rig.attempt(give(B, 1))
    rig.deliver(grant)
    rig.reply(again)
    rig.expect_no_duplicate()


def a_late_confirmation_brings_no_owner_back_for_good(rig):
    rig.build()
    confirmation, _ = rig.keep(Batch, lambda: rig.write([give(A, 1)]))
    rig.deliver(confirmation)
    rig.write([delete(A)])
    rig.until(lambda: not rig.owners())
    rig.deliver(confirmation)
    rig.sleep(4)
    if rig.owners():
        raise Wrong(rig.owners())


def a_claim_whose_primary_died_goes_by_itself(rig):
    rig.build()
    n = next(n for n in (A, B) if rig.primary_of(n).id != rig.entries.partitions[0].primary)
    rig.keep(EntriesClaimed, lambda: rig.begin(give(n, 1)))
    assert rig.owners() == [n]
    rig.primary_of(n).crash(noticed=True)
    rig.sleep(6)
    if rig.owners():
        raise Wrong(rig.owners())


def of_two_crossing_claims_one_wins(rig):
    rig.build()
    assert isinstance(rig.command(admin.SplitPartition("t/i", INDEX.prefix([2]))), admin.Reshaped)
    rig.settle()
    rig.hold(ClaimEntries, TellOwners)
    replies = [rig.begin(give(n, 1, 2)) for n in (A, B)]
    rig.until(lambda: len(rig.held) == 4)
    claims, rig.held = rig.held, []
    firsts = {(at(A), INDEX.prefix([1])), (at(B), INDEX.prefix([2]))}
    rig.hold(TellOwners)
    claims.sort(key=lambda m: (m[2].claims[0].position, m[2].claims[0].entry) not in firsts)
    for part in claims[:2], claims[2:]:
        rig.deliver(part)
        rig.sleep(0.1)
    assert len(rig.held) == 2  # Each has one value, and has asked about the other.
    rig.release()
    if [rig.outcome(each).status for each in replies] != [OK, Status.RETRY]:
        raise Wrong(replies)


def a_value_is_taken_above_the_version_at_which_it_was_freed(rig):
    rig.build()
    apart = [n for n in (A, B, C) if rig.primary_of(n).id != rig.entries.partitions[0].primary]
    stamps = rig.primary_of(apart[0]).core.stamps
    rig.write([give(apart[0], 1)])
    stamps.observe(stamps.highest + 60_000_000)
    freed, taken = rig.attempt(delete(apart[0])), rig.attempt(give(apart[1], 1))
    assert freed.status == taken.status == OK
    if taken.version <= freed.version:
        raise Wrong(freed, taken)


def a_locked_row_keeps_its_claim(rig):
    rig.build()
    rig.hold(Resolve, AskDecision)
    assert rig.decide(rig.transaction(give(A), give(B, 1))).status == OK
    rig.attempt(give(C, 1))
    rig.release()
    rig.expect_no_duplicate()


def a_build_claims_each_row(rig):
    rig.write([give(A, 1), replace(give(C, 1), ordinal=1)])
    rig.command(admin.CreateIndex(rig.table.id, replace(INDEX, token="i")))
    rig.until(lambda: rig.table.indexes[0].state != "building")
    if rig.table.indexes[0].state == "ready":
        raise Wrong("it is ready")


def a_build_waits_for_older_locks(rig):
    rig.hold(Resolve, AskDecision)
    assert rig.decide(rig.transaction(give(A, 1), give(B, 1))).status == OK
    rig.command(admin.CreateIndex(rig.table.id, replace(INDEX, token="i")))
    rig.sleep(3)
    rig.release()
    rig.until(lambda: rig.table.indexes[0].state != "building")
    if rig.table.indexes[0].state == "ready":
        raise Wrong("it is ready")


def a_value_that_came_and_went_spoils_a_lookup(rig):
    rig.build()
    free = rig.note_free(1)
    rig.write([give(A, 1)])
    rig.write([delete(A)])
    rig.until(lambda: not rig.owners())
    if rig.decide(rig.transaction(give(B), reads=[free])).status == OK:
        raise Wrong("it has committed")


def a_new_primary_vouches_for_no_earlier_lookup(rig):
    rig.build()
    free, epoch = rig.note_free(1), rig.entries.partitions[0].epoch
    rig.write([give(A, 1)])
    node = rig.by_id[rig.entries.partitions[0].primary]
    node.crash(noticed=True)
    rig.until(lambda: rig.entries.partitions[0].epoch > epoch)
    node.start()
    rig.settle()
    if rig.decide(rig.transaction(give(B), reads=[free])).status == OK:
        raise Wrong("it has committed")


def a_replaced_index_vouches_for_no_lookup(rig):
    """Its primary hears nothing of the cutover, and so still serves."""
    rig.build()
    free, layout = rig.note_free(1), rig.table.layout
    node = rig.by_id[rig.entries.partitions[0].primary]
    rig.rekey()
    rig.until(lambda: (seen := node.core.runtime.map.tables["t"].rekeying) and seen.seal)
    node.take_map = lambda revision, whole: None
    rig.until(lambda: rig.table.layout != layout)
    request, replies = Request("", 0, Commits([Commit(reads=[free]).encode()])), []
    node.deliver(node.core.serve, replies.append, request)
    if rig.outcome(replies).status == OK:
        raise Wrong("it holds")


def a_cutover_waits_for_the_new_index(rig):
    rig.build()
    rig.write([give(A, 1)])
    layout, receive = rig.table.layout, Applier.receive

    def drop_entries(applier, hosted, sender, batch):
        if not (hosted and hosted.leader and hosted.leader.table.unique):
            receive(applier, hosted, sender, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Applier, "receive", drop_entries)
        rig.rekey()
        rig.sleep(5)
        if rig.table.layout != layout:
            raise Wrong("the index lacks a row")
    rig.until(lambda: rig.table.layout != layout)


def _without(owner, name, replacement):
    """`replacement` takes the real function first."""

    def omit(patch):
        real = getattr(owner, name)
        patch(owner, name, lambda *arguments: replacement(real, *arguments))

    return omit


def _grant_heedless_of_owners(real, *arguments):
    return real(*arguments) and []


def _grant_with_no_version(real, proposal, claim, removed):
    return real(proposal, replace(claim, version=0), removed)


def _apply_heedless_of_removals(real, self, leader, proposal, item):
    self._removed[leader] = 0
    real(self, leader, proposal, item)


def _hear_no_version(real, self, claim, settled, owners, version):
    real(self, claim, settled, owners, 0)


def _check_nothing(real, self):
    self._checked_to = self._leader.copy.end
    return 1


def _await_nothing(real, self, table):
    real(self, table)
    self.keeps_writers = False


RULES = {
    a_claim_is_refused_while_the_entry_names_another_row: _without(
        entries, "_grant", _grant_heedless_of_owners
    ),
    a_claim_that_another_has_taken_over_is_not_used: _without(
        UniqueTrigger, "on_logged", lambda *_: None
    ),
    a_late_removal_spares_a_newer_claim: _without(entries, "_grant", _grant_with_no_version),
    a_late_confirmation_brings_no_owner_back_for_good: _without(
        entries.UniqueEntries, "apply", _apply_heedless_of_removals
    ),
    a_claim_whose_primary_died_goes_by_itself: _without(
        entries.UniqueEntries, "tick", lambda *_: None
    ),
    of_two_crossing_claims_one_wins: _without(
        UniqueTrigger,
        "claim",
        lambda real, self, entry, at, _, settled: real(self, entry, at, False, settled),
    ),
    a_value_is_taken_above_the_version_at_which_it_was_freed: _without(
        claimant.Claimant, "_on_owners", _hear_no_version
    ),
    a_locked_row_keeps_its_claim: _without(UniqueTrigger, "is_in_doubt", lambda *_: False),
    a_build_claims_each_row: _without(UniqueTrigger, "_check_page", _check_nothing),
    a_build_waits_for_older_locks: _without(Backfill, "awaits_locks", lambda *_: False),
    a_value_that_came_and_went_spoils_a_lookup: _without(grants.Grants, "add", lambda *_: None),
    a_new_primary_vouches_for_no_earlier_lookup: _without(
        grants.Grants,
        "has_any_since",
        lambda real, self, leader, _, *read: real(self, leader, 0, *read),
    ),
    a_replaced_index_vouches_for_no_lookup: _without(
        shares, "_with_sources", lambda real, map, reads: reads
    ),
    a_cutover_waits_for_the_new_index: _without(UniqueTrigger, "on_table", _await_nothing),
}


def rig_for(story, monkeypatch):
    """With more copies, a node would hear of another's stamps as its follower."""
    is_apart = story is a_value_is_taken_above_the_version_at_which_it_was_freed
    return Story(monkeypatch, replicas=1 if is_apart else None)


@pytest.mark.parametrize("story", RULES)
def test_with_the_rule(story, monkeypatch):
    story(rig_for(story, monkeypatch))


@pytest.mark.parametrize("story", RULES)
def test_without_the_rule(story, monkeypatch):
    RULES[story](monkeypatch.setattr)
    with pytest.raises(Wrong):
        story(rig_for(story, monkeypatch))


def test_only_writes_that_need_a_silent_part_of_the_index_wait_for_it(monkeypatch):
    rig = Story(monkeypatch)
    rig.build()
    rig.write([give(A, 1), replace(give(B, 2), ordinal=1)])
    rig.hold(ClaimEntries, Batch)
    writes = [give(A + 1, 3), give(A, 1), give(A + 2), delete(B)]
    assert [rig.attempt(write).status for write in writes] == [Status.RETRY, OK, OK, OK]


def test_a_write_that_is_sent_again_while_it_claims_takes_effect_once(monkeypatch):
    rig = Story(monkeypatch)
    rig.build()
    request = Writes(rig.new_id(), [give(A, 1)])
    grant, first = rig.keep(EntriesClaimed, lambda: rig.start(request, A))
    second = rig.start(request, A)
    rig.deliver(grant)
    assert rig.outcome(first) == rig.outcome(second) and rig.outcome(first).status == OK
    refused = Writes(rig.new_id(), [give(B, 1)])
    assert rig.outcome(rig.start(refused, B)).status == TAKEN
    rig.write([delete(A)])
    assert rig.outcome(rig.start(refused, B)).status == TAKEN


def run_seed(seed):
    try:
        return UniqueSimulation(seed).run()
    except Exception as error:
        error.add_note(f"replay it with: python -m tests.simulation unique {seed}")
        raise


def test_values_stay_unique_under_faults():
    assert sum(map(run_seed, range(3)), Counter())["value taken"]


@pytest.mark.soak
@pytest.mark.parametrize("first", range(0, 2_000, SEEDS_A_TEST))
def test_values_stay_unique_for_many_more_seeds(first):
    assert sum(map(run_seed, range(first, first + SEEDS_A_TEST)), Counter())["value taken"]
