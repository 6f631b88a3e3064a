"""The list-append checker, against brute force and against anomalies whose names are known."""

import re
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count
from random import Random

import pytest

from shardkv_deploy.chaos.serializability import Append, Read, Transaction, find_anomaly


def txn(text, outcome="committed", start=0, end=9):
    """`x+1` appends 1 to x, and `x=12` reads [1, 2] there."""
    steps = [
        Append(key, int(digits)) if sign == "+" else Read(key, tuple(map(int, digits)))
        for key, sign, digits in re.findall(r"(\w)([+=])(\d*)", text)
    ]
    return Transaction(steps, outcome, start, end)


def early(text, outcome="committed"):
    return txn(text, outcome, 0, 1)


def late(text, outcome="committed"):
    return txn(text, outcome, 2, 3)


@pytest.mark.parametrize(
    ("name", "history"),
    [
        ("G0", [txn("x+1 y+1"), txn("x+2 y+2"), txn("x=12 y=21")]),
        ("G0", [txn("x+1 x+3"), txn("x+2"), txn("x=123")]),
        ("G1a", [txn("x+1", "aborted"), txn("x=1")]),
        ("G1a", [txn("x+1", "aborted"), txn("x=1 y+1", "unknown"), txn("y=1")]),
        ("G1b", [txn("x+1 x+2"), txn("x=1")]),
        ("G1b", [txn("x+1 x+2"), txn("x=1"), txn("x=12")]),
        ("G1b", [txn("x+1 x+2"), txn("x+3"), txn("x=13")]),
        ("G1c", [txn("x+1 y=1"), txn("y+1 x=1")]),
        ("G-single", [txn("x+1 y+1"), txn("x=1 y=")]),  # Read skew.
        ("G-single", [txn("x+1 y+1", "unknown"), txn("x=1 y=")]),
        ("G-single", [txn("x= x+1"), txn("x= x+2"), txn("x=12")]),  # A lost update.
        ("G2-item", [txn("x= x+1"), txn("x= x+2")]),  # The same, with no later read.
        ("G2-item", [txn("x= y= x+1"), txn("x= y= y+1")]),  # Write skew.
        ("G2-item", [txn("x+1"), txn("y+1"), txn("x=1 y="), txn("x= y=1")]),  # A long fork.
        ("G0-realtime", [early("x+1"), late("x+2"), txn("x=21")]),
        ("G1c-realtime", [early("x=1"), late("x+1")]),
        ("G1c-realtime", [early("x=1"), late("x+1", "unknown")]),
        ("G-single-realtime", [early("x+1"), late("x=")]),  # A stale read, or a lost write.
        ("G-single-realtime", [early("x+1"), late("y+1"), txn("x= y=1")]),  # Causal reverse.
        ("G2-item-realtime", [early("x+1"), late("y="), txn("y+1 x=")]),
        ("internal", [txn("x+1 x=")]),
        ("internal", [txn("x=1 x+1")]),
        ("internal", [txn("x+1"), txn("x= x=1")]),
        ("duplicate", [txn("x+1"), txn("x=11")]),
        ("garbage", [txn("x=1")]),
        ("reordered", [txn("x+1 x+2"), txn("x=21")]),
        ("incompatible-order", [txn("x+1"), txn("x+2"), txn("x=1"), txn("x=2")]),
    ],
)
def test_a_planted_anomaly_is_named(name, history):
    assert find_anomaly(history).name == name


@pytest.mark.parametrize(
    "history",
    [
        [],
        [txn("x= x+1 x=1 x+2 x=12"), txn("x="), txn("x+3")],
        [early("x+1", "unknown"), late("x=")],
        [early("x+1", "unknown"), late("x="), txn("x=1", start=4)],
        [txn("x+1", end=2), late("x=")],
        [txn("x=7", "aborted"), txn("x=8 y+1", "unknown")],
    ],
)
def test_a_sound_history_passes(history):
    assert find_anomaly(history) is None


def test_the_report_shows_the_cycle_and_nothing_else():
    bystanders = [txn(f"z+{n}", start=1.1 + n / 10, end=1.15 + n / 10) for n in range(5)]
    anomaly = find_anomaly([replace(early("x+1"), client="a"), *bystanders, late("x=")])
    assert str(anomaly).splitlines() == [
        "G-single-realtime: each must come before the next in T1 -rw x-> T2 -realtime-> T1",
        "  T1 [2..3]  committed: read x = []",
        "  T2 [0..1] a committed: append 1 to x",
    ]


def test_an_element_must_be_unique_in_its_key():
    with pytest.raises(ValueError, match="append 1 to x"):
        find_anomaly([txn("x+1"), txn("x+1", "aborted")])


def run(steps, lists):
    """The steps with what they really read, and the lists afterwards."""
    lists, done = defaultdict(tuple, lists), []
    for step in steps:
        if isinstance(step, Append):
            lists[step.key] += (step.element,)
        done.append(step if isinstance(step, Append) else Read(step.key, lists[step.key]))
    return done, lists


def has_an_order(left, lists):
    due = [each for each in left if each.outcome == "committed"]
    for each in left:
        if each.outcome != "aborted" and not any(other.end < each.start for other in due):
            steps, after = run(each.steps, lists)
            if steps == each.steps and has_an_order([t for t in left if t is not each], after):
                return True
    return not due


def careless_history(random):
    """Of a store that now and then reads old lists, forgets a write or lies about an outcome."""
    history, states, elements = [], [{}], count(1)
    for moment in range(random.randint(2, 6)):
        steps = [
            Append(key, next(elements)) if random.random() < 0.5 else Read(key, ())
            for key in random.choices("xy", k=random.randint(1, 4))
        ]
        seen = {key: random.choice([*states, *states[-1:] * 6]).get(key, ()) for key in "xy"}
        steps = run(steps, seen)[0]
        outcome = random.choice(["committed"] * 4 + ["unknown", "aborted"])
        if random.random() < {"committed": 0.95, "unknown": 0.6, "aborted": 0.1}[outcome]:
            states.append(run(steps, states[-1])[1])
        if random.random() < 0.15 and (lists := states[-1]).get("x"):
            mixed = random.sample(lists["x"], len(lists["x"]))
            states.append(lists | {"x": random.choice([tuple(mixed), lists["x"][:-1]])})
        start = moment + random.randint(-3, 1)
        history.append(Transaction(steps, outcome, start, start + random.randint(0, 4)))
    random.shuffle(history)
    return history


def test_it_agrees_with_brute_force():
    random, names = Random(1), Counter()
    for _ in range(4_000):
        history = careless_history(random)
        anomaly = find_anomaly(history)
        assert (anomaly is None) == has_an_order(history, {}), "\n".join(map(str, history))
        names[anomaly and anomaly.name] += 1
    assert 1_000 < names[None] < 3_000
    assert {"G0", "G1a", "G1b", "G1c", "G-single", "G2-item", "G-single-realtime"} < names.keys()


def crowded_history(size):
    """Every read precedes every append, and ends before it begins. The last read is stale."""
    reads = [Transaction([Read("x", ())], "committed", n, n) for n in range(size)]
    appends = [Transaction([Append("x", n)], "committed", size + n, size + n) for n in range(size)]
    return [*reads, *appends, Transaction([Read("x", ())], "committed", 2 * size, 2 * size)]


def test_the_work_grows_in_step_with_the_history():
    def calls(size):
        history, events = crowded_history(size), count()
        sys.setprofile(lambda *event: next(events))
        try:
            anomaly = find_anomaly(history)
        finally:
            sys.setprofile(None)
        assert (anomaly.name, len(anomaly.transactions)) == ("G-single-realtime", 2)
        return next(events)

    assert calls(1_000) < 11 * calls(100)
