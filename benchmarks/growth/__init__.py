"""What growth costs: in rows, partitions, nodes, moves and indexes. This is `make bench-growth`."""
