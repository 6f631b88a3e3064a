"""Made-up traffic, through the nodes' sampler and the search for hot spots."""

import subprocess
from random import Random

import pytest
from msgspec.structs import replace

from shardkv_proto.admin import CreateTable
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.salts import Salt
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.shell import command_line
from shardkv_proto.records import Node, encode_record, key_of
from shardkv_proto.reports.heat import Bulk
from shardkv_router.controller.catalog.tables import design
from shardkv_router.monitoring.hotspots import find_hot_spots, worth_weighing
from shardkv_server.core.partition.traffic import Traffic

HASH = Schema.parse(hash="id:int")
COMPOUND = Schema.parse(hash="tenant:str", sort="n:int")
RANGE = Schema.parse(range="n:int")


class Rig:
    def __init__(self, schema, split_at=(), seed=0, nodes=3, copies=3):
        nodes = [Node(f"n{n}", f"n{n}", "", "", "", "") for n in range(nodes)]
        points = tuple(schema.prefix([point]) for point in split_at)
        made = design(
            CreateTable("t", schema, "-", split_at=points), ClusterMap(), nodes, copies, 1
        )
        self.map = ClusterMap()
        records = [*nodes, made.table, *made.partitions]
        self.map.apply(1, {key_of(record): encode_record(record) for record in records})
        self.schema, self.layout = schema, self.map.layout(1)
        self.random, self.now = Random(seed), 0.0
        self.traffic = {node.id: Traffic(Random(seed)) for node in nodes}

    def run(self, operation, key, seconds=4, per_s=1000, batch=1, any_copy=False):
        for start in range(0, seconds * per_s, batch):
            self.now += batch / per_s
            positions = [self.schema.position(key(n)) for n in range(start, start + batch)]
            described = [(position, operation) for position in positions]
            for partition, slots in self.layout.group(positions):
                node = self.random.choice(partition.replicas) if any_copy else partition.primary
                traffic = self.traffic[node]
                if traffic.count(self.now, 1, len(slots)):
                    traffic.draw(self.now, 1, slots, described.__getitem__)
        return self

    def spots(self, sizes=None, bulks=None):
        touches = {node: traffic.touches(self.now) for node, traffic in self.traffic.items()}
        return find_hot_spots(self.map, touches, sizes or {}, bulks or {}).spots

    def any(self, count=10**6):
        return self.random.randrange(count)


@pytest.mark.parametrize("batch", [1, 500])
@pytest.mark.parametrize("keys", [12, 100, 10**6])
def test_even_traffic_gives_no_alarm(keys, batch):
    rig = Rig(RANGE, [keys // 3, 2 * keys // 3])
    rig.run("write", lambda n: [rig.any(keys)], batch=batch)
    assert rig.run("get", lambda n: [rig.any(keys)], batch=batch).spots() == []


def test_even_tenants_and_a_lone_partition_give_no_alarm():
    rig = Rig(COMPOUND)
    assert rig.run("write", lambda n: [f"t{rig.any(200)}", n]).spots() == []
    rig = Rig(RANGE)
    assert rig.run("write", lambda n: [rig.any()]).spots() == []


def test_idle_and_past_traffic_give_no_alarm():
    assert Rig(HASH).spots() == []
    assert Rig(HASH).run("get", lambda n: [1], seconds=30, per_s=2).spots() == []
    rig = Rig(HASH).run("get", lambda n: [1])
    assert rig.spots()
    assert rig.run("get", lambda n: [rig.any()], seconds=15).spots() == []


@pytest.mark.parametrize(
    ("operation", "kind", "command"),
    [
        ("get", "read row", "shardkv get t 7 --stale"),
        ("stale get", "read row", ""),
        ("write", "written row", "shardkv rebalance plan --by load"),
        (
            "add",
            "written row",
            "shardkv table create t_counts --counters id:int "
            "&& shardkv salt t_counts 7 --buckets 8",
        ),
    ],
)
def test_a_hot_row(operation, kind, command):
    rig = Rig(HASH)
    (spot,) = rig.run(operation, lambda n: [7 if n % 2 else rig.any()], batch=50).spots()
    assert (spot.kind, spot.key, spot.command) == (kind, [7], command)
    assert spot.share == pytest.approx(0.5, abs=0.07)
    assert spot.advice.endswith(command)


@pytest.mark.parametrize(
    ("operation", "command"),
    [("write", "shardkv salt t 'a b' --buckets 8"), ("scan", "shardkv scan t 'a b' --stale")],
)
def test_a_hot_hash_key(operation, command):
    rig = Rig(COMPOUND)
    (spot,) = rig.run(operation, lambda n: ["a b" if n % 5 < 2 else f"t{rig.any(99)}", n]).spots()
    assert (spot.kind, spot.key, spot.command) == ("hash key", ["a b"], command)
    assert spot.share == pytest.approx(0.4, abs=0.07)


@pytest.mark.parametrize(("nodes", "copies"), [(4, 4), (4, 3), (3, 3)])
@pytest.mark.parametrize(("schema", "key"), [(HASH, [7]), (COMPOUND, ["a", 7])])
def test_stale_reads_that_are_spread_over_the_nodes_clear_the_spot(nodes, copies, schema, key):
    rig = Rig(schema, nodes=nodes, copies=copies)
    assert rig.run("get", lambda n: key).spots()
    assert rig.run("stale get", lambda n: key, seconds=12, any_copy=True).spots() == []


def test_stale_reads_on_few_of_the_nodes_give_each_its_share():
    rig = Rig(HASH, nodes=8)
    (spot,) = rig.run("stale get", lambda n: [7], any_copy=True).spots()
    copies = rig.layout.at(HASH.position([7])).replicas
    assert spot.nodes == pytest.approx(dict.fromkeys(copies, 1 / 3), abs=0.07)
    assert spot.command == "shardkv table alter t --replicas 8"


def test_spots_of_like_share_keep_their_order():
    rig, keys = Rig(HASH), [9, 9, 9, 1, 2, 3]
    for _ in range(5):
        rig.run("get", lambda n: [rig.random.choice(keys) if n % 10 else rig.any()], seconds=2)
        assert [spot.key_text for spot in rig.spots()] == ["9", "1", "2", "3"]


def test_a_counter_is_striped_where_it_is():
    rig = Rig(HASH)
    counters = replace(rig.layout.table, counters=True)
    rig.map.apply(2, {key_of(counters): encode_record(counters)})
    (spot,) = rig.run("add", lambda n: [7]).spots()
    assert spot.command == "shardkv salt t 7 --buckets 8"


@pytest.mark.parametrize(
    ("buckets", "command"),
    [(40, "shardkv salt t a --buckets 64"), (64, "shardkv rebalance plan --by load")],
)
def test_a_salted_key_gets_more_buckets_only_if_it_can(buckets, command):
    rig = Rig(COMPOUND)
    salt = Salt(COMPOUND.prefix(["a"]), tuple(n.to_bytes(8) for n in range(buckets)))
    salted = replace(rig.layout.table, salts=(salt,))
    rig.map.apply(2, {key_of(salted): encode_record(salted)})
    (spot,) = rig.run("write", lambda n: ["a", n]).spots()
    assert spot.command == command


def test_a_hot_row_is_not_blamed_on_its_hash_key():
    (spot,) = Rig(COMPOUND).run("write", lambda n: ["a", 1]).spots()
    assert (spot.kind, spot.key) == ("written row", ["a", 1])


def test_a_hash_key_with_too_much_data():
    rig = Rig(COMPOUND)
    position = COMPOUND.position(["whale", 1])
    whale = rig.layout.at(position)
    even = {partition.id: 10**6 for partition in rig.layout.partitions}
    assert worth_weighing(rig.map, even) == []
    sizes = even | {whale.id: 9 * 10**6}
    assert worth_weighing(rig.map, sizes) == [whale]
    assert rig.spots(sizes, {whale.id: Bulk(position, 10**5)}) == []
    (spot,) = rig.spots(sizes, {whale.id: Bulk(position, 8 * 10**6)})
    assert (spot.key, spot.of, spot.share) == (["whale"], "bytes", 0.4)


@pytest.mark.parametrize(
    ("columns", "key", "cure"),
    [
        ("n:int", lambda n: [n], "--hash n:int"),
        ("n:int:desc", lambda n: [n], "--hash n:int"),
        ("n:int,s:int", lambda n: [n // 50, n % 50], "--hash s:int --sort n:int"),
    ],
)
def test_a_rising_key(columns, key, cure):
    (spot,) = Rig(Schema.parse(range=columns), [-9, -5]).run("write", key).spots()
    assert (spot.kind, spot.command) == ("rising key", f"shardkv table rekey t {cure}")
    assert ("in front" in spot.advice) == ("--sort" in cure)


def test_a_prefix_cures_a_rising_key():
    rig = Rig(Schema.parse(range="s:int,n:int"), [10, 20])
    assert rig.run("write", lambda n: [n % 30, n]).spots() == []


def test_an_overloaded_node():
    rig = Rig(HASH)
    keys = [n for n in range(3000) if rig.layout.at(HASH.position([n])).primary == "n1"]
    (spot,) = rig.run("get", lambda n: [rig.random.choice(keys) if n % 4 else rig.any()]).spots()
    assert (spot.kind, spot.node, spot.key) == ("node", "n1", [])
    assert spot.command == "shardkv rebalance plan --by load"


@pytest.mark.parametrize("key", ["it's $(false) `a`; *", "a\n\x1b[2Jé", "", "--buckets"])
def test_a_shell_reads_any_key_as_text(key):
    line = command_line("get", "t", key=[key], options=["--stale"])
    script = f"shardkv() {{ printf '%s\\0' \"$@\"; }}; {line}"
    words = subprocess.check_output(["bash", "-c", script], text=True).split("\0")[2:-1]
    assert words == (["--stale", "--", key] if key.startswith("-") else [key, "--stale"])


def test_a_command_does_not_take_a_name_for_an_option():
    line = command_line("salt", "--yes", key=["a"], options=["--buckets", 2])
    assert line == "shardkv salt --buckets 2 -- --yes a"
    assert line.isprintable()
