"""Designs a table from a sample of its rows and the ways they are read, with no cluster.

**The model.** `sample` holds the rows, and `columns` measures them. `candidates` proposes keys from
the access patterns, and `replay` tries each on the controller's own layout. `advice` chooses one
and says why, and `commands` and `report` write that down.

**An example.** Posts have an id, a user and a time, and are read as a user's latest. A range on the
time would send every write to its last partition. A hash of the id would spread the writes, but a
read would visit every partition. A hash of the user, sorted by time, spreads the writes and reads
one partition, so it wins. If a user posts twice at one time, the id is added to the key.

**Invariants.**

- No key is recommended that would overwrite rows: uniqueness is counted over them all.
- Memory does not grow with the number of rows.

**Left out.** It changes nothing, and only prints commands. Hot spots in a running cluster are found
by `shardkv_router.monitoring.hotspots`.
"""
