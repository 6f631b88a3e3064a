"""What a node keeps: rows, logs and the results of writes, on a disk that it is given."""
