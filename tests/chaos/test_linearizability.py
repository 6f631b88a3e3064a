from dataclasses import replace
from itertools import combinations, permutations
from random import Random

import pytest

from shardkv_deploy.chaos.linearizability import Operation, Undecided, find_violation
from shardkv_deploy.chaos.row_model import (
    Add,
    Delete,
    Done,
    Found,
    Get,
    Missing,
    Put,
    Refused,
    RowModel,
)
from shardkv_proto.operations import ABSENT, UNCONDITIONAL

MODEL = RowModel()
LOST = None
TAKE = Add(-1, where=(">=", 1))


def one_by_one(*steps):
    return [
        Operation(call, result, 2 * i, None if result is LOST else 2 * i + 1)
        for i, (call, result) in enumerate(steps)
    ]


BAD = {
    "stale read": [(Put(1), Done(1)), (Put(2), Done(2)), (Get(), Found(1, 1))],
    "lost write": [(Put(1), Done(1)), (Get(), Missing())],
    "invented value": [(Get(), Found(1, 1))],
    "wrong version": [(Put(1), Done(1)), (Get(), Found(1, 2))],
    "repeated version": [(Put(1), Done(1)), (Put(2), Done(1))],
    "version falls across a delete": [(Put(1), Done(5)), (Delete(), Done()), (Put(2), Done(1))],
    "revived row": [(Put(1), Done(1)), (Delete(), Done()), (Get(), Found(1, 1))],
    "add revives a row": [(Add(1), Found(1, 1))],
    "add misses a row": [(Put(1), Done(1)), (Add(1), Missing())],
    "add applied twice": [(Put(1), Done(1)), (Add(1), Found(3, 2))],
    "lost add applied twice": [(Put(1), Done(1)), (Add(1), LOST), (Get(), Found(3, 3))],
    "two win one version": [(Put(1), Done(1)), (Put(2, 1), Done(2)), (Put(3, 1), Done(3))],
    "two create one row": [(Put(1, ABSENT), Done(1)), (Put(2, ABSENT), Done(2))],
    "true condition refused": [(Put(1), Done(1)), (Delete(1), Refused(Found(1, 1)))],
    "no condition refused": [(Put(1), Refused(Missing()))],
    "refused write appears": [(Put(1, 7), Refused(Missing())), (Get(), Found(1, 1))],
    "lost write comes and goes": [(Put(1), LOST), (Get(), Found(1, 4)), (Get(), Missing())],
    "lost write has two versions": [(Put(1), LOST), (Get(), Found(1, 4)), (Get(), Found(1, 5))],
    "lost write keeps a version": [(Put(1), Done(3)), (Put(2), LOST), (Get(), Found(2, 3))],
    "lost write skips its condition": [(Put(1, 7), LOST), (Get(), Found(1, 8))],
    "two take the last one": [(Put(1), Done(1)), (TAKE, Found(0, 2)), (TAKE, Found(-1, 3))],
    "the last one is withheld": [(Put(1), Done(1)), (TAKE, Refused(Found(1, 1)))],
    "lost add skips its guard": [(Put(0), Done(1)), (TAKE, LOST), (Get(), Found(-1, 2))],
    "no row meets a guard": [(TAKE, Missing())],
    "unequal value deleted": [(Put(1), Done(1)), (Delete(where=("=", 2)), Done())],
    "equal value replaced": [(Put(1), Done(1)), (Put(2, where=("!=", 1)), Done(2))],
    "failure gives a stale row": [
        (Put(0), Done(1)),
        (Put(0), Done(2)),
        (TAKE, Refused(Found(0, 1))),
    ],
    "failure gives no row": [(Put(0), Done(1)), (TAKE, Refused(Missing()))],
    "old row is the new one": [(Put(1, return_old=True), Done(1, Found(1, 1)))],
    "old row is not given": [(Put(1), Done(1)), (Delete(return_old=True), Done(old=Missing()))],
}

GOOD = {
    "nothing": [],
    "lost write never happens": [(Put(1), LOST), (Get(), Missing())],
    "lost write happens late": [(Put(1), LOST), (Put(2), Done(1)), (Get(), Found(1, 9))],
    "lost write fails a condition": [
        (Put(1), Done(1)),
        (Put(2), LOST),
        (Put(3, 1), Refused(Found(2, 2))),
    ],
    "lost add takes the last one": [(Put(1), Done(1)), (TAKE, LOST), (TAKE, Refused(Found(0, 2)))],
    "no row is unequal": [(Put(1, where=("!=", 1), return_old=True), Done(1, Missing()))],
    "equal lost adds": [(Add(1, True), LOST), (Add(1, True), LOST), (Get(), Found(2, 2))],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_history_fails_at_its_last_operation(name):
    history = one_by_one(*BAD[name])
    assert find_violation(MODEL, history).stuck is history[-1]


@pytest.mark.parametrize("name", GOOD)
def test_a_good_history_passes(name):
    assert find_violation(MODEL, one_by_one(*GOOD[name])) is None


def test_the_account_names_the_operations_involved():
    history = [
        Operation(Put(1), Done(1), 0, 1, "a"),
        Operation(Put(2), Done(2), 2, 9, "a"),
        Operation(Get(), Found(2, 2), 3, 4, "b"),
        Operation(Put(3), LOST, 4, None, "d"),
        Operation(Get(), Found(1, 1), 5, 6, "c"),
    ]
    assert str(find_violation(MODEL, history)).splitlines() == [
        "no order explains [5..6] c Get() -> Found(value=1, version=1)",
        "  the best one reaches Row(value=2, version=2, newer=False) after",
        "    [0..1] a Put(value=1) -> Done(version=1)",
        "    [2..9] a Put(value=2) -> Done(version=2)",
        "    [3..4] b Get() -> Found(value=2, version=2)",
        "  and none of these 1 concurrent operations helps",
        "    [4..] d Put(value=3) -> ?",
    ]


def honest_history(random, length, *, spread, lost, values):
    """What callers of a correct row might see. The row is written apart from the model."""
    history, value, version = [], None, 0
    for now in range(length):
        current = ABSENT if value is None else version
        condition = random.choice([UNCONDITIONAL, ABSENT, current, max(1, version - 1)])
        least = random.choice([None, None, value, (value or 0) + 1])
        where, return_old = None if least is None else (">=", least), random.random() < 0.5
        put = Put(random.randrange(values), condition, where, return_old)
        add, delete = Add(1, random.random() < 0.5, where), Delete(condition, where, return_old)
        call = random.choice([Get(), Get(), put, put, delete, add])
        row = Missing() if value is None else Found(value, version)
        start, end = now - random.randint(0, spread), now + random.randint(0, spread)
        is_lost = random.random() < lost
        if is_lost and random.random() < 0.5:
            result = LOST
        elif isinstance(call, Get):
            result = row
        elif where and (value is None or value < least):
            result = Refused(row)
        elif isinstance(call, Add) and value is None and not call.upsert:
            result = Missing()
        elif isinstance(call, Add):
            value, version = (value or 0) + 1, version + random.randint(1, 2)
            result = Found(value, version)
        elif condition not in (UNCONDITIONAL, current):
            result = Refused(row)
        else:
            value, version = getattr(call, "value", None), version + random.randint(1, 2)
            result = Done(version, row if return_old else None)
        history.append(
            Operation(call, LOST, start, None) if is_lost else Operation(call, result, start, end)
        )
    return history


def brute_force(history):
    def accepted(order):
        if any(b.end is not None and b.end < a.start for a, b in combinations(order, 2)):
            return False
        state = MODEL.initial
        return all((state := MODEL.step(state, op)) is not None for op in order)

    ended = [op for op in history if op.end is not None]
    lost = [op for op in history if op.end is None]
    return any(
        accepted(order)
        for count in range(len(lost) + 1)
        for chosen in combinations(lost, count)
        for order in permutations([*ended, *chosen])
    )


def test_agrees_with_brute_force():
    verdicts = []
    for seed in range(2000):
        random = Random(seed)
        history = honest_history(random, random.randint(2, 6), spread=2, lost=0.25, values=2)
        assert find_violation(MODEL, history) is None, seed
        for i in random.sample(range(len(history)), 2):
            start = random.randint(-2, 8)
            end = None if history[i].end is None else start + random.randint(0, 2)
            history[i] = replace(history[i], start=start, end=end)
        verdicts.append(brute_force(history))
        assert (find_violation(MODEL, history) is None) == verdicts[-1], seed
    assert min(verdicts.count(True), verdicts.count(False)) > 300


def test_a_long_history_takes_few_steps():
    history = honest_history(Random(1), 20_000, spread=4, lost=0.001, values=10**9)
    assert sum(op.end is None for op in history) > 10
    assert find_violation(MODEL, history, points_max=20 * len(history)) is None


def test_one_stale_read_is_found_in_a_long_history():
    history = honest_history(Random(2), 3_000, spread=4, lost=0.004, values=10**9)
    old = next(op for op in history[2_000:] if isinstance(op.result, Found))
    stale = Operation(Get(), old.result, 2_100, 2_101)
    assert find_violation(MODEL, [*history, stale]).stuck is stale


def test_running_out_of_budget_is_not_a_pass():
    with pytest.raises(Undecided):
        find_violation(MODEL, one_by_one(*[(Get(), Missing())] * 10), points_max=5)
