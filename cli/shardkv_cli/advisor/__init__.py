"""Advice on keys, from data and with no cluster.

`hotspots` names what is wrong with live traffic. The rest designs a table: `sample` holds the rows,
`columns` measures them, `candidates` proposes keys, `replay` tries each on the real partitioner,
and `advice` chooses one and says why.
"""
