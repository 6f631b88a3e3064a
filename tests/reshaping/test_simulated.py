"""The simulator's workloads of rekeys, and that they notice when a safeguard is taken away."""

from collections import Counter

import pytest

from shardkv_router.controller.rekey import runner
from shardkv_server.core.features.rekey import shadow
from shardkv_server.core.features.rekey.collisions import Collisions
from shardkv_server.core.features.rekey.outcomes import EarlierOutcomes
from shardkv_server.core.features.rekey.source import ShadowTrigger
from shardkv_server.core.partition.outbox import sender
from shardkv_server.core.partition.outbox.queue import Outbox
from tests.simulation import rekeys
from tests.simulation.rekeys import RekeySimulation
from tests.simulation.world import SimulationFailure

SEEDS_A_TEST = 32
SEEDS_MAX = 300


def run_seeds(first):
    marks = Counter()
    for seed in range(first, first + SEEDS_A_TEST):
        try:
            marks += RekeySimulation(seed).run()
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.simulation rekeys {seed}")
            raise
    return marks


def test_tables_are_cut_over_with_a_crash_at_every_step():
    marks = run_seeds(0)
    hard_cases = ["step: shadow dropped", *(f"crash at the step: {step}" for step in rekeys.STEPS)]
    assert [case for case in hard_cases if not marks[case]] == []


@pytest.mark.soak
@pytest.mark.parametrize("first", range(SEEDS_A_TEST, 4_000, SEEDS_A_TEST))
def test_tables_are_cut_over_for_many_more_seeds(first):
    assert run_seeds(first)["step: cut over"] > 0


def the_outbox_is_not_drained(patch):
    patch(Outbox, "pending", lambda self, layout: 0)
    return rekeys.Counters


def the_earlier_layout_is_not_asked(patch):
    patch(EarlierOutcomes, "ask", lambda self, nodes, request_id, found: found({}))
    return rekeys.Counters


def a_row_leaves_no_tombstone(patch):
    patch(shadow, "_tombstone", lambda proposal, place, origin: b"")
    return rekeys.Aliases


def a_freed_key_is_not_waited_for(patch):
    patch(ShadowTrigger, "is_awaited", lambda self, update: False)
    patch(Collisions, "is_certain", lambda self, *case: True)
    patch(sender, "PROBLEM_TICKS", 0)  # As if its partition were held up for longer than that.
    return rekeys.Aliases


def versions_start_from_the_rows_that_are_left(patch):
    cutover = runner.Cutover
    patch(runner, "Cutover", lambda version, **rest: cutover(**rest))
    return rekeys.Methods


@pytest.mark.soak
@pytest.mark.parametrize(
    "mistake",
    [
        the_outbox_is_not_drained,
        the_earlier_layout_is_not_asked,
        a_row_leaves_no_tombstone,
        a_freed_key_is_not_waited_for,
        versions_start_from_the_rows_that_are_left,
    ],
)
def test_a_missing_safeguard_is_noticed(monkeypatch, mistake):
    workload = mistake(monkeypatch.setattr)
    with pytest.raises(SimulationFailure):
        for seed in range(SEEDS_MAX):
            RekeySimulation(seed, workload).run()
