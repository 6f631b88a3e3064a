"""Filling a table's heir: the hidden table, with other salts or another key, that will replace it.

The rows travel as the entries of a global index do, through the outbox of each source partition.
"""
