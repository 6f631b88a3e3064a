"""The log file: numbered batches, appended and synced one transaction each."""

from collections.abc import Iterator

import lmdb

from shardkv_server.core.storage.journal import LogWrite
from shardkv_server.disk.environment import checked, with_checksum

_BATCHES = b"b"
_DELETES_MAX = 16  # With each append, so that trimming a segment stalls no write.


def _key(sequence: int) -> bytes:
    return _BATCHES + sequence.to_bytes(8)


class LogFile:
    """Each batch begins with the number of the oldest that counts; older ones go at leisure."""

    def __init__(self, environment: lmdb.Environment) -> None:
        self._environment = environment
        self._keep_from = 0
        self._deleted_to = 0

    def batches(self) -> Iterator[tuple[int, bytes | None]]:
        """Every batch with its number, or None for one that is damaged or missing."""
        with self._environment.begin() as transaction:
            cursor = transaction.cursor()
            if not cursor.set_range(_BATCHES):
                return
            self._deleted_to = int.from_bytes(cursor.key()[len(_BATCHES) :])
            cursor.last()
            last = int.from_bytes(cursor.key()[len(_BATCHES) :])
            newest = checked(cursor.key(), cursor.value())
            if newest is None:
                yield last, None
                return
            self._keep_from = int.from_bytes(newest[:8])
            for sequence in range(max(self._keep_from, 1), last + 1):
                value = checked(_key(sequence), transaction.get(_key(sequence)) or b"")
                yield sequence, value and value[8:]

    def write(self, write: LogWrite) -> None:
        """Blocks until the batch is on disk."""
        key = _key(write.sequence)
        self._keep_from = max(self._keep_from, write.keep_from)
        record = with_checksum(key, self._keep_from.to_bytes(8) + write.data)
        old = range(self._deleted_to, min(self._keep_from, self._deleted_to + _DELETES_MAX))
        with self._environment.begin(write=True) as transaction:
            transaction.put(key, record)
            for sequence in old:
                transaction.delete(_key(sequence))
        self._deleted_to += len(old)
