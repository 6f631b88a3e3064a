from itertools import combinations

import pytest

from shardkv import InvalidRequest
from shardkv_deploy.chaos.faults import ALONE, FAULTS, schedule, select


def test_the_seed_fixes_the_schedule():
    assert schedule(1, 60, list(FAULTS)) == schedule(1, 60, list(FAULTS)[::-1])
    assert schedule(1, 60, list(FAULTS)) != schedule(2, 60, list(FAULTS))


@pytest.mark.parametrize("seed", range(5))
def test_every_fault_has_a_turn_and_some_overlap(seed):
    plan = schedule(seed, 200, list(FAULTS))
    assert {planned.fault for planned in plan[: len(FAULTS)]} == set(FAULTS)
    assert all(0 < planned.start < planned.end <= 200 for planned in plan)
    assert any(later.start < earlier.end for earlier, later in combinations(plan, 2))


@pytest.mark.parametrize("seed", range(5))
def test_a_bad_machine_has_the_cluster_to_itself(seed):
    for earlier, later in combinations(schedule(seed, 600, list(FAULTS)), 2):
        if earlier.fault in ALONE or later.fault in ALONE:
            assert earlier.end < later.start


def test_faults_are_named_whole_or_by_either_half():
    assert list(select(["stop", "cut-link"], zookeeper=False)) == [
        "stop-primary",
        "stop-controller",
        "cut-link",
    ]
    assert list(select(["nodes"], zookeeper=False)) == ["kill-nodes"]
    assert select([], zookeeper=True) == FAULTS
    assert FAULTS.keys() - select([], zookeeper=False).keys() == {"cut-zookeeper"}
    with pytest.raises(InvalidRequest, match="no fault 'cut-zookeeper' without --zookeeper"):
        select(["cut-zookeeper"], zookeeper=False)
