"""What the controller does for history: retired layouts, holds, first versions and renames."""

import pytest
from msgspec.structs import replace

from shardkv_proto import admin
from shardkv_proto.access import allows
from shardkv_proto.cluster.backups import Origin
from shardkv_proto.cluster.control import Drained
from shardkv_proto.cluster.recovery import CopyStatus, Recollection
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import ConditionFailed, InvalidRequest, NotFound
from shardkv_proto.limits import HISTORY_MS_MAX, HOLDS_MAX
from shardkv_proto.records import Hold, is_for_clients
from shardkv_proto.reports.queries import copies_in
from shardkv_router.monitoring.keyspaces import key_spaces
from shardkv_router.monitoring.status import history_info
from shardkv_router.recovery.rebuilding import rebuild
from tests.history.controlled import Controlled
from tests.router.rig import HASHED

YEAR_US = 365 * 86_400 * 10**6


def hold(cluster, id="h", tables=(), version=0, lease_s=300):
    return cluster.execute(admin.PutHold(Hold(id, tables, version, lease_s)))


def rename(cluster, name, new, token="once", revision=None, swap=False):
    revision = cluster.revision if revision is None else revision
    return cluster.execute(
        admin.RenameTable(cluster.map.table(name).id, new, token, revision, swap)
    )


def test_retired_layouts_say_what_they_answer_for_and_go_in_turn_across_failover():
    cluster = Controlled(partitions=2, history_ms=10_000)
    first = cluster.rekey("a:str", ceiling=100)
    cluster.wait(5)
    second = cluster.rekey("b:str", ceiling=200)
    *retired, now = (each.table for each in cluster.map.layouts_of(cluster.map.table("t")))
    assert [(t.schema.names[0], t.cutover.version, t.retired.ceiling) for t in retired] == [
        ("id", 0, 100),
        ("a", 100, 200),
    ]
    assert now.cutover.version == 200
    cluster.fail_over()
    cluster.wait(4)
    assert cluster.layouts() == [first, second, now.layout]
    cluster.wait(2)
    assert cluster.layouts() == [second, now.layout]
    cluster.wait(5)
    assert list(cluster.map.tables) == ["t"]
    assert {p.layout for p in cluster.map.partitions.values()} == {now.layout}


def test_a_layout_that_is_retired_before_the_time_is_known_has_all_its_history():
    cluster = Controlled(partitions=2, history_ms=10_000)
    cluster.fail_over()
    old = cluster.rekey("a:str", ceiling=100, wall_clock_error_s=-3_600)
    cluster.wait(9)
    assert old in cluster.layouts()
    cluster.wait(3)
    assert old not in cluster.layouts()


def test_a_retired_layout_is_no_table_but_counts_as_history_and_goes_with_a_drop():
    cluster = Controlled()
    cluster.usage = lambda p: {"bytes": 1_000, "history_bytes": 30}
    cluster.rekey("a:str", ceiling=100)
    table, status = cluster.map.table("t"), cluster.status()
    assert (status.healthy, status.tables) == (True, 1)
    assert {(node.bytes, node.history_bytes) for node in status.nodes} == {(2_000, 2_120)}
    assert history_info(cluster.map, table, copies_in(cluster.reports())).bytes == 2_120
    assert [space.table for space in key_spaces(cluster.map, cluster.reports(), {})] == ["t"]
    cluster.execute(admin.DropTable(table.id))
    assert (cluster.map.tables, cluster.map.partitions) == ({}, {})


def test_only_a_hold_on_its_table_and_times_keeps_a_retired_layout():
    cluster = Controlled(partitions=2, history_ms=1_000)
    id = cluster.map.table("t").id
    hold(cluster, "needed", (id,), version=100)
    hold(cluster, "later", (id,), version=101)
    hold(cluster, "elsewhere", (id + 1,), version=1)
    old = cluster.rekey("a:str", ceiling=100)
    cluster.wait(3)
    assert old in cluster.layouts()
    cluster.execute(admin.ReleaseHold("needed"))
    cluster.wait(1)
    assert old not in cluster.layouts()


def test_a_low_disk_overrules_history_and_holds_and_status_says_so():
    cluster = Controlled()
    hold(cluster)
    old = cluster.rekey("a:str", ceiling=100)
    cluster.attach("b", low_disk=True)
    cluster.wait(1)
    assert old not in cluster.layouts()
    status = cluster.status()
    assert "b is low on disk, and is deleting history early" in status.verdict
    assert "--history" in status.problems[0].advice
    assert [node.low_disk for node in status.nodes] == [False, True, False]
    cluster.attach("b", low_disk_lately=True)
    cluster.wait(1)
    assert "b is low on disk, and is deleting history early" in cluster.status().verdict


@pytest.mark.parametrize("goes_first", [False, True])
def test_a_drain_moves_a_retired_layout_or_outlives_it(goes_first):
    cluster = Controlled("abcd", partitions=4, history_ms=5_000)
    old = cluster.rekey("a:str", ceiling=100)
    plan = cluster.plan(drain=("a",))
    cluster.wait(6 if goes_first else 0)
    cluster.steer(plan, "approve")
    cluster.serve()
    cluster.poll()
    assert cluster.execute(admin.GetPlan(plan.id)).state == "done"
    assert (old in cluster.layouts()) != goes_first


def test_plans_for_a_layout_go_stale_once_it_is_retired():
    cluster = Controlled("abcd", partitions=4)
    other = cluster.execute(admin.RekeyTable("t", Schema.parse(hash="z:str"), "other"))
    plans = [other, cluster.execute(admin.AlterTable("t", 1, "fewer"))]
    cluster.rekey("a:str", ceiling=100)
    assert [cluster.execute(admin.GetPlan(plan.id)).state for plan in plans] == ["stale"] * 2


def test_rebuilt_metadata_keeps_retired_layouts_and_holds():
    cluster = Controlled()
    old = cluster.rekey("a:str", ceiling=100)
    hold(cluster)
    copies = dict.fromkeys(cluster.map.partitions, CopyStatus("whole", 1, False, 1, 1))
    records = cluster.map.encoded
    rebuilt = rebuild({n: Recollection(n, False, 9, records, copies, 0) for n in "abc"}, ())
    assert [table.name for table in rebuilt.summary.tables] == ["t"]
    cluster.revision, cluster.records = rebuilt.revision, rebuilt.records
    cluster.fail_over()
    assert (cluster.layouts()[0], list(cluster.map.holds)) == (old, ["h"])


def test_plans_count_history_and_splits_and_rekeys_do_not():
    cluster = Controlled("abcd", split_bytes=10_000)
    cluster.usage = lambda p: {"bytes": 1_000, "history_bytes": 99_000}
    assert cluster.poll() == []
    rekey = cluster.execute(admin.RekeyTable("t", Schema.parse(hash="z:str"), "rekey"))
    assert rekey.forecast.moved_bytes == 3 * 1_000 * len(cluster.partitions())
    assert {move.bytes for move in cluster.plan(drain=("a",)).moves} == {100_000}


def test_a_hold_lasts_while_it_is_renewed_which_writes_nothing():
    cluster = Controlled()
    hold(cluster, version=7, lease_s=2)
    revision = cluster.revision
    for _ in range(3):
        cluster.wait(1)
        hold(cluster, version=7, lease_s=2)
    assert (cluster.revision, cluster.map.held_version(cluster.map.table("t"))) == (revision, 7)
    cluster.fail_over()
    cluster.wait(1)
    assert cluster.map.holds
    cluster.wait(2)
    assert not cluster.map.holds


def test_holds_are_bounded_and_for_whoever_may_read():
    assert allows("read", "PutHold")
    assert allows("read", "ReleaseHold")
    assert not is_for_clients("hold-h")
    cluster = Controlled()
    for bad in ({"id": "a/b"}, {"lease_s": 301}, {"lease_s": float("nan")}, {"version": -1}):
        with pytest.raises(InvalidRequest):
            hold(cluster, **bad)
    for number in range(HOLDS_MAX):
        hold(cluster, str(number))
    with pytest.raises(InvalidRequest, match="the limit is 256"):
        hold(cluster)
    hold(cluster, "0")


def test_a_clone_goes_with_its_hold_unless_it_was_finished():
    cluster = Controlled()
    origin = Origin(cluster.map.table("t"), (cluster.partitions()[1].start,), (), 0)
    hold(cluster, lease_s=2)
    done = cluster.create("done", origin=origin, hold="h").table
    cluster.create("left", origin=origin, hold="h")
    cluster.execute(admin.FinishRestore(done.id))
    assert "table left is an unfinished clone" in cluster.status().verdict
    cluster.wait(3)
    assert sorted(cluster.map.tables) == ["done", "t"]
    assert len(cluster.map.partitions) == 4


@pytest.mark.parametrize("ms", [-1, 999, HISTORY_MS_MAX + 1])
def test_history_has_limits(ms):
    cluster = Controlled()
    with pytest.raises(InvalidRequest, match="1s to 365d"):
        cluster.create("u", history_ms=ms)
    with pytest.raises(InvalidRequest, match="1s to 365d"):
        cluster.execute(admin.SetHistory(cluster.map.table("t").id, ms))


def floor_of(cluster, name, **options):
    table = cluster.create(name, HASHED, partitions=1, **options).table
    assert {p.version_floor for p in cluster.partitions(name)} == {table.created}
    return table.created


def test_versions_begin_now_or_above_all_that_a_dropped_table_gave_out():
    cluster = Controlled()
    assert floor_of(cluster, "u") == pytest.approx(cluster.now_us, abs=2_000)
    ahead = cluster.now_us + YEAR_US
    cluster.reported["c"] = {"stamp": ahead}
    cluster.poll()
    cluster.core.submit(admin.DropTable(cluster.map.table("t").id))
    cluster.settle()
    cluster.beat("a", *(Drained(each.id, each.version) for each in cluster.partitions()))
    cluster.settle()
    cluster.reported = {}
    cluster.fail_over()
    cluster.wait(1)
    assert floor_of(cluster, "t") == ahead
    cluster.close("c")  # It may have gone on since its last report.
    cluster.poll()
    assert floor_of(cluster, "v", replicas=1) > ahead + 100_000


def test_a_restore_begins_above_its_backup_with_its_history_and_none_of_its_past():
    cluster = Controlled(partitions=1, history_ms=5_000)
    cluster.rekey("id:str,a:str", ceiling=100)
    source, ahead = cluster.map.table("t"), cluster.now_us + YEAR_US
    made = cluster.create("u", source.schema, origin=Origin(source, (), (), ahead)).table
    assert (made.created, made.history_ms, made.retired_layouts) == (ahead, 5_000, ())


def test_an_unsafe_recovery_begins_above_every_ceiling():
    cluster = Controlled(partitions=1)
    ceiling = cluster.now_us + YEAR_US
    cluster.reported["b"] = {"version": ceiling}
    cluster.poll()
    cluster.execute(admin.UnsafeRecover(cluster.partitions()[0].id, "a", ("a", "b", "c"), 5))
    assert ceiling < cluster.partitions()[0].version_floor <= ceiling + 10**6


def test_a_swap_is_one_write_that_takes_hidden_tables_along_and_is_never_repeated():
    cluster = Controlled()
    old = cluster.rekey("a:str", ceiling=100)
    t, u, seen = cluster.map.table("t"), cluster.create("u").table, cluster.revision
    swap = admin.RenameTable(t.id, "u", "once", seen, swap=True)
    assert cluster.execute(swap) == cluster.execute(swap) == admin.Revision(seen + 1)
    assert {name: each.index_of or each.id for name, each in cluster.map.tables.items()} == {
        "t": u.id,
        "u": t.id,
        f"u/+history-{old}": t.id,
    }
    rename(cluster, "u", "t", "back", swap=True)
    with pytest.raises(ConditionFailed, match="renamed meanwhile"):
        cluster.execute(swap)
    with pytest.raises(ConditionFailed, match="renamed meanwhile"):
        cluster.execute(replace(swap, token="stale"))


def test_what_a_rename_refuses():
    cluster = Controlled()
    cluster.create("lone", replicas=1, partitions=1)
    for error, match, new, swap in [
        (ConditionFailed, "already exists", "lone", False),
        (NotFound, "no table 'u'", "u", True),
        (InvalidRequest, "that name already", "t", True),
        (InvalidRequest, "name", "a/b", False),
    ]:
        with pytest.raises(error, match=match):
            rename(cluster, "t", new, swap=swap)
    plan = cluster.execute(admin.RekeyTable("t", Schema.parse(hash="z:str"), "rekey"))
    cluster.steer(plan, "approve")
    with pytest.raises(ConditionFailed, match="salted or rekeyed"):
        rename(cluster, "lone", "t", swap=True)
    cluster.close(cluster.partitions("lone")[0].primary)
    with pytest.raises(ConditionFailed, match="is down"):
        rename(cluster, "lone", "u")
