"""Bringing a data file of format 1 up to date: its tombstones lie among its outbox records.

Each batch moves in one transaction, and only a file with no running sums is looked at. Those are
first written after this has ended, so a start that is cut short just carries on next time.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile

import lmdb

from shardkv_server.core.partition.effects import section_in_format_1
from shardkv_server.core.storage.sections import DELETIONS, OUTBOX, TALLIES, TOMBSTONES, KeyRange
from shardkv_server.core.storage.store import PAGE_ITEMS, Item
from shardkv_server.disk.environment import CORRUPTION, checked, with_checksum


def upgrade(file: lmdb.Environment) -> None:
    with suppress(*CORRUPTION):  # The node's first scrub finds that too, and sees to it.
        with file.begin() as reading:
            if any(_items(reading, TALLIES, TALLIES)):
                return
            deletions = _items(reading, DELETIONS.prefix, DELETIONS.prefix)
            doomed = [(key[1:], checked(key, record) or b"") for key, record in deletions]
        start = OUTBOX.prefix
        while start:
            with file.begin(write=True) as writing:
                start = _move_tombstones(writing, start, doomed)


def _move_tombstones(writing: lmdb.Transaction, start: bytes, doomed: list[KeyRange]) -> bytes:
    """Returns where to go on, if anywhere. A range deletion would miss those that had moved."""
    page = list(islice(_items(writing, OUTBOX.prefix, start), PAGE_ITEMS))
    for key, record in page:
        if (value := checked(key, record)) and section_in_format_1(value) == TOMBSTONES:
            if not any(low <= key < high for low, high in doomed):
                moved = TOMBSTONES.prefix + key[1:]
                writing.put(moved, with_checksum(moved, value))
            writing.delete(key)
    return page[-1][0] + b"\0" if page else b""


def _items(transaction: lmdb.Transaction, prefix: bytes, start: bytes) -> Iterator[Item]:
    cursor = transaction.cursor()
    items = ((bytes(key), bytes(record)) for key, record in cursor)
    return takewhile(
        lambda item: item[0].startswith(prefix), items if cursor.set_range(start) else ()
    )
