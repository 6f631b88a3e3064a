"""Features: what a table can do beyond holding rows. The layers below know of none by name.

**The model.** A feature is a `partition.feature.Feature`, and is built from three kinds of part.

- A *derived section* is a function of a node's own rows. Each replica keeps it up as it stores
  them, so it needs no log and no messages. A local index is one, and so is the schedule of expiry.
- A *trigger* sees each row that a leader writes, before and after. It may refuse the row, or have
  items sent through the outbox. A *backfill* shows it the rows that were there before it.
- An *applier* takes those items at the other end.

| Feature        | Derived  | Trigger                        | Applier                           |
|----------------|----------|--------------------------------|-----------------------------------|
| `local_index`  | entries  | checks types                   |                                   |
| `global_index` |          | checks types, and sends entries| the index's hidden table          |
| `expiry`       | schedule | revises expiries, in a backfill|                                   |
| `rekey`        |          | sends rows                     | the shadow table                  |

`history` needs none of these, since every copy records its changes as it applies them.
`transactions` brings its own messages, and holds rows back from readers and writers with *locks*.

**An example.** To keep a count of rows by city in another table, give a trigger whose `fire` yields
the old city as gone and the new one as present, a `Backfill` for it, and an applier. Then add the
feature to the list in `node.py`. Failover, moves, splits and flow control come with the outbox.

**Invariants.** A feature writes through a `Proposal`, or else only to a section that it derives. No
feature imports another, though both kinds of index build on `indexes`.

**Left out.** A feature cannot make one entry span two partitions.
"""
