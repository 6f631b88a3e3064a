"""Everything that a node decides, with no I/O: production and the simulator run the same code.

`node.Node` is the way in. Beneath it, `requests` answers clients, `replication` keeps the copies
of a partition alike, `indexes` keeps indexes in step with them, and `storage` holds it all.
"""
