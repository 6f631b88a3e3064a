"""Transactions over several tables, on the real client core and real nodes.

Every attempt is recorded, with what it read and wrote and what its caller was told. Two judges
that share nothing then go over the records.

- `replay` runs each attempt that committed against the true rows just below its version. It must
  read what it read, and leave what the cluster left. No other attempt may have left a trace.
- The list-append checker knows no versions, and sees only what clients saw, in real time.

`simulation` does that under seeded faults. `stage` plays one story at a time, holding back the
messages that it names, for the crashes at each step and for the rules that chance seldom tests.
"""
