"""The library's workings, some of which nodes and routers share. Not for applications.

A client holds a copy of the partition map, and sends each key straight to the node that the map
names. The copy may be old and any message may be lost, so most of the work is in sending again.

    aio.py, blocking.py      the calls, written once; operators' are in administration/
    drivers/                 how a call waits: on the caller's loop, or for a background thread's
    indexes/, backups/, ...  longer jobs, made of many requests
    history/                 snapshots and the change feed
    connection.py            follows the map, keeps links to the nodes, and runs admin commands
    transactions/            what a transaction has read and written, and its commit
    scans/                   paging and narrowing: scans, counts and range deletion
    requests/, retry.py      routing, batching and retries

The last three rows are the core. It has no I/O, clock or randomness but what `requests.runtime`
describes. So the simulator runs this very code against the nodes', and one seed replays one run.

**One write.** `users.put({"id": "ada"})` goes like this.

1. In the caller's thread, `requests.drafts` checks the row and encodes it as a draft: a write that
   has no request id yet. Bad input ends here.
2. The driver hands the draft to the `Dispatcher`. Its `Gatherer` batches it with whatever other
   callers ask in the same turn of the loop.
3. A `WriteCall` gives the batch a request id, and each write an ordinal. It sends one request to
   each primary that the map names.
4. Suppose that the node applies the write, and dies before it answers. The write is now in doubt.
   `retry` says to send it again under the same id, and the call does, to the next primary.
5. That node has an idempotency record of the id, and answers with the first outcome.

What holds throughout:

- A write takes effect at most once. It keeps its request id while any attempt is in doubt.
- `Unavailable` means not applied, now or later. A write that is in doubt at its deadline raises
  `OutcomeUnknown`, with the id under which the caller may send it again.
- A key's place is worked out anew for each attempt, and a scan remembers only its next position.
  So splits, moves, failovers and cutovers need no code in the callers.
- Within the core, errors travel as results. One bad write fails none that it was batched with.
- Memory is bounded, by so many batches or pages in flight, however long the input.

What is left out: no row is cached, and nothing orders the writes of callers that run side by side.
"""
