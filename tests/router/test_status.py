import pytest
from msgspec.structs import replace

from shardkv_proto.admin import Problem, Suggestion
from shardkv_proto.records import encode_record, key_of
from shardkv_proto.reports.queries import CopyReport, NodeReport, SetAside, copies_in
from shardkv_router.monitoring.handovers import HANDOVER_S_MAX, Handovers
from shardkv_router.monitoring.status import cluster_status, nodes_ahead, partition_infos
from tests.router.rig import Rig


@pytest.fixture
def rig():
    rig = Rig()
    rig.create(partitions=3)
    return rig


def reports(rig, **overrides):
    """What well nodes would say, with the given fields changed in a node's every copy."""
    rig.settle()

    def copy(id, p):
        well = CopyReport(p.id, "whole", rows=10, bytes=100, serving=p.primary == id)
        return replace(well, **overrides.get(id, {}))

    return {
        id: NodeReport(rig.revision, 1, 2, 3, [copy(id, p) for p in rig.partitions()])
        for id in rig.streams
    }


def status(rig, **overrides):
    return cluster_status(rig.map, reports(rig, **overrides), "a dictionary")


def safe_to_stop(status):
    return [node.name for node in status.nodes if node.safe_to_stop]


def test_a_well_cluster(rig):
    found = status(rig)
    assert (found.healthy, found.problems, found.partitions) == (True, [], 3)
    assert found.verdict.startswith("Healthy")
    assert [(n.replicas, n.primaries, n.bytes) for n in found.nodes] == [(3, 1, 300)] * 3
    assert safe_to_stop(found) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("file_mb", "reclaimable_mb", "compacting", "is_worth_it"),
    [(100, 60, None, True), (100, 60, 0.0, False), (20, 10, None, False), (900, 60, None, False)],
)
def test_compaction_is_suggested_and_no_problem(
    rig, file_mb, reclaimable_mb, compacting, is_worth_it
):
    well = reports(rig)
    sizes = {"file_bytes": file_mb * 10**6, "reclaimable_bytes": reclaimable_mb * 10**6}
    well["b"] = replace(well["b"], compacting=compacting, **sizes)
    found = cluster_status(rig.map, well, "a dictionary")
    assert (found.healthy, found.problems) == (True, [])
    reason = "b could give back 60.0 MB of its 100.0 MB data file"
    assert found.suggestions == [Suggestion("b", reason, "shardkv compact b")] * is_worth_it


def test_one_node_down_is_degraded_and_two_are_an_outage(rig):
    ids = [p.id for p in rig.partitions()]
    rig.close("a")
    found = status(rig)
    assert found.verdict == "Degraded: 3 of 3 partitions are short of copies"
    start = "start {0} at {0}:1 as before, with `shardkv node --name {0} ...`".format
    impact = "reads and writes go on, but they stop if one more copy of these partitions fails"
    assert found.problems == [Problem(False, "t", ids, "a is down", start("a"), impact)]
    assert (found.healthy, safe_to_stop(found)) == (False, ["a"])
    rig.close("b")
    found = status(rig)
    assert found.verdict == "Unavailable: 3 of 3 partitions are not serving"
    advice, impact = f"{start('a')}; {start('b')}", "reads and writes of these partitions fail"
    assert found.problems == [Problem(True, "t", ids, "a is down; b is down", advice, impact)]


def test_a_dead_node_is_given_the_operators_command_and_the_failures_to_spare():
    rig = Rig("abcde")
    rig.create(partitions=1, replicas=5)
    rig.close("a")
    found = cluster_status(rig.map, reports(rig), "", start_command="ssh {host} begin {node}")
    assert [(problem.advice, problem.impact) for problem in found.problems] == [
        ("start a with `ssh a begin a`", "reads and writes go on, and would through 1 more failure")
    ]


def test_a_handover_is_an_outage_only_once_it_has_lasted(rig):
    handovers, heard = Handovers(), reports(rig)
    handovers.learn(rig.partitions(), 0)
    assert not handovers.recent(0), "the first map is of unknown age"

    def revise(now, **fields):
        new = replace(rig.partitions()[0], **fields)
        handovers.learn(rig.map.apply(rig.revision, {key_of(new): encode_record(new)}), now)

    def look(now):
        return cluster_status(rig.map, heard, "", handovers=handovers.recent(now))

    revise(1, primary=rig.partitions()[0].replicas[1], epoch=2)
    assert (look(2).problems, look(2).handovers) == ([], 1)
    assert look(2).verdict == "Healthy: calls wait a moment for 1 partition to change hands"
    revise(HANDOVER_S_MAX, epoch=3)
    assert look(HANDOVER_S_MAX + 2).verdict == "Unavailable: 1 of 3 partitions is not serving"
    revise(5 * HANDOVER_S_MAX, version=9)
    assert not look(5 * HANDOVER_S_MAX).healthy
    revise(6 * HANDOVER_S_MAX, epoch=4)
    assert look(6 * HANDOVER_S_MAX).healthy


def test_a_report_from_before_a_copy_joined_raises_no_alarm(rig):
    heard = reports(rig)
    copies = [c if c.serving else replace(c, state="copying") for c in heard["a"].copies]
    for behind in (0, 1):
        heard["a"] = replace(heard["a"], copies=copies, revision=rig.revision - behind)
        assert cluster_status(rig.map, heard, "").healthy == bool(behind)


def test_only_a_map_from_another_past_of_this_cluster_is_ahead(rig):
    well = reports(rig)
    first = replace(rig.map.cluster, terms=((0, "first"),))
    ours = first.with_term(5, "second")
    rig.map.apply(rig.revision + 1, {key_of(ours): encode_record(ours)})

    def ahead(cluster, revision):
        return nodes_ahead(rig.map, {"a": replace(well["a"], cluster=cluster, revision=revision)})

    assert ahead(first, 6) == ["a"]
    assert ahead(first, 5) == ahead(ours, 6) == ahead(None, 0) == []
    assert ahead(replace(first, id="another"), 6) == []


def test_a_returning_node_is_catching_up(rig):
    rig.close("a")
    rig.settle()
    rig.attach("a")
    assert [problem.cause for problem in status(rig).problems] == ["a is catching up"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"serving": False}, "a is still taking over as primary"),
        (
            {"state": "damaged", "problem": "bad checksum"},
            "the copy on a is damaged (bad checksum)",
        ),
        ({"state": "absent"}, "a has no copy yet"),
    ],
)
def test_the_map_alone_does_not_make_a_cluster_healthy(rig, fields, cause):
    found = status(rig, a=fields)
    assert not found.healthy
    assert {problem.cause for problem in found.problems} == {cause}


def with_folder(rig, **overrides):
    heard = reports(rig, **overrides)
    folder = SetAside("/a/damaged-1", 2_500_000, "cut short", may_put_back=True)
    return heard | {"a": replace(heard["a"], set_aside=(folder,))}


def test_a_folder_that_was_set_aside_can_go_before_the_refill_ends(rig):
    heard = with_folder(rig, a={"state": "copying"})
    full = replace(rig.map.nodes["a"], state="faulty", fault="the disk is full")
    rig.map.apply(rig.revision + 1, {key_of(full): encode_record(full)})
    *of_partitions, of_folder = cluster_status(rig.map, heard, "").problems
    assert of_folder.cause == "a has set aside damaged-1 (cut short)"
    assert "the disk is full" in of_partitions[0].cause
    for problem in (of_partitions[0], of_folder):
        assert "delete /a/damaged-1 (2.5 MB) now" in problem.advice
        assert "put back" not in problem.advice


def test_a_folder_that_may_hold_the_last_copy_is_to_be_kept_and_put_back(rig):
    heard = with_folder(rig, **{id: {"state": "old", "serving": False} for id in "abc"})
    lost, of_folder = cluster_status(rig.map, heard, "").problems
    assert "stop a, rename /a/damaged-1 (2.5 MB) to put-back" in lost.advice
    assert "keep /a/damaged-1" in of_folder.advice


def test_a_frozen_node_is_named(rig):
    heard = reports(rig)
    del heard["a"]
    problems = cluster_status(rig.map, heard, "").problems
    assert [(p.unavailable, len(p.partitions), p.cause) for p in problems] == [
        (True, 1, "a does not answer"),
        (False, 2, "a does not answer"),
    ]


def test_without_a_controller_nothing_is_safe_to_stop(rig):
    outage = Problem(False, None, [], "no controller", "wait")
    found = cluster_status(rig.map, reports(rig), "", outage)
    assert (found.healthy, found.verdict) == (False, "Degraded: no controller")
    assert safe_to_stop(found) == []


@pytest.mark.parametrize(
    ("nodes", "dead", "verdict"),
    [
        ("", "", "Unavailable: no node has joined"),
        ("abc", "abc", "Unavailable: no node is up, so no table can be created"),
        ("abc", "a", "Degraded: only 2 of 3 nodes are up, so no table can be created"),
        ("abcd", "a", "Healthy: no tables yet; a is down"),
        ("a", "", "Healthy: no tables yet"),
    ],
)
def test_without_tables_health_is_room_for_one(nodes, dead, verdict):
    rig = Rig(nodes)
    for id in dead:
        rig.close(id)
    rig.settle()
    heard = {id: NodeReport(rig.revision, 1, 2, 3, []) for id in rig.streams}
    found = cluster_status(rig.map, heard, "")
    assert (found.verdict, found.healthy) == (verdict, verdict.startswith("Healthy"))
    assert {f"{id} is down" for id in dead} <= {problem.cause for problem in found.problems}
    assert not cluster_status(rig.map, {}, "").healthy, "nodes that do not answer are not up"


def test_counts_come_from_the_primary_or_else_from_another_copy(rig):
    def rows(heard):
        infos = partition_infos(rig.map, rig.map.table("t"), copies_in(heard))
        return {i.primary: i.rows for i in infos}

    heard = reports(rig, a={"rows": 11})
    assert rows(heard) == {"a": 11, "b": 10, "c": 10}
    assert rows({"a": heard["a"]}) == dict.fromkeys("abc", 11)
    assert rows({}) == dict.fromkeys("abc")
