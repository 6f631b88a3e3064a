"""Copies spread over zones and then hosts: when they are placed, in plans, and once crowded."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from shardkv_deploy.testing import temporary_cluster
from shardkv_proto import admin
from shardkv_proto.encoding.indexes import Index, parse_index_columns
from shardkv_proto.encoding.schema import Schema
from shardkv_router.controller import Settings
from shardkv_router.controller.members.topology import Topology
from shardkv_router.controller.partitions.placement import place
from shardkv_router.controller.planner import Goal, Usage, design
from tests.cli.running import Shell
from tests.rebalancing.layouts import after, model_of, on_hosts
from tests.rebalancing.scripted import Cluster
from tests.router.rig import node
from tests.waiting import wait_until

SHAPES = [(3, 3, 3), (4, 1, 1), (3, 3), (5, 1), (6,), (3, 2, 2, 1), (2, 2, 2, 2), (8, 4, 2)]
NINE = [n.id for n in on_hosts(3, 3, 3)]
CROWDED = "copies share a host or zone"


def hosts_of(groups):
    return {len({id[0] for id in group}) for group in groups}


def placed(found):
    return [partition.replicas for partition in found.tables[0][1]]


def gap(counts):
    return max(counts) - min(counts)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("copies", [1, 2, 3, 5])
@pytest.mark.parametrize("partitions", [1, 7, 48])
def test_a_new_table_uses_every_host_that_it_can_and_needs_no_plan(shape, copies, partitions):
    nodes = on_hosts(*shape)
    made = model_of(nodes, nodes, copies=copies, partitions=partitions)
    assert hosts_of(placed(made)) == {min(copies, len(shape))}
    held = Counter(id for group in placed(made) for id in group)
    for host in {n.host for n in nodes}:
        assert gap([held[n.id] for n in nodes if n.host == host]) <= 1
    if len(set(shape)) == 1:
        assert gap([held[n.id] for n in nodes]) <= 1
    assert not [step for step in design(made, Goal())[0] if step.moves]


def test_zones_come_before_hosts():
    nodes = [replace(n, zone="x" if n.host < "d" else n.id) for n in on_hosts(1, 1, 1, 2)]
    assert all({"d0", "d1"} < set(group) for group in place(12, 3, nodes, []))


def test_hosts_are_used_within_a_zone():
    nodes = [replace(n, zone="x" if n.host < "c" else "y") for n in on_hosts(2, 2, 2, 2)]
    assert hosts_of(place(12, 3, nodes, [])) == {3}


def test_a_node_without_a_zone_is_in_that_of_its_host():
    nodes = [replace(n, zone="" if n.id == "a1" else "x") for n in on_hosts(2, 1)]
    assert hosts_of(place(6, 2, nodes, [])) == {2}


@pytest.mark.parametrize("seed", range(40))
def test_with_any_zones_and_hosts_nothing_new_or_planned_is_crowded(seed):
    random = Random(seed)
    zones = random.choice([[""], ["x", "y", "z"], ["", "x", "y"]])
    nodes = [
        node(f"n{i}", zone=random.choice(zones), host=random.choice("abcd"))
        for i in range(random.randint(5, 9))
    ]
    topology, copies = Topology(nodes, [n.id for n in nodes]), random.choice([2, 3, 3, 5])
    assert not any(map(topology.is_crowded, place(30, copies, nodes, [])))
    unaware = [replace(n, zone="", host="") for n in nodes]
    before = model_of(unaware, nodes, copies=copies, partitions=30)
    assert not any(map(topology.is_crowded, placed(after(before, design(before, Goal())[0]))))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_table_placed_without_hosts_is_spread_by_one_plan(shape):
    nodes, random = on_hosts(*shape), Random(1)
    unaware = [replace(n, host="") for n in nodes]
    before = model_of(
        unaware, nodes, lambda: Usage(random.randint(10**6, 2 * 10**6)), partitions=90
    )
    steps, forecast = design(before, Goal())
    spread = after(before, steps)
    assert forecast.moved_bytes <= 1.5 * forecast.least_bytes
    assert hosts_of(placed(spread)) == {min(3, len(shape))}
    for host in {n.host for n in nodes}:
        sizes = [n.after.bytes for n in forecast.nodes if n.host == host]
        assert max(sizes) <= 1.25 * min(sizes)
    assert not [step for step in design(spread, Goal())[0] if step.moves]


@pytest.mark.parametrize(
    ("old", "copies", "goal", "hosts"),
    [
        ((3, 3, 2), 3, Goal(), 3),
        ((3, 3, 3), 3, Goal(by="load"), 3),
        ((3, 3, 3), 3, Goal(drain=("a0", "b1")), 3),
        ((3, 3, 3), 3, Goal(drain=("c0", "c1", "c2")), 2),
        ((3, 3, 3), 1, Goal(alter=(1, 3)), 3),
        ((3, 3, 3), 5, Goal(alter=(1, 3)), 3),
    ],
)
def test_every_kind_of_plan_keeps_copies_apart(old, copies, goal, hosts):
    random = Random(1)

    def usage():
        return Usage(10**6, writes=random.lognormvariate(5, 2))

    before = model_of(on_hosts(*old), on_hosts(3, 3, 3), usage, copies, partitions=36)
    steps, _ = design(before, goal)
    assert any(step.moves for step in steps)
    assert hosts_of(placed(after(before, steps))) == {hosts}


def test_merges_and_splits_keep_copies_apart():
    nodes = on_hosts(3, 3, 3)
    for before, goal in (
        (model_of(nodes, nodes, partitions_per_node=4), Goal(drain=("a0",))),
        (model_of(nodes[1:], nodes, partitions_per_node=4), Goal()),
        (model_of([replace(n, host="") for n in nodes], nodes), Goal(merge=2)),
    ):
        steps, forecast = design(before, goal)
        assert forecast.merges or forecast.splits
        assert hosts_of(step.after for step in steps) == {3}


class Machines(Cluster):
    """Its first table is made before any node has named its host."""

    def __init__(self, ids=NINE):
        super().__init__(ids, partitions=18)
        self.boot(*ids)
        self.poll()

    def boot(self, *ids, boot=1):
        for id in ids:
            self.attach(id, host=f"{id[0]}-{boot}")

    def warnings(self):
        self.poll()
        return [p.cause for p in self.status().problems if "share a host" in p.cause]

    def groups(self, name="t"):
        return [partition.replicas for partition in self.partitions(name)]

    def run_plan(self, id):
        self.execute(admin.SteerPlan(id, "approve"))
        self.serve()
        self.poll()


def test_a_crowded_cluster_is_warned_of_and_cured():
    cluster = Machines()
    status = cluster.status()
    assert status.healthy
    assert [(p.cause, p.advice) for p in status.problems] == [
        (
            "18 partitions have copies that share a host or zone, and could be spread out",
            "`shardkv rebalance approve 1` spreads them",
        )
    ]
    cluster.run_plan(1)
    assert hosts_of(cluster.groups()) == {3}
    assert (cluster.warnings(), cluster.plans()) == ([], [("done", CROWDED)])


@pytest.mark.parametrize("takeover", [False, True])
@pytest.mark.parametrize(
    ("ids", "is_crowded"),
    [(NINE, True), (["a0", "a1", "a2", "a3"], False), (["a0", "a1", "a2", "b0"], False)],
)
def test_a_reboot_changes_neither_the_warning_nor_the_proposals(ids, is_crowded, takeover):
    cluster = Machines(ids)
    if not is_crowded and cluster.plans():
        cluster.run_plan(1)
    before = cluster.warnings(), cluster.plans()
    assert bool(before[0]) == is_crowded
    rebooted = [id for id in ids if id[0] == "a"]
    if takeover:
        cluster.elect()
        cluster.boot(*(id for id in ids if id not in rebooted))
    else:
        for id in rebooted:
            cluster.close(id)
    for id in rebooted:
        assert (cluster.warnings(), cluster.plans()) == before
        cluster.boot(id, boot=2)
        cluster.run(2)
    assert (cluster.warnings(), cluster.plans()) == before


def test_an_emptied_node_that_returns_first_from_a_reboot_raises_no_warning():
    cluster = Machines(["a0", "a1", "a2", "a3"])
    for id in list(cluster.streams):
        cluster.close(id)
    cluster.attach("fresh", name="a3", host="a-2")
    assert cluster.warnings() == []


def test_no_warning_comes_before_every_node_of_one_machine_has_named_its_host():
    cluster = Cluster(["a0", "a1", "a2", "a3"])
    cluster.elect()
    for id in cluster.map.nodes:
        cluster.attach(id, host="a")
        cluster.poll()
        assert cluster.execute(admin.GetOutlook()).crowded_partitions == 0


def test_a_plan_made_during_a_reboot_knows_the_host_by_its_nodes():
    cluster = Machines()
    cluster.run_plan(1)
    cluster.close("a1")
    cluster.close("a2")
    cluster.boot("a0", boot=2)
    plan = cluster.plan(drain=("b0",))
    assert {move.target for move in plan.moves} == {"b1", "b2"}


def test_a_table_made_while_a_host_is_away_is_spread_once_all_its_nodes_are_back():
    cluster = Machines()
    cluster.run_plan(1)
    for id in ("c0", "c1", "c2"):
        cluster.close(id)
    cluster.create("u", token="u")
    for id in ("c0", "c1", "c2"):
        cluster.poll()
        assert len(cluster.plans()) == 1
        cluster.boot(id, boot=2)
    cluster.poll()
    assert cluster.plans()[1:] == [("proposed", CROWDED)]


def test_a_dead_nodes_copies_stay_on_its_host():
    cluster = Machines()
    cluster.run_plan(1)
    cluster.close("a0")
    cluster.poll(after_s=Settings().dead_after_s + 1)
    assert {move.target for move in cluster.execute(admin.GetPlan(2)).moves} == {"a1", "a2"}


def test_hosts_of_unequal_size_are_not_taken_for_uneven_growth():
    cluster = Machines([n.id for n in on_hosts(4, 1, 1)])
    cluster.run_plan(1)
    cluster.execute(admin.DropTable(cluster.map.table("t").id))
    cluster.create(partitions=200, token="again")
    cluster.usage = lambda p: {"bytes": 115 * 10**5 if "a0" in p.replicas else 10**7}
    cluster.poll()
    assert len(cluster.plans()) == 1
    cluster.usage = lambda p: {"bytes": 2 * 10**7 if "a0" in p.replicas else 10**7}
    cluster.poll(after_s=31)
    assert cluster.plans()[1:] == [("proposed", "growth has left the nodes uneven")]


def test_indexes_new_keys_and_recovered_partitions_are_spread():
    cluster = Machines()
    lost = cluster.partitions()[0]
    assert hosts_of([lost.replicas]) == {1}
    cluster.execute(admin.UnsafeRecover(lost.id, lost.primary, lost.in_sync, 0))
    assert hosts_of(cluster.groups()[:1]) == {3}
    cluster.create("u", token="u")
    key = Schema.parse(hash="other:str")
    rekey = cluster.execute(admin.RekeyTable("u", key, token="rekey"))
    cluster.steer(rekey, "approve")
    index = Index(name="i", columns=parse_index_columns("other:str"), scope="global", token="i")
    cluster.execute(admin.CreateIndex(cluster.map.table("t").id, index))
    hidden = [name for name, table in cluster.map.tables.items() if table.index_of]
    assert [hosts_of(cluster.groups(name)) for name in hidden] == [{3}, {3}]


def test_real_nodes_report_their_hosts_and_status_shows_them():
    def arguments(name, address):
        host = {"node1": "east", "node2": "east", "node3": "west"}.get(name)
        return ["--host-id", host] if host else []

    with temporary_cluster(arguments=arguments) as cluster, cluster.connect() as db:
        table = db.create_table("t", hash="k:int", replicas=2)
        assert all("node3" in partition.replicas for partition in table.partitions())
        shown = Shell(SHARDKV_CLUSTER=cluster.address).run("status").stdout
        assert [shown.count(word) for word in ("east", "west", "share a host")] == [2, 1, 0]
        db.drop_table("t")
        cluster.kill("node1", "node2", "node3")
        wait_until(lambda: db.status().verdict.startswith("Unavailable: no node is up"))
