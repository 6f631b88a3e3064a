"""Reading rows from files, and writing them to files."""
