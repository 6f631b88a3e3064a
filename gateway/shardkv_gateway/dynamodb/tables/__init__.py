"""The calls on tables.

A table's key and indexes are the record's own, so there is nothing to keep in step. The rest, which
no node acts on, is in the record's settings: the billing mode and capacities, and for each index
its projection.

- `definitions` has the requests, and checks that a key or an index makes sense.
- `changes` creates, updates and deletes. A table is created whole, indexes and all, in one command.
- `descriptions` reads a record back, whichever API made it.
- `tags`, `recovery` and `extras` answer what tools such as Terraform ask about every table.
"""
