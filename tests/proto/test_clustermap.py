import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardkv_proto.cluster.clustermap import ClusterMap, Layout
from shardkv_proto.encoding.keys import END
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import NotFound, UnknownFormat
from shardkv_proto.records import (
    Cluster,
    Node,
    Parent,
    Partition,
    Partitioning,
    Router,
    Table,
    decode_record,
    encode_record,
    is_map_key,
    key_of,
)

ROUTERS = (
    Router(address="r:1", peer_address="r:2", version="1"),
    Router(address="s:1", peer_address="s:2", version="1", controller=True),
)
CLUSTER = Cluster(id="c", metadata="test", default_replicas=3, routers=ROUTERS)
LAYOUTS = (1, 2, 3)


def node(id, state="up"):
    return Node(
        id=id, name="n", zone="", address="n:1", peer_address="n:2", version="1", state=state
    )


def table(id, name, layout, replicas=1):
    schema, policy = Schema.parse(range="k:bytes:desc"), Partitioning(policy="fixed")
    return Table(
        id=id, name=name, schema=schema, replicas=replicas, partitioning=policy, layout=layout
    )


def partition(id, layout, **fields):
    holders = {"primary": "a", "copies": 1, "replicas": ("a",), "in_sync": ("a",)}
    return Partition(id=id, layout=layout, **({"version": 1, "epoch": 1} | holders | fields))


def partitions(layout, cuts, epoch=1):
    """Ids fall as positions rise, so that their order is no help."""
    return [
        partition(100 * layout - number, layout, start=start, end=end, epoch=epoch)
        for number, (start, end) in enumerate(pairwise([b"", *sorted(cuts), END]))
    ]


def encoded(*records):
    return {key_of(record): encode_record(record) for record in records}


positions = st.sampled_from([b"\0", b"a", b"a\0", b"b", b"\xff"])
cuts = st.sets(positions)


@st.composite
def clusters(draw):
    """Few ids and names, so that one state reuses another's. Some partitions have no table."""
    records = [CLUSTER] if draw(st.booleans()) else []
    states = draw(st.dictionaries(st.sampled_from("ab"), st.sampled_from(["up", "down"])))
    records += [node(id, state) for id, state in states.items()]
    names, ids = draw(st.permutations("xyz")), draw(st.permutations([7, 8, 9]))
    for layout, name, id in zip(LAYOUTS, names, ids, strict=True):
        if draw(st.booleans()):
            records += partitions(layout, draw(cuts), epoch=draw(st.integers(1, 2)))
            if draw(st.booleans()):
                records.append(table(id, name, layout, replicas=draw(st.integers(1, 2))))
    return encoded(*records)


def everything_in(map):
    layouts = [(found.table, found.partitions) for id in LAYOUTS if (found := map.layout(id))]
    owners = {id: map.table_of(partition) for id, partition in map.partitions.items()}
    records = map.cluster, map.nodes, map.tables, map.partitions
    return map.revision, map.encoded, records, layouts, owners, map.controller


@given(st.lists(clusters(), min_size=2, max_size=4))
def test_applying_changes_equals_a_rebuild(states):
    followed = ClusterMap()
    for revision, whole in enumerate(states, 1):
        followed.apply(revision, followed.changes_to(whole))
        rebuilt = ClusterMap()
        rebuilt.apply(revision, whole)
        assert everything_in(followed) == everything_in(rebuilt)
        assert followed.encoded == whole
        assert followed.changes_to(whole) == {}


@given(cuts, positions, positions)
def test_a_layout_finds_the_partitions_that_a_search_of_all_would(cuts, start, end):
    parts = partitions(1, cuts)
    layout = Layout(table(1, "t", 1), parts[::-1])
    assert [layout.at(start)] == [p for p in parts if p.start <= start < p.end]
    assert [layout.before(end)] == [p for p in parts if p.start < end <= p.end]
    assert layout.overlapping(start, end) == [
        p for p in parts if max(p.start, start) < min(p.end, end)
    ]
    assert layout.overlapping(b"", END) == parts


def test_apply_reports_old_and_new_records():
    map = ClusterMap()
    map.apply(1, encoded(CLUSTER, node("a"), node("b")))
    changes = encoded(node("a", "down")) | {"node-b": b"", "node-unknown": b""}
    assert map.apply(2, changes) == [node("a"), node("b"), node("a", "down")]
    assert map.nodes == {"a": node("a", "down")}
    assert map.controller == ROUTERS[1]


def test_an_unknown_table_suggests_the_nearest():
    map = ClusterMap()
    map.apply(1, encoded(table(1, "flights", 1), *partitions(1, [])))
    with pytest.raises(NotFound, match=r"no table 'flihgts'; did you mean 'flights'\?"):
        map.table("flihgts")
    with pytest.raises(NotFound, match=r"no table 'zoo'$"):
        map.table("zoo")


@pytest.mark.parametrize(
    ("key", "record"),
    [
        ("cluster", CLUSTER),
        ("node-a-b", node("a-b", "retired")),
        ("table-1", table(1, "größe", 2)),
        ("partition-3", partition(3, 2, start=b"\0\xff", sealed=True, copy_rates={"b": 0})),
        ("partition-4", partition(4, 2, parents=(Parent(id=3, index=2**60 + 1, epoch=2),))),
    ],
)
def test_records_come_back_from_their_key_and_bytes(key, record):
    assert key_of(record) == key
    assert is_map_key(key)
    assert decode_record(key, encode_record(record)) == record


def test_the_json_of_a_record():
    assert json.loads(encode_record(partition(3, 2, start=b"\0\xff"))) == {
        "format": 2,
        "record": {"id": 3, "layout": 2, "start": "AP8=", "version": 1, "epoch": 1}
        | {"primary": "a", "copies": 1, "replicas": ["a"], "in_sync": ["a"]},
    }


def test_an_unknown_format_is_refused_by_name_and_changes_nothing():
    map = ClusterMap()
    map.apply(1, encoded(node("a")))
    changes = {"node-a": b"", "table-5": b'{"format": 3, "record": ["of", "a", "new", "shape"]}'}
    with pytest.raises(UnknownFormat, match=r"'table-5' has format version 3, .* reads version 2"):
        map.apply(2, changes)
    assert (map.revision, map.nodes) == (1, {"a": node("a")})
