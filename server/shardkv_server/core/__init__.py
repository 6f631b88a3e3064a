"""Everything that a node decides, with no I/O: production and the simulator run the same code.

`node.Node` is the way in. Each layer imports only from those below it, and opens with a lesson.

    requests      admits what clients and routers ask, and answers it
    features      local and global indexes, expiry, rekeying, history and transactions
    partition     what entries mean: proposing, applying, the outbox, locks and idempotency records
    replication   keeps the copies of a partition alike. Entries and keys are opaque to it
    storage       sections of keys, the memtable, the write-ahead log and range deletion
    runtime       what the driver gives the core, and takes from it
"""
