"""Getting reads and writes to the nodes that can answer them, in batches."""
