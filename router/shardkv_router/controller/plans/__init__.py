"""Plans: the controller's long jobs, which an operator sees in full before any data moves.

**The model.** A plan is a stored list of steps, and a state.

    proposed --> running <--> paused
       |            |           |
    stale,       done,       failed,
    cancelled    failed,     cancelled
                 cancelled

`proposals` makes plans, on request or for one of the `triggers`, which include `colocation`.
`staleness` says when a proposal no longer fits the cluster, and `registry` stores them all. A
`Runner` carries out the approved one: `MoveRunner` here, or that of `rekey`. Approving, pausing,
throttling, cancelling and the `views` of progress are the same for both.

**An example.** A step moves the copy of partition 7 from a, its primary, to d. Each line is a
write.

    replicas   in sync   primary
    a b c d    a b c     a         d is a learner, and copies within its node's share of the rate
    a b c d    a b c d   a         d has caught up, and a has asked for it to join
    b a c d    a b c d   b         a hands over
    b c d      b c d     b         a leaves, and deletes its rows

**Invariants.**

- One plan runs at a time, and it makes only the moves that were approved.
- Progress is not stored. The partitions' records show it, so any controller can carry on.
- A source leaves only once its target is in sync, and only if a quorum stays that is up.
- A plan is cancelled, or fails, in one write. Finished moves stay.

**Left out.** Failover, and the splits and merges of a dynamic table, copy nothing and need no plan.
"""
