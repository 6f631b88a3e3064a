"""The two LMDB files of a node, and the directory that holds them."""
