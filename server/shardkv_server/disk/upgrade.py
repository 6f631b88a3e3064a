"""Bringing a data file of format 1 up to date: its tombstones lie among its outbox records.

Each batch moves in one transaction, and only a file with no running sums is looked at. Those are
first written after this has ended, so a start that is cut short just carries on next time.
"""

from contextlib import suppress
from itertools import islice, takewhile

import lmdb

from shardkv_server.core.partition.effects import section_in_format_1
from shardkv_server.core.storage.sections import OUTBOX, TALLIES, TOMBSTONES
from shardkv_server.core.storage.store import PAGE_ITEMS
from shardkv_server.disk.environment import CORRUPTION, checked, with_checksum


def upgrade(file: lmdb.Environment) -> None:
    with suppress(*CORRUPTION):  # The node's first scrub finds that too, and sees to it.
        with file.begin() as reading:
            if _page(reading, TALLIES, TALLIES):
                return
        start = OUTBOX.prefix
        while start:
            with file.begin(write=True) as writing:
                start = _move_tombstones(writing, start)


def _move_tombstones(writing: lmdb.Transaction, start: bytes) -> bytes:
    """Returns where to go on, if anywhere."""
    page = _page(writing, OUTBOX.prefix, start)
    for key, record in page:
        if (value := checked(key, record)) and section_in_format_1(value) == TOMBSTONES:
            moved = TOMBSTONES.prefix + key[1:]
            writing.put(moved, with_checksum(moved, value))
            writing.delete(key)
    return page[-1][0] + b"\0" if page else b""


def _page(transaction: lmdb.Transaction, prefix: bytes, start: bytes) -> list[tuple[bytes, bytes]]:
    cursor = transaction.cursor()
    if not cursor.set_range(start):
        return []
    items = ((bytes(key), bytes(record)) for key, record in islice(cursor, PAGE_ITEMS))
    return list(takewhile(lambda item: item[0].startswith(prefix), items))
