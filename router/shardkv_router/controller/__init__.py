"""The controller: every decision about the map, with no I/O, clock or randomness.

**The model.** It is a reconcile loop. Heartbeats, ticks, polls of the nodes and operators' commands
go in as events. `Controller.decide` compares the map with what it should be, and returns the next
atomic write to the metadata, with a reason for each record. A driver makes that write, and says
what became of it. `shardkv_router.loop` is the real driver, and the simulator has another.

**An example.** Node a leads partition 7, which is on a, b and c, and its process is killed.

    closed(a)        its stream of heartbeats has ended, so `Liveness` takes it for down
    decide()         at revision 41:
                       node a        "a is down"
                       partition 7   "a is down, so b leads; no longer in sync: a"
    committed(...)   the map is at revision 42, and b learns from it that it leads
    decide()         None: the map is as it should be

Had the store not answered, the driver would call `reload` with whatever the store holds. The same
comparison then finds the change made, or decides it again.

**Invariants.**

- A write takes effect only in this controller's term, and on the revision that it was decided on.
- A command is answered by a later decision, which finds it done. So a retry is harmless, whichever
  controller gets it. A command that creates something has an idempotency token, to know its own.
- Memory holds nothing that safety needs. A new controller has only the records, and the nodes
  repeat their requests until the map answers them.
- Failover comes first in every write, then splits and merges that have sealed their partitions,
  then the clock, commands and index builds, and last plans.
- A write has a bounded size. Larger work takes several, and the record that makes it count is last.

**The folders,** each of which imports only those below it:

    core          takes the events, and gives each part its turn
    rebalancer    the commands and the background work that change where data lies
    rekey/        salts and new keys, by way of a shadow table
    plans/        proposing, storing and running plans
    planner/      a pure function from the cluster to a plan's steps
    catalog/      tables, their history and indexes, and tokens
    partitions/   primaries, in-sync sets, placement, splits and merges
    members/      liveness, slow nodes, zones and hosts, and cluster time
    trail         the audit trail
    edit          the write in the making

**Left out.** It sees no row, and is on no request's path: without it, nodes serve from the map that
they have, and nothing fails over. It sends nodes no instructions, since they act on the map. Its
election is the metadata store's.
"""

from shardkv_router.controller.core import Controller, ControllerCommand, Decision
from shardkv_router.controller.edit import WRITE_BYTES_MAX
from shardkv_router.controller.members.liveness import TICK_S, Refusal
from shardkv_router.controller.settings import Settings

__all__ = [
    "TICK_S",
    "WRITE_BYTES_MAX",
    "Controller",
    "ControllerCommand",
    "Decision",
    "Refusal",
    "Settings",
]
