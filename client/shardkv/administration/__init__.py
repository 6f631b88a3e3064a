"""The calls of `Database` that look after a cluster: health, backups, plans and tokens.

`Database` inherits them, so `db.status()` is `Administration.status`. As with the calls on rows,
each is written once, in `aio.py`, and `make blocking` generates `blocking.py` from it.

Most only make a command of `shardkv_proto.admin` from Python values, and return its answer. Longer
work belongs in `internal`.
"""
