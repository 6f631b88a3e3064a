"""Rows that expire.

A row is *due* once the clock of the node that looks at it has reached its expiry. Clocks disagree,
so that proves nothing to the next primary. A row has *expired* once its deletion has committed, and
only stale reads say that a row is gone before then.
"""
