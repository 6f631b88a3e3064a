import pytest
from msgspec.structs import replace

from shardkv_proto.admin import Problem
from shardkv_proto.inquiries import CopyReport, NodeReport
from shardkv_router.status import cluster_status, partition_infos
from tests.router.bench import Bench


@pytest.fixture
def bench():
    bench = Bench()
    bench.create(partitions=3)
    return bench


def reports(bench, **overrides):
    """What well nodes would say, with the given fields changed in a node's every copy."""
    bench.settle()

    def copy(id, p):
        well = CopyReport(p.id, "whole", rows=10, bytes=100, serving=p.primary == id)
        return replace(well, **overrides.get(id, {}))

    return {
        id: NodeReport(bench.revision, 1, 2, 3, 0, False, [copy(id, p) for p in bench.partitions()])
        for id in bench.streams
    }


def status(bench, **overrides):
    return cluster_status(bench.map, reports(bench, **overrides), "a dictionary")


def safe_to_stop(status):
    return [node.name for node in status.nodes if node.safe_to_stop]


def test_a_well_cluster(bench):
    found = status(bench)
    assert (found.healthy, found.problems, found.partitions) == (True, [], 3)
    assert found.verdict.startswith("Healthy")
    assert [(n.replicas, n.primaries, n.bytes) for n in found.nodes] == [(3, 1, 300)] * 3
    assert safe_to_stop(found) == ["a", "b", "c"]


def test_one_node_down_is_degraded_and_two_are_an_outage(bench):
    ids = [p.id for p in bench.partitions()]
    bench.close("a")
    found = status(bench)
    assert found.verdict == "Degraded: 3 of 3 partitions are short of copies"
    assert found.problems == [Problem(False, "t", ids, "a is down", "start a")]
    assert (found.healthy, safe_to_stop(found)) == (False, ["a"])
    bench.close("b")
    found = status(bench)
    assert found.verdict == "Unavailable: 3 of 3 partitions are not serving"
    assert found.problems == [Problem(True, "t", ids, "a is down; b is down", "start a; start b")]


def test_a_returning_node_is_catching_up(bench):
    bench.close("a")
    bench.settle()
    bench.attach("a")
    assert [problem.cause for problem in status(bench).problems] == ["a is catching up"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"serving": False}, "a is not leading yet"),
        (
            {"state": "damaged", "problem": "bad checksum"},
            "the copy on a is damaged (bad checksum)",
        ),
        ({"state": "absent"}, "a has no copy yet"),
    ],
)
def test_the_map_alone_does_not_make_a_cluster_healthy(bench, fields, cause):
    found = status(bench, a=fields)
    assert not found.healthy
    assert {problem.cause for problem in found.problems} == {cause}


def test_a_frozen_node_is_named(bench):
    heard = reports(bench)
    del heard["a"]
    problems = cluster_status(bench.map, heard, "").problems
    assert [(p.unavailable, len(p.partitions), p.cause) for p in problems] == [
        (True, 1, "a does not answer"),
        (False, 2, "a does not answer"),
    ]


def test_without_a_controller_nothing_is_safe_to_stop(bench):
    outage = Problem(False, None, [], "no controller", "wait")
    found = cluster_status(bench.map, reports(bench), "", outage)
    assert (found.healthy, found.verdict) == (False, "Degraded: no controller")
    assert safe_to_stop(found) == []


def test_counts_come_from_the_primary_or_else_from_another_copy(bench):
    def rows(heard):
        return {i.primary: i.rows for i in partition_infos(bench.map, bench.map.table("t"), heard)}

    heard = reports(bench, a={"rows": 11})
    assert rows(heard) == {"a": 11, "b": 10, "c": 10}
    assert rows({"a": heard["a"]}) == dict.fromkeys("abc", 11)
    assert rows({}) == dict.fromkeys("abc")
