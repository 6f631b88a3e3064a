"""Replication: keeping the copies of a partition alike. Entries and keys are opaque here.

**The model** is primary-backup with an in-sync set, as in PacificA and Kafka. The controller writes
who is a partition's *primary*, under which *epoch*, and which replicas are *in sync*. That record
is the only consensus. The primary appends entries to a log, and sends them to its *followers*. An
entry *commits* once every member of the set has synced it, and is then applied to the state
machine.

Unlike Raft, a commit waits for all members and not for a majority. In return any member can take
over, and the controller's word is enough. A member that fails is dropped from the set, which never
falls below a majority of the copies.

**An example.** Replicas a, b and c are in sync, and a leads epoch 1.

    a appends 7@1, and sends it to b and c      Append
    b and c sync it                             Ack: a commits 7, and answers its caller
    a appends 8@1. It reaches b, and a dies
    the controller appoints c, in epoch 2
    c asks how far the others' logs are         Prepare
    b and c wait out their leases to a          Promise: b has 8@1, so c takes it too
    c appends 9@2, which is empty               once that commits, so has 8, and c has taken over

Entry 8 commits although its caller never heard. That is why a write can be in doubt, and why the
layer above logs each outcome under a request id. `tests/replication/scripts` plays this story and
others, a message at a time.

**The modules.** `replica` gives a `copy` the role that the epoch calls for: `primary` or
`follower`. A primary has a `tracker` for each follower, a `membership` that says whom it waits for,
a `takeover` to begin with, and a `comparison` of the copies' sums. A follower that lacks keys is a
`learner` too, and a node's learners share their `pacing`. `lease` lets a primary read without a
round trip, `seal` stops it for a split, `delays` finds slow nodes, and `registration` finds that a
node's own directory has gone back in time.

**Invariants.** `docs/architecture.md` has all eleven rules, and the tests that break each.

- An index and an epoch name one entry, and with it all before it.
- Every member of the in-sync set has every committed entry. So does a replica before it joins.
- Nothing is promised in a message before it is on disk.
- No primary takes over while another may still hold a lease.

Events only change state and wake a partition. Its role's `advance` then does whatever that state
calls for, so a lost, repeated or late message needs no handling of its own.

**Left out.** There are no elections here, no witnesses, and no reads from followers but stale ones.
Nor are there snapshots to ship: a learner fetches pages of keys while it follows the log.
"""
