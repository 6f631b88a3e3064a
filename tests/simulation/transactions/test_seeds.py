from collections import Counter

import pytest

from tests.simulation.transactions.simulation import TransactionSimulation

SEEDS_A_TEST = 24


def run_seeds(first):
    marks = Counter()
    for seed in range(first, first + SEEDS_A_TEST):
        try:
            marks += TransactionSimulation(seed).run()
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.simulation transactions {seed}")
            raise
    return marks


def test_transactions_hold_under_faults():
    marks = run_seeds(0)
    hard_cases = [
        "transaction: ConditionFailed",
        "transaction: Conflict",
        "transaction: OutcomeUnknown",
        "transaction: Unavailable",
        "audit",
        "client died",
        "crash at a message: Vote",
        "change of primary",
        "routers down",
        "step: split",
        "table dropped",
        "read at a version",
    ]
    assert [case for case in hard_cases if not marks[case]] == []


@pytest.mark.soak
@pytest.mark.parametrize("first", range(SEEDS_A_TEST, 10_000, SEEDS_A_TEST))
def test_they_hold_for_many_more_seeds(first):
    assert run_seeds(first)["transaction: committed"]


def test_one_seed_gives_one_run(capsys):
    traces = []
    for _ in range(2):
        TransactionSimulation(7, trace=True).run()
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1]
