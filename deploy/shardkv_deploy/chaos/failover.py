"""Measures how long writes pause when a primary fails.

    python -m shardkv_deploy.chaos.failover [--trials N] [--zookeeper HOSTS]

One caller writes a row to every partition, over and over. The pause is the longest time between two
such rounds, so it lasts until the slowest partition is back.
"""

import argparse
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from typing import Self

from shardkv import Table
from shardkv_deploy.chaos.faults import Action, cut_from_cluster, frozen, killed
from shardkv_deploy.chaos.testbed import Testbed, open_testbed
from shardkv_proto.records import Partition

FAILURES: dict[str, Action] = {"kill -9": killed, "SIGSTOP": frozen, "cut": cut_from_cluster}
PARTITION_COUNTS = (10, 200)
SETTLE_SECONDS = 3.0
POLL_SECONDS = 0.005


class SteadyWrites:
    """Puts `{"key": key, "value": round}` for every key, round after round, on a thread."""

    def __init__(self, table: Table, keys: Sequence[int]) -> None:
        self.ends: list[float] = []  # Of each acknowledged round.
        self._table = table
        self._keys = keys
        self._over = threading.Event()
        self._pool = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self._writing = self._pool.submit(self._write)
        self.wait_for_a_round()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._pool.shutdown()
        self._writing.result()

    def wait_for_a_round(self) -> None:
        """Wait for one that began after this call. Raises the first error that any write met."""
        wanted = len(self.ends) + 2
        while len(self.ends) < wanted:
            if self._writing.done():
                self._writing.result()
            time.sleep(POLL_SECONDS)

    def _write(self) -> None:
        while not self._over.wait(POLL_SECONDS):
            self._table.put_many({"key": key, "value": len(self.ends) + 1} for key in self._keys)
            self.ends.append(time.monotonic())


def keys_by_partition(bed: Testbed, table: Table) -> dict[int, Partition]:
    """An integer key in each partition of a table, with that partition as it is now."""
    layout = bed.map().layout(table.record.layout)
    assert layout
    found: dict[int, tuple[int, Partition]] = {}
    keys = count()
    while len(found) < len(layout.partitions):
        key = next(keys)
        partition = layout.at(table.schema.position([key]))
        found.setdefault(partition.id, (key, partition))
    return dict(found.values())


def measure_pause(bed: Testbed, table: Table, failure: Action) -> float:
    """Seconds without writes, after the node that leads the most partitions fails."""
    bed.cluster.wait_healthy()
    time.sleep(SETTLE_SECONDS)  # Primaries spread out again after the last failure.
    partitions = keys_by_partition(bed, table)
    [(busiest, _)] = Counter(each.primary for each in partitions.values()).most_common(1)
    victim = bed.map().nodes[busiest].name
    with SteadyWrites(table, list(partitions)) as writes, failure(bed, victim):
        writes.wait_for_a_round()
        return max(later - earlier for earlier, later in pairwise(writes.ends.copy()))


def measure(trials: int, zookeeper: str | None = None) -> Iterator[tuple[int, str, list[float]]]:
    """For each number of partitions and each failure, the pause of every trial."""
    for partitions in PARTITION_COUNTS:
        with open_testbed(zookeeper=zookeeper) as bed, bed.connect(timeout=60) as db:
            table = db.create_table("failover", hash="key:int", partitions=partitions)
            for name, failure in FAILURES.items():
                yield partitions, name, [measure_pause(bed, table, failure) for _ in range(trials)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how long writes pause in a failover.")
    parser.add_argument("--trials", type=int, choices=range(1, 101), default=5, metavar="N")
    parser.add_argument("--zookeeper", metavar="HOSTS", help="default: a metadata file")
    options = parser.parse_args()
    print("partitions  failure  median s  worst s")
    for partitions, name, pauses in measure(options.trials, options.zookeeper):
        median = statistics.median(pauses)
        print(f"{partitions:10}  {name:7}  {median:8.2f}  {max(pauses):7.2f}", flush=True)


if __name__ == "__main__":
    main()
