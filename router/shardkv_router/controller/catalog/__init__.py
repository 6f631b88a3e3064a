"""What users create by name: tables, their indexes, and access tokens.

**The model.** Each command either adds its change to the next write, or finds the change in the map
and answers. `tables` checks a new table and lays it out, `versions` says where its row versions
begin, and `restoring` adapts the description in a backup. `history` keeps holds, and drops retired
layouts. `properties` has tags and protection. `dropping`, `expiry`, `indexing`, `renaming` and
`tokens` do as they say.

**An example.** `index create` makes a global index on a table of two partitions, 2 and 3.

    write 1      the table lists the index as building. A hidden table will hold its entries
    answer       the next decision finds the index, with this command's idempotency token
    heartbeats   `Built` from the primaries of 2 and 3, as each ends its backfill
    write 2      the index is ready

A retry gets the same answer. Another command for that name is told that the index exists.

**Invariants.**

- Tables, layouts, indexes and partitions take their ids from one counter, so none is used twice.
- A table exists once its own record does, which is written last. Partitions with no table are
  deleted.
- A hidden table is dropped or renamed in the same write as its owner.
- A table's indexes cannot change while it is salted or rekeyed.

**Left out.** The nodes backfill an index, and the client loads a restore or a clone. Neither is a
plan: they need no approval, any number run at once, and their state is a field of the table.
"""
