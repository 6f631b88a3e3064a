"""`python -m tests.simulation SEED` replays a seed with a trace; `FIRST LAST` runs a range.

A word before them chooses another kind of run: see `NAMED`. A range goes on past a failure, and
lists the seeds that failed.
"""

import sys
from collections import Counter

from tests.simulation.backups import BackupSimulation
from tests.simulation.clocks import ClockSimulation, StepSimulation
from tests.simulation.expiry import ExpirySimulation
from tests.simulation.history import HistorySimulation
from tests.simulation.indexes import IndexSimulation
from tests.simulation.rekeys import RekeySimulation
from tests.simulation.simulation import Simulation
from tests.simulation.transactions.simulation import TransactionSimulation
from tests.simulation.ttl_fields import TtlFieldSimulation
from tests.simulation.ttl_resets import TtlResetSimulation
from tests.simulation.unique import UniqueSimulation


def main(simulation, first, last=None):
    if last is None:
        simulation(first, trace=True).run()
        return 0
    marks, failures = Counter(), []
    for seed in range(first, last + 1):
        try:
            marks += simulation(seed).run()
        except Exception as error:  # noqa: BLE001 - A crash of a core is a finding like any other.
            failures.append(seed)
            print(f"seed {seed}: {error!r:.400}", flush=True)
    for mark, times in sorted(marks.items()):
        print(f"{times:10,} {mark}")
    print(f"{last + 1 - first - len(failures)} passed, {len(failures)} failed", *failures)
    return bool(failures)


NAMED = {
    "indexes": IndexSimulation,
    "expiry": ExpirySimulation,
    "ttl": TtlFieldSimulation,
    "resets": TtlResetSimulation,
    "rekeys": RekeySimulation,
    "backups": BackupSimulation,
    "history": HistorySimulation,
    "transactions": TransactionSimulation,
    "clocks": ClockSimulation,
    "steps": StepSimulation,
    "unique": UniqueSimulation,
}
named = NAMED.get(sys.argv[1])
sys.exit(main(named or Simulation, *map(int, sys.argv[1 + bool(named) :])))
