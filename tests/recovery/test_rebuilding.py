"""What a recovery decides, from recollections that are hard to bring about on cue."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.cluster.recovery import CopyStatus, Recollection
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.records import (
    Cluster,
    Node,
    Parent,
    Partition,
    Partitioning,
    Table,
    encode_record,
    is_map_key,
    key_of,
)
from shardkv_router.metadata.store import Snapshot
from shardkv_router.metadata.zookeeper import ZooKeeperStore
from shardkv_router.recovery import metadata
from shardkv_router.recovery.rebuilding import Rebuilt, rebuild

ALL = ("a", "b", "c")
PARTITION = Partition(
    id=2, layout=1, version=4, epoch=3, primary="a", copies=3, replicas=ALL, in_sync=ALL
)
OTHER_RECORDS = [
    Cluster("id", "a file", 3),
    Table(1, "t", Schema.parse(range="id:int"), 3, Partitioning("fixed"), 1),
    *(Node(name, name, "", f"{name}:1", f"{name}:2", "0") for name in ALL),
]


def log(epoch, index, *, state="whole", leads=0):
    return CopyStatus(state, leads or epoch, bool(leads), epoch, index)


def recollection(node, status, partitions=(PARTITION,), revision=10):
    records = {key_of(r): encode_record(r) for r in (*OTHER_RECORDS, *partitions)}
    return Recollection(node, False, revision, records, {p.id: status for p in partitions}, 0)


def rebuilt(*recollections):
    present = {each.node: each for each in recollections}
    result = rebuild(present, without=set(ALL) - present.keys())
    cluster_map = ClusterMap()
    cluster_map.apply(result.revision, {k: v for k, v in result.records.items() if is_map_key(k)})
    return cluster_map, result.summary.tables[0].lost


@pytest.mark.parametrize(
    ("logs", "best"),
    [
        ({"a": log(3, 90), "b": log(4, 20), "c": log(4, 21)}, "c"),
        ({"a": log(3, 20, leads=3), "b": log(3, 25), "c": log(3, 22)}, "a"),
        ({"a": log(3, 25, leads=3), "b": log(3, 20, leads=4), "c": log(3, 22)}, "b"),
        ({"a": log(3, 25, leads=3), "b": log(4, 20), "c": log(3, 19)}, "b"),
        ({"a": log(5, 99, state="damaged"), "b": log(5, 98), "c": log(3, 5)}, "b"),
        ({"b": log(3, 5), "c": log(4, 9)}, "c"),
    ],
)
def test_the_furthest_copy_alone_is_in_sync(logs, best):
    cluster_map, lost = rebuilt(*(recollection(node, status) for node, status in logs.items()))
    partition = cluster_map.partitions[2]
    assert (partition.primary, partition.in_sync, lost) == (best, (best,), [])
    assert partition.epoch > max(status.promised for status in logs.values())
    assert partition.replicas == ALL


@pytest.mark.parametrize(
    "logs", [{"a": log(3, 9)}, {"a": log(3, 9), "b": log(3, 9, state="damaged")}]
)
def test_no_copy_is_chosen_if_a_quorum_may_have_gone_on_without_it(logs):
    cluster_map, lost = rebuilt(*(recollection(node, status) for node, status in logs.items()))
    assert (cluster_map.partitions[2].in_sync, lost) == (("b", "c"), [2])


def test_children_that_one_node_has_stored_replace_the_parent_that_the_others_have():
    child = replace(PARTITION, epoch=1, founders=ALL, parents=(Parent(2, 50, 3),))
    children = [replace(child, id=3, end=b"m"), replace(child, id=4, start=b"m")]
    sealed = [replace(PARTITION, sealed=True)]
    cluster_map, lost = rebuilt(
        recollection("a", log(3, 50), sealed),
        recollection("b", log(1, 1), children, revision=11),
        recollection("c", log(3, 50), sealed),
    )
    found = [(p.id, p.primary, p.founders) for p in cluster_map.partitions.values()]
    assert (found, lost) == ([(3, "b", ALL), (4, "b", ALL)], [])
    assert cluster_map.revision > 11


def test_more_records_than_one_write_holds_replace_an_empty_cluster(zookeeper, name):
    records = {f"partition-{n}": b"x" * 1_000 for n in range(1_200)} | {"cluster": b"ours"}
    with closing(ZooKeeperStore(f"{zookeeper.hosts}/{name}")) as store:
        term, empty = metadata._get_elected(store)
        foreign = store.write(term, empty, {"cluster": b"theirs", "token-1": b"theirs"})
        metadata._write(store, term, foreign, Rebuilt(None, 5_000, records))
        assert store.read(foreign) == Snapshot(5_000, records)
