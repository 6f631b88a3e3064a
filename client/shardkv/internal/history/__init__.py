"""Reading the past: snapshots, reads at a version, and the change feed.

A version is a time, in microseconds, and means the same in every partition. Once a primary has
answered "as of T", it never commits at or below T. So the client needs no coordinator:

- A **snapshot** is only a version: the highest clock of its tables' primaries (`primaries`). Gets
  and scans carry it, and go to the layout that the table had then (`requests.placing`). One that
  stays open for long keeps a hold, so that nodes do not trim what it needs (`snapshots`).
- The **feed** asks each primary for its changes after a place, and each answer says how far it is
  complete. Whatever lies below the lowest of those can be given out, in order (`merge`).

For example, a feed has read through version 10, and waits at two nodes. Node A answers with a
change at 15. Node B may yet hold one at 12, so the feed asks B to close through 15. B answers with
nothing, and only then does the caller get A's change.

What holds throughout:

1. Changes come in order of version, table id and stored position. A version lies within one
   layout, so that order never changes, and a cursor is a place in it (`cursors`).
2. A table is followed by its id, so no answer mixes two tables that had one name.
3. An answer is whole, or else an error. Only a node knows what it has trimmed, so it judges.
4. When the map changes, the feed forgets all that it has not given out, and asks again.

`snapshots` and `feed` need a connection, for names and holds. The rest is part of the client's
core, with no I/O or clock of its own.

What is left out: indexes have no history, and the feed gives no totals of counters.
"""
