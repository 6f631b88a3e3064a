"""The transactional outbox, by which a partition's writes reach other tables at least once.

A row's undelivered items are its outbox record, which is logged with the write and stored beside
the row. So they follow the row through failovers, moves and splits, and a new primary only has to
read them. A delivered item stays in the record until that is next written, and may be delivered
again.

`queue` holds a leader's items, and `sender` sends them in batches. At the other end `applier`
proposes them, and the last writer wins, by version. A delete leaves a tombstone, so that an older
item that arrives late is ignored. `tombstones` removes it once no such item can come.

A transaction's *commit records* are items too. They have a sender of their own, and go to the
partition's locks instead of an applier.
"""
