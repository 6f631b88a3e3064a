"""A partition: what its log's entries mean, and the one way to add to them.

**The model.** The primary decides, and logs the result. An entry holds an `Effect`: rows as they
now are, records of other sections, and the outcomes of a request. Applying one decides nothing
again.

Whoever wants to write begins a `Proposal` on the partition's `Leader`, which exists for as long as
a primary that has taken over does. A proposal reads the end of the log, committed or not. Each row
that it puts is shown, before and after, to the table's `Trigger`s, which features supply. They may
refuse it, or have items delivered to other tables. `Leader.propose` then numbers and logs it all as
one entry.

**An example.** A client moves Ada from Paris to Oslo, in a table with a global index by city.

    evaluation   reads the row at the end of the log, tests the condition, and puts the new row
    proposal     shows the change to the index's trigger, which gives two items: -Paris and +Oslo
    leader       logs one entry: the row, its outbox record, and the outcome under the request id
    state        on every copy, once that commits: stores all three, and any derived records
    outbox       sends the items to the index's partitions, whose appliers propose them in turn
    leader       answers the client once both are acknowledged, and later clears the outbox record

If the client sends the write again, its idempotency record gives the first answer.

**The modules.** `manager` keeps a `hosted` partition for each that the map puts on this node.
`state` is replication's state machine, and stores through `rows`, `idempotency` and `copiers`.
`feature` is all that the layer above can hook into, and `backfill` shows a trigger the rows that
came before it. `scrubber` looks for damage, `clock` tells the cluster's time, and `load` and
`traffic` count requests. `stamps` numbers entries and rows, and `history` keeps what rows were.
`locks` are the rows that transactions hold.

**Invariants.**

- Nothing is logged but by `Leader.propose`, and nothing is proposed that `Leader.refusal` is
  against.
- An entry's size is bounded by its proposal's `Room`. Whoever fills one stops once that is used up.
- Every proposal gets a fresh stamp, so versions only rise along a log.
- No row is evaluated or expired while another's transaction has it locked.
- No answer rests on a state that might not commit. So a failed condition is logged too.

**Left out.** No entry spans two partitions. The outbox is eventually consistent, which is enough
for what checks its results against the rows, or keeps them locked until it has delivered.
"""
