"""Where routers keep the cluster's records, and elect a controller.

**The model.** A store holds bytes under keys, at one revision. It offers a consistent read, an
election, and a write of many records that is conditional on both the revision and the writer's
term. `store` is that contract. `zookeeper` meets it for any number of routers, and `local` for one.

**An example.** Router r1 is the controller, at revision 41, and freezes.

    ZooKeeper   ends r1's session, and r2 is elected
    r2          reads revision 41, and writes 42
    r1          wakes, and writes what it had decided on 41: `Conflict`, and nothing changes

The term alone would have stopped r1, even if r2 had written nothing.

**Invariants.**

- A write makes all of its changes or none, and a reader never sees a mix of two revisions.
- The revision only rises, and no term's name is used twice.
- After `StoreLost` a write may have taken effect, or may still. The caller must read to find out.

**Left out.** A store does not know what the records mean. Only routers talk to it: nodes and
clients get the map from a router or a node.
"""
