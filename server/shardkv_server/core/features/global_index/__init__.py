"""Secondary indexes. `docs/indexes.md` says how they stay right.

A local index (`local`) is derived by every replica from the rows that it stores. A global one is a
hidden table: a row's primary logs updates to its `outbox`, a `courier` carries them, `intake` logs
them in the index's partitions, and `tombstones` keeps late ones from undoing later ones. `upkeep`
runs a primary's part in all this, builds included.
"""
