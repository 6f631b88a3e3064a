"""The data file and the log of a node, and the directory that holds them."""
