"""Paths, conditions, updates and projections: one tree, and one way to evaluate it.

Every API compiles what its callers write to the tree, and nodes see nothing else. Where two APIs
differ, they differ in the trees that they make. In Python a missing field equals None, so

    ("attrs.colour", "!=", None)

becomes

    Not(Compare("=", Default(Path(("attrs", "colour"), "attrs.colour"), null), (null,)))

while the evaluator itself holds that a missing value equals nothing at all.

- `tree` has the nodes, and `paths` finds a path's value in a row.
- `operands` works out values, `comparisons` and `equality` compare them, and `conditions` tests
  rows.
- `updates` changes a row, and `projections` picks parts of one.

A condition never fails on a row: values that cannot be compared do not match. An update does fail,
with an `InvalidRequest` that names the field and has a code, and then it has changed nothing that
is stored. Both are checked against their limits once, before any row is read.
"""
