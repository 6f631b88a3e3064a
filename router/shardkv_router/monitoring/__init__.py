"""What observes the cluster, for operators and for the controller.

**The model.** The map says how things should be, and the nodes say how they are. Each module asks
the nodes, or is a pure function of the map and their answers.

    status, indexes    the health of the cluster, and of its nodes and indexes
    diagnosis          each problem's cause, its meaning for calls, and a remedy
    handovers          which primaries are so new that they need not serve yet
    poller             sizes, loads and split points, for the controller
    heat, hotspots     sampled traffic, and the keys or nodes that take too much of it
    history            the last minutes of those samples, for the dashboard's heat map
    keyspaces          each table's definition, and its partitions in key order, for the dashboard
    verify             has every copy scrubbed, and compared with the others

**An example.** The map has partition 7 on a, b and c, with a and b in sync, and c down. a reports
that it leads, and b that its copy is complete. Two of three are a quorum, so `status` says
Degraded, not Unavailable: "c is down", calls go on but would not through another failure, and how
to start c. Neither a nor b is safe to stop.

**Invariants.**

- Nothing here writes to the metadata. Only `verify` leads nodes to change anything: they repair.
- A node that does not answer is reported as such, and is never taken for healthy or idle.
- `status` answers without a controller, and then says that its map may be out of date.

**Left out.** Failover rests on heartbeats, not on these polls. Nothing is kept across a restart:
long history is for Prometheus.
"""
