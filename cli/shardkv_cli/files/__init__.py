"""Reading rows from files, and writing them to files. Nothing here needs a cluster.

with open_source(path) as source:
    reader = open_reader(source, ReadOptions(rows_max=100_000))
    for row in read_rows(source, reader): ...
"""
