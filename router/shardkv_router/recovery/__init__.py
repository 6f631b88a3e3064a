"""The ways back from lost metadata, and from the loss of every in-sync copy of a partition.

**The model.** Every node stores the map with its data, so the metadata can be rebuilt from them.
`metadata` asks the nodes and writes to an empty store, and `rebuilding` works out the records.
`partition` is unsafe recovery: it lists the copies that are left, and has the controller start a
new partition from the one that an operator names.

**An example.** ZooKeeper's data is lost. Partition 7 is on a, b and c.

    a   map at revision 40   its log ends at epoch 3, entry 90
    b   map at revision 42   its log ends at epoch 4, entry 95
    c   map at revision 42   its log ends at epoch 4, entry 94

The tables come from the map at 42. b has the furthest log, so it leads and is alone in sync, and it
commits nothing until a or c has caught up. Had b and c both been gone, they might have acknowledged
writes that a never saw. The partition would then stay unavailable until an operator chose.

**Invariants.**

- No acknowledged write is given up unless an operator names the copy to go on from.
- Every node must answer, or be named as gone for good.
- Revisions, epochs and ids go on from far above all that were seen.
- An interrupted rebuild leaves the store marked. No router starts on it, and it can be run again.

**Left out.** Plans and the rebalancing policy are not in the map, so they are not recovered. Lesser
losses need nothing from here: a damaged copy is replaced from the others.
"""
