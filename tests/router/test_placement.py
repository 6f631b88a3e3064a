from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from shardkv_router.controller.partitions.placement import place
from tests.router.rig import Rig, node


def spread(nodes, ids):
    counts = Counter(dict.fromkeys((n.id for n in nodes), 0))
    counts.update(ids)
    return max(counts.values()) - min(counts.values())


@given(st.integers(1, 100), st.integers(1, 5), st.integers(0, 8))
def test_replicas_and_primaries_are_even(count, copies, spare):
    nodes = [node(f"n{i}") for i in range(copies + spare)]
    groups = place(count, copies, nodes, [])
    assert [len(set(group)) for group in groups] == [copies] * count
    assert spread(nodes, (id for group in groups for id in group)) <= 1
    assert spread(nodes, (group[0] for group in groups)) <= 1


@given(st.integers(1, 100), st.integers(1, 5), st.lists(st.sampled_from("wxyz"), min_size=5))
def test_copies_use_as_many_zones_as_they_can(count, copies, zones):
    nodes = {f"n{i}": node(f"n{i}", zone=zone) for i, zone in enumerate(zones)}
    groups = place(count, copies, list(nodes.values()), [])
    for group in groups:
        assert len(set(group)) == copies
        assert len({nodes[id].zone for id in group}) == min(copies, len(set(zones)))
    for zone in zones:
        peers = [n for n in nodes.values() if n.zone == zone]
        assert spread(peers, (id for g in groups for id in g if nodes[id].zone == zone)) <= 1


@given(st.integers(1, 100), st.integers(3, 5), st.integers(1, 4))
def test_equal_zones_stay_even(count, zones, size):
    nodes = [node(f"n{i}", zone=f"z{i // size}") for i in range(zones * size)]
    groups = place(count, 3, nodes, [])
    assert spread(nodes, (id for group in groups for id in group)) <= 1
    assert spread(nodes, (group[0] for group in groups)) <= 1


def test_many_small_tables_are_even_over_the_cluster():
    rig = Rig("abcde")
    for number in range(20):
        rig.create(f"t{number}", partitions=1 + number % 3)
    nodes, partitions = rig.map.nodes.values(), rig.map.partitions.values()
    assert spread(nodes, (id for p in partitions for id in p.replicas)) <= 1
    assert spread(nodes, (p.primary for p in partitions)) <= 1
