"""Breaks a throwaway cluster under load, and checks what its clients saw. See `docs/chaos.md`.

A run has three parts that know nothing of each other, so any of one goes with any of another.

- A *fault* is a context manager that breaks something on entry and mends it on exit. Cuts are made
  in the relays of `network`. The guarantees cover one bad machine at a time, so each fault of
  `bad_machine` begins in a healthy cluster, and no other joins it.
- A *workload* has `create`, `step` and `check`. It records what its clients were told, and judges
  that afterwards, by itself or with `linearizability` or `serializability`.
- The `operator` splits, merges and moves partitions throughout.

A write whose outcome is unknown stays open: it may take effect at any later time, or never. A run
in which too little happened fails, and so does a search that runs out of steps.

What is left out: SIGKILL leaves the page cache intact, so nothing here tests syncing. Real
processes race, so a seed repeats the schedule of faults, and not the history.
"""
