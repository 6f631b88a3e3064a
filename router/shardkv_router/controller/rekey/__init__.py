"""Salting a key and changing the key, which are one operation: an online change of layout.

**The model** is that of gh-ost. Either gives rows new positions, so the table is copied into a
hidden shadow table. Its primaries backfill the rows that they have, and forward new writes through
their outboxes. Then a short cutover swaps the layouts. `planning` checks the command and makes the
plan, `shadow` lays out the new records, and `runner` runs the plan.

**An example.** Table t has partitions 2 and 3, and its new key has been approved.

    write 1      the shadow table t/+next is created, and t's record points to it
    heartbeats   `Copied` from the primaries of 2 and 3: their backfills are done
    write 2      t is sealed, under the number 57. Clients wait and retry
    heartbeats   `Copied` with seal 57 from both: the shadow table has every write
    write 3      t takes the shadow table's layout and indexes, and the plan is done. Its old
                 layout is *retired*: it stays, sealed, in a hidden table, to answer for the past

If the second heartbeats take over 2 s, the seal is lifted, and the next has another number.

**Invariants.**

- The cutover needs a report from every partition, under the seal that stands.
- A sealed partition reports only once it holds no lock and owes no commit record.
- Until then the table is untouched, so a failure or a cancel only drops the shadow table.
- The table keeps its id and name. Its versions go on from above the old layout's ceiling.
- The map says how far it has got, and primaries repeat their reports, so any controller carries on.

**Left out.** This seal is not that of a split. A split's is a flag on one or two partitions: it
ends their logs, and lapses with the controller. This one is a number on the table, so that a single
record stops thousands of partitions, and it waits for their outboxes to drain.
"""
