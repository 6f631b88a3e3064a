"""Writes that take effect together or not at all."""

from collections.abc import Mapping
from typing import Any, Generic, Unpack

from shardkv.internal.handles import Handle
from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import Dispatcher, Draft
from shardkv.values import DeleteOptions, Key, PutOptions, R, UpdateOptions
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import ATOMIC_BYTES_MAX, ATOMIC_WRITES_MAX
from shardkv_proto.operations import Write


class Batch(Generic[R]):
    """Collects writes to one hash key, which are sent when its `with` block ends without error."""

    def __init__(self, table: Handle[R], request_id: str | None) -> None:
        if not table.schema.hashed:
            raise InvalidRequest(
                f"an atomic batch needs a hash key, and {table.name!r} is a range table"
            )
        self.versions: list[int] = []  # Of each write, once the batch has taken effect.
        self._table = table
        self._name = drafts.name(request_id)
        self._drafts: list[Draft] = []
        self._hash_key = b""
        self._size_bytes = 0
        self._ended = False

    def put(self, row: R | Mapping[str, Any], **options: Unpack[PutOptions]) -> None:
        self._add(drafts.put(self._table.schema, self._table._fields(row), **options))

    def update(self, key: Key, **options: Unpack[UpdateOptions]) -> None:
        self._add(drafts.update(self._table.schema, key, **options))

    def delete(self, key: Key, **options: Unpack[DeleteOptions]) -> None:
        self._add(drafts.delete(self._table.schema, key, **options))

    def _add(self, draft: Draft) -> None:
        position = draft[0]
        size_bytes = len(position) + Write(0, *draft).size_bytes
        if self._ended:
            raise InvalidRequest("the atomic batch has ended: write inside its `with` block")
        if not position.startswith(self._hash_key):
            raise InvalidRequest("an atomic batch stays within one hash key")
        if len(self._drafts) == ATOMIC_WRITES_MAX:
            raise InvalidRequest(f"the atomic batch limit is {ATOMIC_WRITES_MAX} writes")
        if self._size_bytes + size_bytes > ATOMIC_BYTES_MAX:
            raise InvalidRequest(f"the atomic batch limit is {ATOMIC_BYTES_MAX >> 20} MiB")
        if not self._drafts:
            schema = self._table.schema
            self._hash_key = schema.prefix(schema.decode(position)[: len(schema.hashed)])
        self._drafts.append(draft)
        self._size_bytes += size_bytes

    async def _end(self, dispatcher: Dispatcher, *, commit: bool) -> None:
        writes, self._drafts, self._ended = self._drafts, [], True
        if commit and writes:
            table = self._table
            results = await dispatcher.write_many(
                table.record, writes, atomic=True, name=self._name
            )
            self.versions = [table._outcome(result).version for result in results]
