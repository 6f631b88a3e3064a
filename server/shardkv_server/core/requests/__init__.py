"""Requests: what clients and routers ask of a node.

**The model.** Any program can call a node, so `admission` checks every request before the layers
below see it. One that passes is then refused only for the moment, by a partition that is not ready,
and the client tries again with a newer map. So a stale map costs time, and never gives a wrong
answer.

- `reads` answers gets, scans and queries from committed rows, under a lease.
- `snapshots` answers them as of a version, and `feeds` with the changes since one.
- `writes` makes one proposal in each partition that a request touches.
- `commits` hands transactions to their coordinator, once `commit_admission` has checked them.
- `indexes` flushes a global index, and checks a local one.
- `needs` says what a request will read, so that cold pages are fetched first.
- `inspection` and `recovery` answer a router's questions.

**An example.** A request has three writes: two for a partition that is led here, one of them
malformed, and one for a partition that has just moved.

    admission    the malformed one fails alone: INVALID
    writes       the one for the moved partition is refused: RETRY
                 the other is evaluated and proposed, and the answer waits for its commit: OK

**Invariants.**

- Each request is answered once, and a status says what its caller may do next.
- A write that has an outcome in the log is never evaluated again. Where the node may have forgotten
  an outcome, it refuses the request id.
- No step reads or decodes more than a bounded number of bytes, so one caller holds up no other.

**Left out.** Nodes do not route: a request names the node that is to answer it.
"""
