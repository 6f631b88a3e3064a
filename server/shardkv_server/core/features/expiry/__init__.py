"""Rows that expire.

A row is *due* once cluster time, as the node that looks at it counts it, has reached its expiry.
Counts differ a little, and the time may be stepped back, so that proves nothing to the next
primary. A row has *expired* once its deletion has committed, and only stale reads say that a row is
gone before then.
"""
