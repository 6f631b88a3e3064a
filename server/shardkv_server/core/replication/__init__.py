"""Primary-backup replication with an in-sync set. `docs/architecture.md` gives the rules.

Events only change state and wake a partition. Its role's `advance` then does whatever that state
calls for, so a lost, repeated or late message needs no handling of its own.
"""
