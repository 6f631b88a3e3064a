"""A partition's record: where its copies are, which of them leads, and where it begins and ends.

**The model** is that of PacificA and Kafka. The record names the replicas, an in-sync set that has
every acknowledged write, and a primary with its epoch. Its version rises with each change.

    placement         chooses the replicas of new partitions
    leadership        appoints primaries, and changes the in-sync set
    split_merge       seals partitions, and replaces them with their children
    sizing            decides when to split or merge, from `statistics`
    unsafe_recovery   replaces a partition that has lost every in-sync copy

**An example.** Partition 7 has grown too large, and its primary finds that the median key is m.

    write 1     7 is sealed, at version 5. Clients wait and retry
    heartbeat   `Sealed(7, version 5)`: every in-sync copy has the log up to entry 900
    write 2     7 is deleted. 8 has the keys below m and 9 the rest, both from entry 900 of 7

No row is copied, since nodes store rows by position. If the heartbeat takes over a second, or the
controller changes, the seal is lifted and the split is tried again later.

**Invariants.**

- Every position of a table has exactly one partition, at every revision.
- Only a member of the in-sync set becomes primary, and always under a higher epoch.
- A primary's request counts only at the exact version of the record that it quotes.
- The in-sync set never shrinks below a majority of the copies.

Unsafe recovery gives up the second and the last, and only an operator can ask for it.

**Left out.** Nothing here moves data between nodes: that takes a plan. Replication is the nodes'.
"""
