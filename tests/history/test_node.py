"""What one node does with its history, on a simulated cluster whose requests are made by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from shardkv_proto import admin, records
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.rows import stored_row, version_of
from shardkv_proto.operations import ChangeKind, Kind, Status, Write, request_id
from shardkv_proto.requests import Changes, Gets, Now, Query, Request, Scan, Writes
from shardkv_server.core.features.history import past
from shardkv_server.core.features.history.trimmer import Trimmer
from shardkv_server.core.partition.history import CopyHistory
from shardkv_server.core.partition.history_records import record_of, shared_ends
from shardkv_server.core.storage.prefetch import Prefetcher
from shardkv_server.core.storage.space import Space
from tests.history.rig import ALL, SECOND, HistoryRig, rekey, value_of
from tests.simulation.operations import ask


def test_each_state_of_a_row_is_read_at_its_version():
    rig = HistoryRig()
    start = rig.now()
    versions = [rig.put(1, "a"), rig.delete(1), rig.put(1, "b"), rig.put(1, "c"), rig.delete(1)]
    assert [rig.value_at(1, at) for at in versions] == ["a", None, "b", "c", None]
    assert [rig.value_at(1, at - 1) for at in versions] == [None, "a", None, "b", "c"]
    assert rig.changes(start) == [
        ("INSERT", None, "a"),
        ("DELETE", "a", None),
        ("INSERT", None, "b"),
        ("UPDATE", "b", "c"),
        ("DELETE", "c", None),
    ]


def test_a_batch_gives_each_row_one_change_after_any_expiry():
    rig = HistoryRig()
    rig.put(1, "old")
    start = rig.put(2, "due", ttl_ms=1)
    rows = [(1, "x"), (1, "y"), (2, "new"), (3, "brief")]
    writes = rig.puts([{"g": 0, "n": n, "v": value} for n, value in rows])
    reply = rig.commit([*writes, Write(4, rig.position(3), Kind.DELETE, b"")])
    assert reply.statuses == [Status.OK]
    assert rig.changes(start) == [
        ("EXPIRE", "due", None),
        ("UPDATE", "old", "y"),
        ("INSERT", None, "new"),
    ]


def test_a_load_stores_no_row_twice():
    rig = HistoryRig()
    rig.write(rig.puts([{"g": 0, "n": n, "v": "x" * 1_000} for n in range(100)]))
    assert rig.replica_at(b"").state.history.size_bytes < 100 * 100


PARTS = st.lists(st.sampled_from([b"a", b"b" * 20, b"a" * 150, bytes(range(200))]), max_size=8)


@given(PARTS, PARTS, PARTS, PARTS)
def test_a_record_gives_back_the_new_row_from_the_part_that_differs(first, was, now, last):
    old, new = (b"".join([*first, *middle, *last]) for middle in (was, now))
    rows = stored_row(1, old), stored_row(2, new)
    record = record_of((2, 1, ChangeKind.UPDATE, *shared_ends(*rows)), 0, *rows)
    assert record.new == stored_row(2, new)
    assert len(record.differing) < len(b"".join(now)) + 300


def test_the_past_of_a_hot_row_is_found_in_a_few_steps(monkeypatch):
    rig, read = HistoryRig(replicas=1), []
    first = rig.put(1, "first")
    for _ in range(3):
        rig.send(rig.puts([{"g": 0, "n": 1, "v": n} for n in range(2_000)]))
    record = CopyHistory.record
    monkeypatch.setattr(CopyHistory, "record", lambda *a: read.append(a) or record(*a))
    request = Request("", rig.table.layout, Gets([rig.position(1)], at=first))
    rig.primary.core.serve(lambda reply: None, request)
    assert len(read) == past.STEP_RECORDS  # And then it lets others have a turn.
    rig.until(lambda: not rig.primary.core.reads.is_behind)
    assert len(read) == 2 * past.STEP_RECORDS
    assert rig.value_at(1, first) == "first"


def test_large_old_rows_take_room_in_an_entry_and_in_a_page():
    rig = HistoryRig(replicas=1)
    at = max(rig.put(n, "x" * 1_000_000) for n in range(8))
    reply = rig.send([Write(n, rig.position(n), Kind.DELETE, b"") for n in range(8)])
    assert reply.statuses == [Status.OK] * 5 + [Status.NO_ROOM] * 3
    assert len(rig.request(Scan(b"", END, at=at)).values) == 3
    assert len(rig.request(Changes(ALL, at)).changes) == 3


@pytest.mark.parametrize("are_due", [False, True])
def test_a_batch_puts_only_so_much_into_the_history(are_due, monkeypatch):
    rig = HistoryRig(replicas=1)
    monkeypatch.setattr(rig.primary.core.expiry, "tick", lambda: None)
    rows = [{"g": 0, "n": n, "v": "x" * 1_000_000} for n in range(17)]
    start = max(rig.write(rig.puts([row], ttl_ms=int(are_due)))[0].version for row in rows)
    rig.sleep(0.1)
    deletes = [Write(n, rig.position(n), Kind.DELETE, b"") for n in range(17)]
    if are_due:  # They go first, in entries of the usual size.
        assert rig.commit(deletes).statuses == [Status.RETRY]
        rig.sleep(0.1)
        assert rig.replica_at(b"").copy.size.count == 12
        rig.until(lambda: rig.commit(deletes).statuses == [Status.OK])
    else:
        assert b"transaction limit of 16 MiB" in rig.commit(deletes).values[0]
        assert not rig.changes(start) and rig.commit(deletes[:16]).statuses == [Status.OK]


def test_a_disk_counts_as_low_lately_until_it_has_room_or_time_has_passed():
    space = Space()

    def states(now, free, reusable=0, file=650):
        space.take(now, 1_000, free, file - reusable, reusable)
        return space.is_nearly_low, space.is_low, space.was_low_lately

    assert states(0, 310) == (False, False, False)
    assert states(1, 290) == (True, False, False)
    assert states(2, 190) == states(3, 150, 140) == (True, True, True)
    assert states(4, 150, 600) == states(600, 150, 600) == (False, False, True)
    assert states(604, 150, 600) == (False, False, False)
    assert states(605, 150)[2] and not states(606, 400)[2]
    assert states(607, 150, 600, file=651)[1] and not states(611, 150, 600, file=651)[1]


def test_trimming_refuses_what_it_took_and_no_more():
    rig = HistoryRig(history_ms=2_000)
    first, last = rig.put(1, "a"), rig.delete(1)
    rig.until(lambda: not rig.kept())
    for body in Gets([rig.position(1)], at=first), Scan(b"", END, at=first), Changes(ALL, first):
        reply = rig.request(body)
        assert (reply.status, reply.version) == (Status.GONE, last)
    assert rig.request(Changes(ALL, last, rig.position(0))).status == Status.GONE
    rig.sleep(10)
    rig.put(1, "b")
    assert rig.changes(last) == [("INSERT", None, "b")]


class ColdDisk(Prefetcher):
    is_needed = True

    def __init__(self):
        self.fetched = []

    def start(self, needs, then, purpose):
        self.fetched.append(then)
        return True


def test_trimming_takes_whole_steps_of_large_records_and_waits_for_no_tick_when_they_are_cold():
    """Or a load of such rows outruns it, and fills the disk."""
    rig = HistoryRig(history_ms=600_000)
    for value in "ab":
        for first in range(0, 1_200, 400):
            rows = [{"g": 0, "n": first + n, "v": value * 1_500} for n in range(400)]
            assert rig.commit(rig.puts(rows)).statuses == [Status.OK]
    core, disk = rig.primary.core, ColdDisk()
    trimmer = Trimmer(core.runtime, core.clock, core.store, disk, core.partitions)
    trimmer._begin_round(core.clock.trusted_ms() + 700_000)
    trimmer.tick()
    steps = 0
    while disk.fetched:
        disk.fetched.pop()()
        steps += 1
    assert steps == 3 and not trimmer._passes


def test_a_hold_keeps_history_until_a_followers_disk_is_low():
    rig = HistoryRig(history_ms=1_000)
    at = rig.put(1, "a")
    rig.finish(
        ask(rig, admin.PutHold(records.Hold(id="a" * 32, tables=(), version=at, lease_s=300)))
    )
    rig.put(1, "b")
    rig.sleep(4)
    assert rig.value_at(1, at) == "a"
    partition = rig.partition_at(b"")
    rig.by_id[
        next(n for n in partition.replicas if n != partition.primary)
    ].core.space.is_low = True
    rig.until(lambda: not rig.kept())
    assert rig.request(Gets([rig.position(1)], at=at)).status == Status.GONE


def test_a_version_that_no_node_has_reached_is_refused_and_moves_no_clock():
    rig = HistoryRig()
    far = rig.now() + 60 * SECOND
    name = request_id(rig.primary.core.clock.request_ms(), bytes(8))
    write = Writes(name, rig.puts([{"g": 0, "n": 1, "v": "a"}]), seen=far)
    for body in Gets([rig.position(1)], at=far), Changes(ALL, far), write:
        assert rig.request(body).status == Status.FUTURE
    assert rig.put(2, "b") < far
    next(node for node in rig.nodes if node is not rig.primary).core.stamps.observe(far)
    assert rig.request(write).versions[0] > far


def test_a_read_a_little_ahead_of_the_time_dates_no_write_in_the_future():
    rig = HistoryRig()
    soon = rig.now() + 4 * SECOND // 10
    for body in Gets([rig.position(1)], at=soon), Changes(ALL, soon):
        assert rig.request(body).status == Status.FUTURE
    assert rig.put(1, "a") < soon


def test_indexes_and_stale_reads_have_no_past():
    rig = HistoryRig()
    rig.index("by_v", "v:str", scope="local")
    scan = Scan(b"", END, at=rig.now())
    for body in Query(rig.table.indexes[0].id, ALL, scan), replace(scan, stale=True):
        assert rig.request(body).status == Status.INVALID


def test_an_idle_partition_logs_only_for_a_reader_whom_a_commit_wakes():
    rig, answers = HistoryRig(), []
    start, log = rig.now(), rig.replica_at(b"").copy.log
    idle = log.last_index
    rig.sleep(3)
    assert log.last_index == idle
    request = Request("", rig.table.layout, Changes(ALL, start, wait_ms=10_000))
    rig.primary.deliver(rig.primary.core.serve, answers.append, request)
    rig.sleep(3)
    assert not answers and idle < log.last_index <= idle + 8
    (version,) = rig.send(rig.puts([{"g": 0, "n": 1, "v": "a"}])).versions
    assert [change.version for change in answers[0].changes] == [version]


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_a_damaged_record_costs_its_copy_or_the_only_copys_history(replicas):
    rig = HistoryRig(replicas=replicas)
    at, last = rig.put(1, "a"), rig.put(1, "b")
    node = rig.primary
    rig.until(lambda: node.is_at_rest)
    node.disk.damaged.add(rig.replica_at(b"").state.history.key(last, rig.position(1)))
    assert rig.request(Changes(ALL, at)).status == Status.RETRY
    rig.sleep(1)
    rig.settle()
    assert version_of(rig.get([rig.position(1)]).values[0]) == last
    if replicas > 1:
        assert rig.value_at(1, at) == "a"
    else:
        assert rig.request(Changes(ALL, at)).status == Status.GONE


def test_a_retired_layout_answers_through_its_last_ceiling_and_no_further():
    rig = HistoryRig()
    start, old, position = rig.now(), rig.table.layout, rig.position(1)
    node = rig.primary
    rig.put(1, "a")
    rekey(rig)
    rig.sleep(2)
    last = rig.table.cutover.version

    def ask_old(body):
        answers = []
        node.deliver(node.core.serve, answers.append, Request("", old, body))
        rig.until(lambda: answers)
        return answers[0]

    page = ask_old(Changes(ALL, start, wait_ms=10_000))
    assert (len(page.changes), page.version, page.resume) == (1, last, END)
    assert ask_old(Changes(ALL, last, through=last, until=last)).status == Status.OK
    assert value_of(ask_old(Gets([position], at=last)).values[0]) == "a"
    for body in Gets([position], at=last + 1), Gets([position]), Gets([position], stale=True):
        assert [*(reply := ask_old(body)).statuses] == [Status.RETRY], reply
    assert ask_old(Changes(ALL, last)).status == ask_old(Now(ALL)).status == Status.RETRY


def test_a_dropped_table_takes_its_history_along():
    rig = HistoryRig()
    rig.put(1, "a")
    rig.delete(1)
    assert rig.kept()
    rig.finish(ask(rig, admin.DropTable(rig.table.id)))
    rig.until(lambda: not rig.kept())


def test_a_recount_does_not_wait_for_range_deletions(monkeypatch):
    rig = HistoryRig()
    rig.put(1, "a")
    core = rig.primary.core
    monkeypatch.setattr(core.deletions, "step", lambda *_: 0)
    core.deletions.add(b"r\xff", b"s")
    history = core.partitions[rig.partition_at(b"").id].state.history
    history.doubt()
    assert history.digest is None
    rig.sleep(1)
    assert core.deletions.pending
    assert history.digest
