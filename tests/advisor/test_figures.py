"""Whatever the sample and the sizes, the figures agree with each other and can be true."""

import re
from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkv_cli.advisor.report import render
from shardkv_cli.advisor.study import COPIES, NODE_BYTES, NODE_RATE_PER_S
from shardkv_proto.limits import PARTITIONS_MAX
from tests.advisor import cases
from tests.advisor.test_advice import ask

PATTERNS = [
    "scan group:at",
    "scan group:at:asc=9",
    "scan group:score:desc",
    "scan at:desc",
    "scan score:desc",
    "lookup id",
    "lookup group",
    "filter group,score",
    "filter score",
    "together group",
]


@st.composite
def samples(draw):
    count, groups = draw(st.sampled_from([1, 2, 30, 400])), draw(st.sampled_from([1, 3, 40, 9999]))
    heavy, random = draw(st.sampled_from([0, 0.3, 0.9])), Random(draw(st.integers(0, 9)))
    return [
        {
            "id": random.getrandbits(60),
            "group": 0 if random.random() < heavy else random.randrange(groups),
            "at": cases.moment(n // 2),
            "score": random.randrange(300),
        }
        for n in range(count)
    ]


@settings(max_examples=40, deadline=None)
@given(
    rows=samples(),
    patterns=st.lists(st.sampled_from(PATTERNS), max_size=3, unique=True),
    nodes=st.sampled_from([None, 1, 2, 3, 10]),
    size=st.sampled_from([None, 1, 999_999, 10**9, 3 * 10**11, 2 * 10**12]),
    rate=st.sampled_from([None, 1, 60_000]),
    changing=st.sampled_from([None, ("score",), ("group", "at")]),
)
def test_figures_can_be_true(rows, patterns, nodes, size, rate, changing):
    advice = ask(
        rows, *patterns, nodes=nodes, expected_bytes=size, rate_per_s=rate, changing=changing
    )
    size, chosen = max(size or 0, advice.size_bytes), advice.recommendation
    if not nodes and chosen.shard:
        assert advice.nodes * NODE_BYTES >= COPIES * size
        assert advice.nodes * NODE_RATE_PER_S >= (rate or 0)
    for each in advice.candidates:
        assert not set(changing or ()) & {*each.hash, *each.sort, *each.range}
        check_shares(each, advice.nodes)
        check_partitions(each, rows, size)
    assert advice.candidates[0].unique
    text = " ".join(f"{decision.choice} {decision.reason}" for decision in chosen.decisions)
    for figures in re.findall(r"([\d,]+) of (?:the )?([\d,]*\d)", text.replace("of about", "")):
        part, whole = (int(figure.replace(",", "")) for figure in figures)
        assert part < whole
    assert not re.search(r"\de[+-]\d|\bnan\b|--approve", render(advice))
    check_orders(advice, patterns)


def check_shares(candidate, nodes):
    for shares in (candidate.node_shares, *candidate.windows):
        assert (len(shares), sum(shares)) == (nodes, pytest.approx(1, abs=0.01))
    assert sum(candidate.partition_shares) == pytest.approx(1, abs=0.02)
    assert max(candidate.partition_shares) <= candidate.data_share + 0.001
    for share in (candidate.data_share, candidate.write_share):
        assert 1 / nodes - 0.001 <= share <= 1


def check_partitions(candidate, rows, size):
    plan = candidate.partitions
    assert len(candidate.partition_shares) == plan.initial <= plan.count <= PARTITIONS_MAX
    assert 1 <= plan.filled <= plan.count
    assert size / plan.filled <= plan.largest_bytes <= size
    assert all(1 <= reach.partitions <= plan.initial for reach in candidate.reach)
    if candidate.hash == ["group"] and candidate.sort:
        groups = Counter(row["group"] for row in rows)
        buckets = {salt.key[0]: salt.buckets for salt in candidate.salt}
        for group, count in groups.items():
            assert count == 1 or plan.largest_bytes >= size * count // len(rows) // buckets.get(
                group, 1
            )
        if min(groups.values()) > 1:
            fillable = sum(buckets.get(group, 1) for group in groups)
            assert plan.filled <= fillable
            assert plan.count <= max(fillable, plan.initial)


def check_orders(advice, patterns):
    """An order is stored as it was asked for, unless another scan asks for the opposite."""
    if not ("scan group:at:asc=9" in patterns and "scan at:desc" in patterns):
        assert not any(reach.reverse for reach in advice.candidates[0].reach)
    for reach in advice.candidates[0].reach:
        if reach.pattern.endswith("score:desc") and reach.index:
            (command,) = (c for c in advice.recommendation.commands if f" {reach.index} " in c)
            assert "score:int:desc" in command
