"""Clusters on paper, for the planner."""

from msgspec.structs import replace

from shardkv_proto.admin import CreateTable
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_router.controller.catalog import tables
from shardkv_router.controller.planner import ClusterModel, Usage
from tests.router.rig import HASHED, node


def nodes(count, zones=0):
    return [node(f"n{i:03}", zone=f"z{i % zones}" if zones else "") for i in range(count)]


def on_hosts(*sizes):
    """So many nodes on each host: a0, a1 and so on, and then b0."""
    hosts = zip("abcdefgh", sizes, strict=False)
    return [node(f"{host}{i}", host=host) for host, size in hosts for i in range(size)]


def model_of(old, new, usage=lambda: Usage(1_000_000), copies=3, **options):
    """One table, made on the `old` nodes, in a cluster that now has the `new`."""
    command = CreateTable("t", HASHED, "token", **options)
    made = tables.design(command, ClusterMap(), old, copies, first_id=1)
    usages = {partition.id: usage() for partition in made.partitions}
    return ClusterModel(nodes=new, tables=[(made.table, made.partitions)], usage=usages)


def after(before, steps):
    """The cluster once a plan without splits or merges has run."""
    ((table, partitions),) = before.tables
    planned = {step.partition: step for step in steps}

    def placed(partition):
        if not (step := planned.get(partition.id)):
            return partition
        replicas = (step.leader, *sorted(step.after - {step.leader}))
        return replace(partition, replicas=replicas, in_sync=replicas, copies=step.copies)

    tables = [(table, list(map(placed, partitions)))]
    return ClusterModel(nodes=before.nodes, tables=tables, usage=before.usage, disks=before.disks)
