"""The planner: a pure function from a model of the cluster and a goal to the steps of a plan.

**The model.** `design` works on a copy of the placement, and at the end writes down the difference.

    spans        cuts each table into the partitions that it should have
    assignment   says which node has which span, and what each node then carries
    repairs      makes the forced moves: missing copies, shared zones or hosts, and full disks
    balancing    moves copies from heavy nodes to light ones, by size or by load
    leaders      does the same for primaries, which copies nothing
    forecast     sums up each node before and after, and the bytes to copy

**An example.** A table has 4 equal partitions, each on a, b and c, and d joins.

    copies   a  b  c  d
    before   4  4  4  0
    after    3  3  3  3    one move to d from each of the others

That copies a quarter of the data, which is the least possible.

**Invariants.**

- The same input gives the same plan.
- The number of copies comes first, then zones and hosts, then disks, and balance last.
- A move for balance never brings copies closer together, nor fills a disk.
- Every such move narrows a gap by a good part, so the work ends, and noise moves nothing.

**Left out.** It is greedy, and seeks no optimum. It neither decides when to plan, nor paces the
moves: both are in `plans`.
"""

from shardkv_router.controller.partitions.statistics import Usage
from shardkv_router.controller.planner.design import design
from shardkv_router.controller.planner.model import ClusterModel, DiskSpace, Goal, Move, Step

__all__ = ["ClusterModel", "DiskSpace", "Goal", "Move", "Step", "Usage", "design"]
