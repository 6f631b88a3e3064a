"""Designs a table from a sample of its rows and the ways they are read, with no cluster.

**The model.** `sample` holds the rows, `columns` measures them, and `recorded` adds what a live
table's traffic and history show. `candidates` proposes keys from the access patterns, `indexing`
gives each its indexes, and `replay` tries each on the controller's own layout. `advice` chooses
one. `reasons`, `cautions` and `commands` put it in words, which `text` and `report` show.

**An example.** Posts have an id, a user and a time, and are read as a user's latest. A range on the
time would send every write to its last partition. A hash of the id would spread the writes, but a
read would visit every partition. A hash of the user, sorted by time, spreads the writes and reads
one partition, so it wins. The id ends the key, since a user may post twice at one time.

**Invariants.**

- No key is recommended that would overwrite rows: uniqueness is counted over them all.
- No field that updates change enters a key. A live table's key gains a field only on the user's
  word, since history can show that a field changes, but not that it never does.
- A live table keeps a sound key, if that and its indexes serve every read.
- No command runs a plan.
- Memory does not grow with the number of rows.

**Left out.** It changes nothing, and only prints commands. It finds no transactions in a history,
where a batch of puts looks the same. Hot spots in a running cluster are found by
`shardkv_router.monitoring.hotspots`.
"""
