"""One atomic write in the making."""

from collections.abc import Callable
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from shardkv_proto.records import Partition, Record, encode_record, key_of

WRITE_BYTES_MAX = 512_000
_FRAMING_BYTES = 160  # What a store may add to each change: its path, twice, and a header.
_RECORD_BYTES_MAX = 32_000  # The change that fills a write still goes into it.


class Edit:
    def __init__(self) -> None:
        self.changes: dict[str, bytes] = {}
        self.reasons: dict[str, str] = {}
        self.size_bytes = 0  # It grows with every change.

    @property
    def full(self) -> bool:
        return self.size_bytes > WRITE_BYTES_MAX - _RECORD_BYTES_MAX

    def put(self, record: Record, reason: str) -> None:
        self._change(key_of(record), encode_record(record), reason)

    def put_private(self, key: str, record: Struct, reason: str) -> None:
        """Write a record that the controller keeps for itself, outside the map."""
        self._change(key, encode_record(record), reason)

    def delete(self, record: Record, reason: str) -> None:
        self._change(key_of(record), b"", reason)

    def delete_private(self, key: str, reason: str) -> None:
        self._change(key, b"", reason)

    def revise(self, old: Partition, new: Partition, reason: str) -> None:
        """Write the next version of a partition's record, if it differs."""
        if new != old:
            self.put(replace(new, version=old.version + 1), reason)

    def _change(self, key: str, data: bytes, reason: str) -> None:
        self.changes[key], self.reasons[key] = data, reason
        self.size_bytes += len(data) + _FRAMING_BYTES


AllocateIds: TypeAlias = Callable[[Edit, int], int]  # Gives the first of so many new ids.
