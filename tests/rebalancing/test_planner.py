from dataclasses import replace
from random import Random

import pytest
from msgspec import structs

from shardkv_proto.errors import InvalidRequest
from shardkv_router.controller.planner import ClusterModel, DiskSpace, Goal, Usage, design
from tests.rebalancing.layouts import after, model_of, nodes

GB = 10**9


def moves(steps):
    return [move for step in steps for move in step.moves]


def shares(forecast, what):
    return [getattr(node.after, what) for node in forecast.nodes]


def test_a_fourth_node_gets_a_quarter_and_nothing_else_moves():
    steps, forecast = design(model_of(nodes(3), nodes(4), partitions=48), Goal())
    assert [move.target for move in moves(steps)] == ["n003"] * 36
    assert (shares(forecast, "replicas"), shares(forecast, "primaries")) == ([36] * 4, [12] * 4)
    assert forecast.moved_bytes == forecast.least_bytes == forecast.total_bytes // 4
    assert forecast.modulo_share == 0.75


@pytest.mark.parametrize(("count", "zones"), [(3, 0), (4, 0), (5, 0), (7, 0), (6, 3), (4, 2)])
@pytest.mark.parametrize("partitions", [1, 12, 48])
def test_a_new_table_needs_no_plan(count, zones, partitions):
    cluster = nodes(count, zones)
    assert design(model_of(cluster, cluster, partitions=partitions), Goal())[0] == []


@pytest.mark.parametrize("seed", range(60))
def test_any_plan_is_sound_and_leaves_nothing_for_the_next(seed):
    random = Random(seed)
    zones, old = random.choice([0, 3]), random.randint(3, 7)
    cluster = nodes(old + random.randint(1, 4), zones)

    def usage():
        return Usage(int(1e6 * random.lognormvariate(0, 0.5)))

    before = model_of(cluster[:old], cluster, usage, partitions=random.choice([60, 200]))
    steps, forecast = design(before, Goal())
    assert (steps, forecast) == design(before, Goal())
    zone = {node.id: node.zone or node.id for node in cluster}
    assert all(len({zone[node] for node in step.after}) == 3 for step in steps)
    assert all(step.leader in step.after for step in steps)
    assert forecast.least_bytes <= forecast.moved_bytes <= 1.1 * forecast.least_bytes
    assert max(shares(forecast, "primaries")) - min(shares(forecast, "primaries")) <= 1
    if not zones:
        assert max(shares(forecast, "bytes")) <= 1.1 * forecast.total_bytes / len(cluster)
    assert design(after(before, steps), Goal())[0] == []


def test_copies_that_share_a_zone_are_parted():
    cluster = nodes(4, zones=3)
    before = model_of([cluster[i] for i in (0, 1, 3)], cluster, partitions=6)
    steps, _ = design(before, Goal())
    assert [move.target for move in moves(steps)] == ["n002"] * 6
    assert {move.source for move in moves(steps)} == {"n000", "n003"}


def test_many_small_tables_are_spread_too():
    ((table, (partition,)),) = model_of(nodes(3), nodes(3), partitions=1).tables
    tables = [
        (structs.replace(table, id=i, layout=i), [structs.replace(partition, id=i, layout=i)])
        for i in range(20)
    ]
    _, forecast = design(ClusterModel(nodes=nodes(4), tables=tables), Goal())
    assert (shares(forecast, "replicas"), shares(forecast, "primaries")) == ([15] * 4, [5] * 4)


def test_by_load_parts_busy_partitions_that_are_even_by_size():
    before = model_of(nodes(4), nodes(4), partitions=16, copies=1)
    busy = [p.id for p in before.tables[0][1] if p.primary == "n000"]
    before = replace(before, usage=before.usage | dict.fromkeys(busy, Usage(1_000_000, 500, 500)))
    assert design(before, Goal())[0] == []
    assert shares(design(before, Goal(by="load"))[1], "load") == [1000] * 4


def test_a_full_disk_gets_nothing_and_a_low_one_is_relieved():
    before = model_of(nodes(4), nodes(5), lambda: Usage(GB), partitions=16)
    disks = {"n004": DiskSpace(100 * GB, 0, GB), "n000": DiskSpace(100 * GB, 12 * GB, 2 * GB)}
    steps, _ = design(replace(before, disks=disks), Goal())
    assert {move.source for move in moves(steps)} == {"n000"}
    assert "n004" not in {move.target for move in moves(steps)}


def test_a_drain_is_refused_without_the_nodes_or_the_room():
    with pytest.raises(InvalidRequest, match="needs 3 nodes for its copies, and there would be 2"):
        design(model_of(nodes(3), nodes(3), partitions=4), Goal(drain=("n000",)))
    before = replace(
        model_of(nodes(3), nodes(4), partitions=4), disks={"n003": DiskSpace(GB, 0, 1)}
    )
    with pytest.raises(InvalidRequest, match="no node has room"):
        design(before, Goal(drain=("n000",)))


def test_a_node_that_is_down_keeps_its_copies_until_it_is_long_dead():
    cluster = nodes(4)
    before = model_of(
        cluster, [structs.replace(cluster[0], state="down"), *cluster[1:]], partitions=8
    )
    assert design(before, Goal())[0] == []
    steps, _ = design(replace(before, long_dead=frozenset({"n000"})), Goal())
    assert [move.source for move in moves(steps)] == ["n000"] * 6


@pytest.mark.parametrize("other", ["up", "down"])
@pytest.mark.parametrize("wiped", [0, 1])
def test_a_lost_copy_is_replaced_before_a_sound_one_is_moved(wiped, other):
    cluster = nodes(4)
    cluster[1 - wiped] = structs.replace(cluster[1 - wiped], state=other)
    cluster[wiped] = structs.replace(cluster[wiped], state="retired")
    before = model_of(nodes(2), cluster, partitions=2, copies=2)
    steps, _ = design(before, Goal(drain=(cluster[1 - wiped].id,)))
    assert [step.moves[0].source for step in steps] == [cluster[wiped].id] * 2


def test_a_proportional_table_follows_the_number_of_nodes():
    steps, forecast = design(model_of(nodes(3), nodes(4), partitions_per_node=8), Goal())
    assert (forecast.splits, sum(shares(forecast, "primaries"))) == (8, 32)
    assert all("n003" in step.after for step in steps if step.split)
    _, forecast = design(model_of(nodes(4), nodes(4), partitions_per_node=8), Goal(drain=("n000",)))
    assert (forecast.merges, shares(forecast, "replicas")) == (8, [0, 24, 24, 24])
