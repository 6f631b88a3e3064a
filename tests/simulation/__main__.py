"""`python -m tests.simulation SEED` replays a seed with a trace; `FIRST LAST` runs a range.

The word `indexes`, `unique`, `expiry`, `ttl`, `rekeys`, `batches`, `history`, `clocks` or `steps`
before them chooses that workload.
"""

import sys
from collections import Counter

from tests.simulation.batches import BatchSimulation
from tests.simulation.clocks import ClockSimulation, StepSimulation
from tests.simulation.expiry import ExpirySimulation
from tests.simulation.history import HistorySimulation
from tests.simulation.indexes import IndexSimulation
from tests.simulation.rekeys import RekeySimulation
from tests.simulation.simulation import Simulation
from tests.simulation.ttl_fields import TtlFieldSimulation
from tests.simulation.unique import UniqueSimulation


def main(simulation, first, last=None):
    if last is None:
        simulation(first, trace=True).run()
        return 0
    marks, failures = Counter(), 0
    for seed in range(first, last + 1):
        try:
            marks += simulation(seed).run()
        except Exception as error:  # noqa: BLE001 - A crash of a core is a finding like any other.
            failures += 1
            print(f"seed {seed}: {error!r:.400}", flush=True)
    for mark, times in sorted(marks.items()):
        print(f"{times:10,} {mark}")
    print(f"{last + 1 - first - failures} passed, {failures} failed")
    return bool(failures)


NAMED = {
    "indexes": IndexSimulation,
    "expiry": ExpirySimulation,
    "ttl": TtlFieldSimulation,
    "rekeys": RekeySimulation,
    "batches": BatchSimulation,
    "history": HistorySimulation,
    "clocks": ClockSimulation,
    "steps": StepSimulation,
    "unique": UniqueSimulation,
}
named = NAMED.get(sys.argv[1])
sys.exit(main(named or Simulation, *map(int, sys.argv[1 + bool(named) :])))
