"""The members: which are alive, which are slow, which fail together, and what time it is.

**The model.** Each node keeps a stream of heartbeats open to the controller. `liveness` turns those
into the record that each node should have, and `slowness` marks one that keeps the others' writes
waiting. `topology` says which nodes share a zone or a host. `clock` derives cluster time from the
members' readings, with one vote for each host.

    up, stopping, faulty   as the node says of itself
    down                   its stream has closed, or has been silent for 3 s
    retired                it was drained, or another directory has taken its name. This is final

**An example.** Node a loses its disk, and is started on an empty directory.

    its stream closes               a (storage id 1f) is down
    a heartbeat from a, with id 9c  1f is retired, and 9c is up with no copies
    1f turns up after all           it is refused

Had 1f still been running, 9c would have been refused instead. So is a second process that claims a
running node's storage id, as one on a cloned machine would.

**Invariants.**

- A node is its storage id. A name passes to another id only while its holder is down.
- Silence counts only while the controller itself runs, so its own pause is held against nobody.
- Only a minority, of the nodes or of the hosts, is ever marked slow.
- A machine has one host id at a time, although a reboot gives it a new one.
- No single machine's clock steps cluster time, unless an operator chooses it.

**Left out.** Liveness is a guess, and no safety rule rests on it: a node that is wrongly taken for
down costs a failover, and loses no write. What follows for its partitions is in `partitions`.
"""
