"""Storage: one ordered space of keys, and a write-ahead log. It knows nothing of what they mean.

**The model.** It is an LSM tree of one level. `Store.put` writes to a memtable, and reads see the
memtable over the data file. Twice a second, or when it is full, the memtable is sorted and written
in one LMDB transaction, a *checkpoint*. What must survive a crash before then goes to the
write-ahead log, which all partitions share, so that one sync serves them all.

    put(k, 1)   put(k, 2)   begin_checkpoint   put(k, 3)   finish_checkpoint
    get: 1      get: 2      get: 2             get: 3      get: 3, and the file has 2

Each key costs a look-up in the file, for its tally, and may dirty a page of its own. Keys that come
in order cost neither: `put_many` takes them as a *run*, with one search for all.

- `sections` declares what each first byte of a key holds, and how that is copied and deleted.
- `store` and `memtable` read and write keys. `tallies` keeps running sums of them, by which
  scrubbing tells that a record has been lost.
- `wal` is the log on disk, and `entries` one partition's part of it in memory.
- `deletions` deletes ranges of keys in the background.
- `prefetch` lets a step wait for cold records without holding up the others.
- `space` tells how near the disk is to being full.

**Invariants.**

- A checkpoint is taken between two steps of the core, so the data file always shows a state that
  the core was once in. Keys that are put in one step are stored together, or not at all.
- The log drops an entry only once the data file has its effect.
- Every value that is returned has passed its checksum, unless the reader asked otherwise.

**Left out.** There is no I/O here: the driver writes what `begin_sync` and `begin_checkpoint` give
it. There are no levels to merge, since LMDB updates in place, and no snapshots: the
past is kept in keys of its own.
"""
