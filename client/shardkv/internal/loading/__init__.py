"""Loading many rows, for `table.load` and the command line's `import`.

A load has two steps. First every row is checked as a node would check it, and put on a `Stage`,
which sorts them on disk and so finds repeated keys. Only then is anything written. So a bad row
writes nothing, and what is written is what was checked, even if its source has changed.

`frames` and `arrow` turn columns into rows, and `expiry` is the field in which a file keeps a row's
expiry. None of them imports pandas or pyarrow until it is handed something that needs it.

The writing is not atomic. Each row replaces any with its key, so a load can be run again.
"""
