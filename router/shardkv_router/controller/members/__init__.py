"""The nodes: which are alive, which are slow, which fail together, and what time it is."""
