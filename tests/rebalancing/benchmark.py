"""`python -m tests.rebalancing.benchmark` times the planner, and fails if it takes over 10 s."""

import sys
import time
from random import Random

from shardkv_router.controller.planner import Goal, Usage, design
from tests.rebalancing.layouts import census, nodes

SECONDS_MAX = 10
CASES = [  # Nodes before and after, zones, partitions, how much their sizes vary, and the goal.
    ("3 to 4 nodes", 3, 4, 0, 48, 0, Goal()),
    ("99 to 100 nodes", 99, 100, 0, 10_000, 0.3, Goal()),
    ("99 to 100 nodes in 3 zones", 99, 100, 3, 10_000, 0.3, Goal()),
    ("50 to 100 nodes", 50, 100, 0, 10_000, 0.3, Goal()),
    ("drain 1 of 100 nodes", 100, 100, 0, 10_000, 0.3, Goal(drain=("n000",))),
    ("100 nodes, by load", 100, 100, 0, 10_000, 1, Goal(by="load")),
]


def measure(name, old, new, zones, partitions, spread, goal):
    random = Random(1)

    def usage():
        scale = random.lognormvariate(0, spread)
        return Usage(int(32e6 * scale), 100 * scale, 10 * scale)

    before = census(nodes(old, zones), nodes(new, zones), usage, partitions=partitions)
    began = time.process_time()
    steps, forecast = design(before, goal)
    seconds = time.process_time() - began
    sizes = [node.after.bytes for node in forecast.nodes if node.after.replicas]
    print(
        f"| {name} | {partitions:,} | {seconds:.2f} | {sum(len(s.moves) for s in steps):,} "
        f"| {forecast.moved_bytes / max(forecast.least_bytes, 1):.2f} "
        f"| {max(sizes) * len(sizes) / sum(sizes) - 1:.1%} |"
    )
    return seconds


if __name__ == "__main__":
    print("| Case | Partitions | CPU seconds | Moves | Bytes ÷ least | Fullest over the mean |")
    print("|---|--:|--:|--:|--:|--:|")
    sys.exit(max(measure(*case) for case in CASES) > SECONDS_MAX)
