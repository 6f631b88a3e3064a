from collections import Counter

import pytest

from tests.simulation import faults, operations
from tests.simulation.invariants import STEPS
from tests.simulation.simulation import Simulation

SEEDS_A_TEST = 100


def run_seeds(first):
    marks = Counter()
    for seed in range(first, first + SEEDS_A_TEST):
        try:
            marks += Simulation(seed).run()
        except Exception as error:
            error.add_note(f"replay it with: python -m tests.simulation {seed}")
            raise
    return marks


def test_every_promise_holds_under_faults():
    marks = run_seeds(0)
    hard_cases = [
        "change of primary",
        "copied afresh",
        "copy out of service",
        "damaged tail",
        "failing writes",
        "hidden records",
        "host failure",
        "old directory",
        "slow node",
        "doubt settled by a retry",
        "metadata write in doubt",
        "metadata write refused",
        "power cut",
        "request id renewed",
        "where: Add gave Found",
        "where: Add gave Refused",
        "where: Delete gave Done",
        "where: Delete gave Refused",
        "where: Put gave Done",
        "where: Put gave Refused",
        "wiped disk",
        "write: OutcomeUnknown",
        "write: Unavailable",
        "join",
        "refill",
        "plan: pause",
        "plan: cancel",
        "plan ended done",
        "plan ended stale",
        "step: unsealed",
    ]
    assert [case for case in hard_cases if not marks[case]] == []


@pytest.mark.parametrize("step", STEPS)
def test_every_promise_holds_through_a_crash_at_each_step(step, monkeypatch):
    monkeypatch.setattr(faults, "STEPS", [step])
    reshapes = step in ("sealed", "split", "merged")
    kinds = [operations.split, operations.merge] if reshapes else [operations.drain]
    crashes = 0
    for seed in range(SEEDS_A_TEST):
        marks = Simulation(seed, [faults.slow_disk], operations=kinds).run()
        if (crashes := crashes + marks[f"crash at the step: {step}"]) >= 3:
            return
    pytest.fail(f"only {crashes} crashes came at that step")


@pytest.mark.soak
@pytest.mark.parametrize("first", range(SEEDS_A_TEST, 10_000, SEEDS_A_TEST))
def test_every_promise_holds_for_many_more_seeds(first):
    assert run_seeds(first)["write: Outcome"] > 0


def test_one_seed_gives_one_run(capsys):
    traces = []
    for seed in (7, 7, 8):
        Simulation(seed, trace=True).run()
        traces.append(capsys.readouterr().out)
    assert traces[0] == traces[1] != traces[2]
