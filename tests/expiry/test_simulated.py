"""The simulator's workload of expiry, and that it notices when a safeguard is taken away."""

from collections import Counter

import pytest

from shardkv_server.core.features.expiry.filter import ExpiryFilter
from shardkv_server.core.features.expiry.schedule import Schedule
from shardkv_server.core.partition.evaluation import Evaluation
from shardkv_server.core.partition.idempotency import IdempotencyRecords
from shardkv_server.core.partition.rows import RowChange
from tests.simulation import faults
from tests.simulation.expiry import ExpirySimulation
from tests.simulation.world import SimulationFailure

SEEDS_A_TEST = 6
SEEDS_MAX = 30


def run_seeds(first):
    marks = Counter()
    for seed in range(first, first + SEEDS_A_TEST):
        try:
            marks += ExpirySimulation(seed).run()
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.simulation expiry {seed}")
            raise
    return marks


def test_expired_rows_stay_gone_under_faults():
    marks = run_seeds(0)
    hard_cases = ["row found expired", "range deleted", "change of primary", "step: split"]
    assert [case for case in hard_cases if not marks[case]] == []


@pytest.mark.soak
@pytest.mark.parametrize("first", range(SEEDS_A_TEST, 2_000, SEEDS_A_TEST))
def test_expired_rows_stay_gone_for_many_more_seeds(first):
    assert run_seeds(first)["row found expired"] > 0


def reads_trust_their_own_clock(patch):
    patch(ExpiryFilter, "answer", lambda self, caller, answer: self._runtime.answer(caller, answer))


def writes_trust_their_own_clock(patch):
    run = Evaluation.run

    def unlogged(self, write):
        outcome = run(self, write)
        if outcome.status:
            del self.proposal.rows[-1:], self.proposal.changes[-1:]
        return outcome

    patch(Evaluation, "run", unlogged)


def a_row_leaves_its_slot_behind(patch):
    move = Schedule.move

    def only_add(self, layout, change, part=None):
        move(self, layout, RowChange(change.position, None, change.new))

    patch(Schedule, "move", only_add)


def steps_are_run_again(patch):
    patch(IdempotencyRecords, "outcomes", lambda self, request: {})


@pytest.mark.parametrize(
    ("mistake", "fault", "complaint"),
    [
        (reads_trust_their_own_clock, faults.wrong_clock, "came back"),
        (writes_trust_their_own_clock, faults.wrong_clock, "came back"),
        (a_row_leaves_its_slot_behind, faults.wrong_clock, "schedule of"),
        (steps_are_run_again, faults.bad_network, "a deletion of|came back"),
    ],
)
def test_the_simulator_notices(mistake, fault, complaint, monkeypatch):
    mistake(monkeypatch.setattr)
    with pytest.raises(SimulationFailure, match=complaint):
        for seed in range(0, 2 * SEEDS_MAX, 2):
            ExpirySimulation(seed, faults=[fault]).run()
