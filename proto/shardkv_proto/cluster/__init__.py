"""What routers and nodes agree on to run a cluster.

`clustermap` is the records of `shardkv_proto.records` at one revision. Nodes read the controller's
decisions there, and send it heartbeats and requests (`control`) and readings of their `clock`.
`plans`, `backups` and `recovery` are what an operator's longer commands are made of, and `audit`
is what is kept of each. `host` tells which members share a machine.
"""
