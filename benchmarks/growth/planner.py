"""The planner alone, on clusters that exist on paper."""

import time
from random import Random
from typing import NamedTuple

from benchmarks.growth.findings import Finding, Findings, Scale
from shardkv_proto import __version__
from shardkv_proto.admin import CreateTable
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.records import Node
from shardkv_router.controller.catalog import tables
from shardkv_router.controller.planner import ClusterModel, Goal, Usage, design

SECONDS_MAX = 10


class Case(NamedTuple):
    title: str
    nodes_before: int
    nodes_after: int
    goal: Goal = Goal()
    zones: int = 0
    hosts: int = 0
    spread: float = 0.3  # Of the logarithms of the partitions' sizes and loads.


def _census(case: Case, partitions: int) -> ClusterModel:
    nodes = [
        Node(
            id=f"node{number}",
            name=f"node{number}",
            zone=f"zone{number % case.zones}" if case.zones else "",
            host=f"host{number % case.hosts}" if case.hosts else "",
            address="",
            peer_address="",
            version=__version__,
        )
        for number in range(case.nodes_after)
    ]
    create = CreateTable("t", Schema.parse("key:str", None, None), "create", partitions=partitions)
    made = tables.design(create, ClusterMap(), nodes[: case.nodes_before], copies=3, first_id=1)
    random = Random(1)
    sizes = {partition.id: random.lognormvariate(0, case.spread) for partition in made.partitions}
    usage = {id: Usage(int(32e6 * size), 100 * size, 10 * size) for id, size in sizes.items()}
    return ClusterModel(nodes=nodes, tables=[(made.table, made.partitions)], usage=usage)


async def planner(scale: Scale) -> Findings:
    nodes, partitions = scale.of(100, least=6), scale.of(10_000, least=60)
    for case in (
        Case(f"{nodes - 1} to {nodes} nodes", nodes - 1, nodes),
        Case(f"{nodes - 1} to {nodes} nodes in 3 zones", nodes - 1, nodes, zones=3),
        Case(f"{nodes - 1} to {nodes} nodes on 4 hosts", nodes - 1, nodes, hosts=4),
        Case(f"{nodes // 2} to {nodes} nodes", nodes // 2, nodes),
        Case(f"draining 1 of {nodes} nodes", nodes, nodes, Goal(drain=("node0",))),
        Case(f"{nodes} nodes by load", nodes, nodes, Goal(by="load"), spread=1),
    ):
        census = _census(case, partitions)
        began = time.process_time()
        _, forecast = design(census, case.goal)
        seconds = time.process_time() - began
        sizes = [node.after.bytes for node in forecast.nodes if node.after.replicas]
        title = f"planning {case.title}, {partitions:,} partitions"
        yield Finding(title, seconds, "s", SECONDS_MAX)
        yield Finding(
            "bytes moved", forecast.moved_bytes / max(forecast.least_bytes, 1), "times the least"
        )
        yield Finding("the fullest node", max(sizes) * len(sizes) / sum(sizes), "times the mean")
