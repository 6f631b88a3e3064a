"""What growth costs: in rows, partitions, nodes and moves. This is `make bench-growth`."""
