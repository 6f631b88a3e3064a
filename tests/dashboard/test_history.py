"""What the heat map makes of the nodes' samples."""

import pytest
from msgspec.structs import replace

from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.records import Node, Partition, Partitioning, Table, encode_record, key_of
from shardkv_proto.reports.heat import Touch
from shardkv_router.monitoring.history import BANDS, FRAMES_MAX, History
from shardkv_router.monitoring.keyspaces import LOAD_SPAN_S, key_spaces


def map_of(**key):
    table = Table(
        id=1,
        name="t",
        schema=Schema.parse(**key),
        replicas=1,
        partitioning=Partitioning(policy="fixed"),
        layout=1,
    )
    partition = Partition(
        id=2, layout=1, version=1, epoch=1, primary="n", copies=1, replicas=("n",), in_sync=("n",)
    )
    cluster_map = ClusterMap()
    node = Node(id="n", name="n", zone="", address="n:1", peer_address="n:2", version="1")
    cluster_map.apply(1, {key_of(each): encode_record(each) for each in (table, partition, node)})
    return cluster_map, table


def history_of(**key):
    cluster_map, table = map_of(**key)
    return History(cluster_map), table


def touches(table, keys, operation="write"):
    return [Touch(1, table.schema.position([key]), operation, 10.0, 0.0) for key in keys]


def test_a_rising_key_is_a_stripe_across_one_partition():
    history, table = history_of(range="n:int")
    for frame in range(16):
        history.add(2 * frame, 2, touches(table, range(200 * frame, 200 * frame + 200)), whole=True)
    moments = history.heat_map(table, 30).moments
    hottest = [moment.writes.index(max(moment.writes)) for moment in moments]
    assert hottest == sorted(set(hottest))
    for moment in moments:
        assert sum(moment.writes) == pytest.approx(1000, abs=1)
        assert sum(map(bool, moment.writes)) <= 3
        assert not any(moment.reads)


def test_a_hot_row_is_one_band_at_its_true_rate():
    history, table = history_of(hash="n:int")
    history.add(0, 2, touches(table, [7] * 50, "get"), whole=True)
    heat_map = history.heat_map(table, 0)
    band = table.schema.position([7])[0] * BANDS // 256
    assert heat_map.moments[0].reads == [250 * (each == band) for each in range(BANDS)]
    assert heat_map.starts[:2] == ["", "0800000000000000"]


def test_a_partitions_load_is_that_of_the_latest_samples():
    cluster_map, table = map_of(range="n:int")
    for sampled, rate in ((touches(table, range(100)), 1000 / LOAD_SPAN_S), ([], 0)):
        (space,) = key_spaces(cluster_map, {}, {"n": sampled})
        assert [partition.ops_per_s for partition in space.partitions] == [rate]


def test_the_traffic_from_before_a_rekey_is_not_taken_for_idleness():
    cluster_map, table = map_of(range="n:int")
    history = History(cluster_map)
    history.add(0, 2, touches(table, range(100)), whole=True)
    rekeyed = replace(table, schema=Schema.parse(hash="n:int"), layout=5)
    (moment,) = history.heat_map(rekeyed, 0).moments
    assert (moment.unplaced, sum(moment.writes)) == (500, 0)
    assert history.heat_map(table, 0).moments[0].unplaced == 0
    assert history.heat_map(replace(rekeyed, id=5), 0).moments[0].unplaced == 0


def test_the_history_is_bounded_and_idleness_is_zero():
    history, table = history_of(range="n:int")
    history.add(0, 2, touches(table, range(100)), whole=True)
    for frame in range(FRAMES_MAX):
        history.add(2 + 2 * frame, 2, [], whole=True)
    moments = history.heat_map(table, 2 * FRAMES_MAX).moments
    assert [(moment.reads, moment.writes) for moment in moments] == [([0], [0])] * FRAMES_MAX
