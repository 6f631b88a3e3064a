"""Transactions, on the client's side. They are optimistic: nothing is held until the commit.

    handles.py   what callers hold, in both clients, apart from how it waits
    attempt.py   one run of a transaction: what it has read and written, and how it ends
    pending.py   a row as the transaction's own writes leave it
    scans.py     those writes laid over a scan, and the interval that the scan examined
    settling.py  asking for the outcome of a commit that was left in doubt

**One transfer.** The function gets two accounts, and puts both back.

1. Each get goes to the row's primary, with those of other callers. It comes back with the
   partition's stamp, which is noted.
2. The puts are checked and encoded in the caller's thread, and kept.
3. As the function returns, the notes and the writes go to the primary of the first write's row, the
   *home*, as one item of a request (`requests/commits.py`). The nodes do the rest.
4. If either account has changed since its stamp, the answer is a conflict. The client pauses,
   queues behind its own callers who want those rows (`requests/turns.py`), and runs the function
   again with a new `Attempt` of the same age.

What holds throughout:

- Nothing that a caller gets from a transaction rests on reads that were never true together. A
  result waits for the commit, and an exception for the same validation.
- A read repeats: it gives what it gave before, with the transaction's own writes, or a conflict.
- One commit keeps its request id and its home while it is in doubt. Only a conflict, which is a
  logged outcome, leads to another attempt.
- Writes are sent as they were given, so the nodes evaluate every condition and update. One that no
  read follows conflicts with nothing.

What is left out: reads come from no snapshot, so a function that is bound to conflict may first see
two rows that never went together.
"""
