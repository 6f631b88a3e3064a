"""How keys, rows and index entries become bytes. `docs/formats.md` has the specification.

A table's `schema` turns a key into a *position*, from the order-preserving encodings in `keys`.
Positions decide everything about placement: a partition is an interval of them, and a scan reads
them in order. `salts` move a hot key's positions to several buckets, and `counters` stripe a row.

    {"user": "ada", "n": 2}    position: hash("ada"), "ada", 2    body: the row as MessagePack

`rows` encodes bodies, with `decimals` and numpy's `scalars`, and puts a version and an `expiry` in
front once they are stored. `indexes` gives a row's entries, through the `elements` of its lists.
`text` and `shell` read and write values as people type them.

Equal values have one encoding as a key, whoever encodes them. Nodes check that by encoding again.
"""
