"""Nothing makes a log entry that is too large, however its rows multiply in indexes."""

import tracemalloc
from contextlib import contextmanager
from math import ceil
from unittest.mock import patch

import pytest

from shardkv.expressions import update_of
from shardkv_proto import admin
from shardkv_proto.encoding.indexes import INDEXES_MAX, ROW_ELEMENTS_MAX
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.ranges import Erase, Erased
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.expressions.updates import encode_update
from shardkv_proto.limits import TRANSACTION_ELEMENTS_MAX
from shardkv_proto.operations import Kind, Status, Write
from shardkv_proto.requests import Flush
from shardkv_server.core.features.expiry.reaper import Reaper
from shardkv_server.core.partition.clock import NodeClock
from shardkv_server.core.partition.outbox import queue
from shardkv_server.core.partition.outbox.queue import ENTRY_BYTES
from shardkv_server.core.partition.outbox.sender import Sender
from shardkv_server.core.partition.proposal import HISTORY_BYTES
from shardkv_server.core.replication.primary import Primary
from shardkv_server.core.storage.sections import OUTBOX, under
from shardkv_server.core.storage.sections import ROWS as ROW_KEYS
from shardkv_server.core.storage.store import CHECKPOINT_ITEMS, Store
from tests.indexes.rig import Rig
from tests.simulation.operations import ask

ROWS = 300  # Their entries in all the indexes come to 4.3 MB.
CUT_BYTES_MAX = ENTRY_BYTES + (300 << 10)  # With the row that crosses the limit.
SCHEMA = Schema.parse(hash="group:int", sort="id:str")


@pytest.fixture
def sizes(monkeypatch):
    """Of all the entries that are logged."""
    log, seen = Primary.append, []

    def measured(primary, payload, *rest):
        seen.append(len(payload))
        log(primary, payload, *rest)

    monkeypatch.setattr(Primary, "append", measured)
    return seen


@pytest.fixture
def plain():
    return Rig(SCHEMA, partitions=1, replicas=1)


@pytest.fixture
def rig(plain):
    for number in range(INDEXES_MAX):
        plain.index(f"i{number}", "v:str", scope="global", asynchronous=True)
    return plain


def rows(tag, count=ROWS):
    return [{"group": 0, "id": f"{n:05}" + "k" * 380, "v": tag * 400} for n in range(count)]


def counts(rig):
    """Of the table's rows and of each index's entries, as a set, once nothing is owed."""
    rig.until(lambda: not any(node.core.manager.backlog.outbox_size for node in rig.nodes))
    stores = [node.core.store for node in rig.nodes]  # There is one copy of each.
    sections = [under(ROW_KEYS.of(table.layout)) for table in rig.metadata.map.tables.values()]
    return {sum(len(list(store.items(*keys))) for store in stores) for keys in sections}


@contextmanager
def indexes_down():
    """With an outbox that takes any number of updates, so that its records grow long."""
    with (
        patch.object(Sender, "send", lambda sender: None),
        patch.object(queue, "PARTITION_OUTBOX_MAX", 10**6),
    ):
        yield


def test_puts_and_a_range_deletion_land_in_several_entries(rig, sizes):
    rig.write(rig.puts(rows("a")))
    assert counts(rig) == {ROWS}
    start, deleted = b"", 0
    while start < END:
        (outcome,) = rig.write([Write(0, start, Kind.ERASE, Erase(END, b"").encode())])
        erased = Erased.decode(outcome.value)
        start, deleted = erased.resume, deleted + erased.count
    assert (deleted, counts(rig)) == (ROWS, {0})
    assert max(sizes) < CUT_BYTES_MAX


@pytest.mark.parametrize("found_by", ["the reaper", "a get"])
def test_rows_expire_in_several_entries(rig, sizes, found_by):
    rig.write(writes := rig.puts(rows("a"), ttl_ms=60_000))
    assert counts(rig) == {ROWS}
    with patch.object(NodeClock, "time_ms", lambda clock: 1 << 42):
        if found_by == "a get":
            answer = rig.get([write.position for write in writes])
            assert set(answer.statuses) == {Status.OK, Status.RETRY}
        rig.until(lambda: counts(rig) == {0})
    assert max(sizes) < CUT_BYTES_MAX


def test_long_outbox_records_are_counted_by_whatever_logs_them_again(rig, sizes):
    index, layout = rig.table.indexes[0], rig.table.layout
    with indexes_down():
        for tag in "abcd":
            rig.write(writes := rig.puts(rows(tag, 50)))
        assert b"updates behind" in rig.commit(rig.puts(rows("e", 50))).values[0]
        repair = [
            (index.entries(write.position, {"v": "ghost"})[0], write.position) for write in writes
        ]
        answers, node = [], rig.by_id[rig.partition_at(b"").primary]
        node.deliver(
            node.core.indexes.flush, answers.append, layout, Flush(index.id, [(b"", END)], repair)
        )
    send = Sender.send

    def send_for_a_new_index(sender):
        held = {target: sender._routes.pop(target) for target in old if target in sender._routes}
        send(sender)
        sender._routes |= held

    # A build logs every record again, and so does the clearing of what it has delivered.
    old = [partition.id for partition in rig.metadata.map.partitions.values()]
    with patch.object(Sender, "send", send_for_a_new_index):
        rig.controller.submit(admin.DropIndex(rig.table.indexes[-1].id), lambda answer: None)
        rig.index("late", "v:str", scope="global")
        rig.until(lambda: not rig.replica_at(b"").leader.outbox.outdated)
    assert counts(rig) == {50}
    assert [answer.status for answer in answers] == [Status.OK]
    assert max(sizes) < CUT_BYTES_MAX


def test_a_rekey_fills_the_indexes_of_the_new_layout_in_several_entries(rig, sizes):
    rig.write(rig.puts(rows("a", 250)))
    old = rig.table.layout

    def rekey():
        order = admin.RekeyTable(token="rekey", table="t", schema=Schema.parse(range="id:str"))
        plan = yield from ask(rig, order)
        yield from ask(rig, admin.SteerPlan(plan.id, "approve", "the test"))

    rig.finish(rekey())
    rig.until(lambda: rig.table.layout != old)
    assert counts(rig) == {250}
    assert max(sizes) < CUT_BYTES_MAX


def updates(rig, writes, **change):
    body = encode_update(rig.table.schema, update_of(**change))
    return [Write(write.ordinal, write.position, Kind.UPDATE, body) for write in writes]


def test_a_transaction_in_one_partition_is_one_entry_until_its_index_entries_are_too_many(
    rig, sizes
):
    rig.write(writes := rig.puts(row | {"fill": bytes(20_000)} for row in rows("a", 100)))
    counts(rig)
    rig.until(lambda: not any(rig.replica_at(b"").copy.items(OUTBOX)))
    del sizes[:]
    answer = rig.commit(updates(rig, writes, set={"v": "b" * 400}))
    assert answer.statuses == [Status.OK]
    assert 6 << 20 < sizes[0] < 7 << 20
    assert b"index entries" in rig.commit(rig.puts(rows("c", 1_000))).values[0]


def test_the_reason_that_a_transaction_failed_is_not_logged_at_any_length(plain, sizes):
    name, writes = "n" * 500_000, plain.puts(rows("a", 100))
    plain.write(plain.puts([rows("a", 1)[0] | {name: "text"}]))
    answer = plain.commit([*updates(plain, writes[:1], add={name: 1}), *writes[1:]])
    assert answer.values[0].endswith(b"cannot add int to str")
    assert sizes[-1] < 200_000


def test_a_transaction_holds_the_large_rows_that_it_replaces_once_at_most(plain):
    plain.index("i", "v:str", scope="global")
    count = 15
    for row in rows("a", count):
        plain.write(plain.puts([row | {"fill": bytes(1_000_000)}]))
    small = plain.puts(rows("b", count))
    conditional = plain.puts(rows("b", count), if_version=count + 1)  # Each failure shows its row.
    assert plain.send(conditional).statuses[2:4] == [Status.CONDITION_FAILED, Status.NO_ROOM]
    copy = plain.replica_at(b"").copy
    get, append, peaks_bytes = copy.get, copy.append, []

    def measured(entries):
        peaks_bytes.append(tracemalloc.get_traced_memory()[1])
        append(entries)

    def as_from_a_disk(key):
        return (stored := get(key)) and bytes(bytearray(stored))

    with patch.object(copy, "get", as_from_a_disk), patch.object(copy, "append", measured):
        tracemalloc.start()
        answer = plain.commit(small)
        tracemalloc.stop()
    assert answer.statuses == [Status.OK]
    assert peaks_bytes[0] < count * 1_500_000


def test_a_request_stops_once_it_has_put_enough_of_the_rows_that_it_replaces_into_history(plain):
    count = HISTORY_BYTES // 1_000_000 + 4
    for row in rows("a", count):
        plain.write(plain.puts([row | {"fill": bytes(1_000_000)}]))
    statuses = plain.send(plain.puts(rows("b", count))).statuses
    assert statuses[-4:] == [Status.OK] + [Status.NO_ROOM] * 3


def test_entries_of_local_indexes_count_against_a_request(plain):
    for number in range(INDEXES_MAX):
        plain.index(f"i{number}", "v:str", scope="local")
    statuses = plain.send(plain.puts(rows("a", 500))).statuses
    taken = ceil(CHECKPOINT_ITEMS / (1 + INDEXES_MAX))
    assert statuses == [Status.OK] * taken + [Status.NO_ROOM] * (500 - taken)


def listed(tag, count, elements=ROW_ELEMENTS_MAX):
    tags = [f"{n:04}" + tag * 400 for n in range(elements)]
    return [row | {"tags": tags} for row in rows(tag, count)]


def test_rows_at_the_limit_of_elements_land_among_many_indexes(plain, sizes):
    for number in range(INDEXES_MAX):
        plain.index(f"i{number}", "tags[]:str", scope="global")
    elements = ROW_ELEMENTS_MAX // INDEXES_MAX
    for tag in "ab":
        plain.write(plain.puts(listed(tag, 4, elements)))
    assert counts(plain) == {4, 4 * elements}
    assert max(sizes) < ENTRY_BYTES + (2 << 20)


def test_only_the_entries_that_change_are_sent(plain):
    plain.index("i", "tags[]:int", scope="global")
    plain.write(plain.puts([{"group": 0, "id": "a", "tags": [1, 2, 3]}]))
    with patch.object(Sender, "take", autospec=True, side_effect=Sender.take) as take:
        plain.write(plain.puts([{"group": 0, "id": "a", "tags": [4, 3, 1, 1]}]))
    sent = [(u.key[8], u.present) for call in take.call_args_list for u in call.args[1]]
    assert sent == [(2, False), (4, True)]


@pytest.mark.parametrize("scope", ["local", "global"])
def test_no_background_job_takes_the_elements_of_a_whole_page_at_once(
    plain, sizes, scope, monkeypatch
):
    begin, checkpoints = Store.begin_checkpoint, []

    def measured(store):
        checkpoints.append(len(changes := begin(store)))
        return changes

    monkeypatch.setattr(Store, "begin_checkpoint", measured)
    tags = list(range(ROW_ELEMENTS_MAX))
    plain.write(plain.puts((row | {"tags": tags} for row in rows("a", 16)), ttl_ms=600_000))
    plain.index("i", "tags[]:int", scope=scope)
    with patch.object(NodeClock, "time_ms", lambda clock: 1 << 42):
        plain.until(lambda: not plain.replica_at(b"").copy.size.count)
    assert counts(plain) == {0}
    assert max(sizes) < CUT_BYTES_MAX
    assert max(checkpoints) < 2 * CHECKPOINT_ITEMS


def test_a_transaction_has_a_limit_on_elements_which_expired_rows_do_not_use_up(plain):
    plain.index("i", "tags[]:int", scope="local")
    count, tags = TRANSACTION_ELEMENTS_MAX // ROW_ELEMENTS_MAX + 1, list(range(ROW_ELEMENTS_MAX))
    large = plain.puts((row | {"tags": tags} for row in rows("a", count)), ttl_ms=60_000)
    assert b"limit of 10,000 indexed elements" in plain.commit(large).values[0]
    assert counts(plain) == {0}
    plain.write(large)
    small = plain.puts(rows("b", count))
    later = plain.nodes[0].core.clock.time_ms() + 61_000
    with patch.object(NodeClock, "time_ms", lambda clock: later), patch.object(Reaper, "tick"):
        assert plain.commit(small).statuses == [Status.RETRY]
        assert any(plain.commit(small).statuses == [Status.OK] for _ in range(count))
