"""Writes that take effect together or not at all."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardkv.internal.requests import drafts
from shardkv.internal.requests.dispatcher import Dispatcher, Draft, unwrap
from shardkv.values import Key
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expiry import Ttl
from shardkv_proto.limits import ATOMIC_BYTES_MAX, ATOMIC_WRITES_MAX
from shardkv_proto.records import Table


class Batch:
    """Collects writes to one hash key, which are sent when its `with` block ends without error."""

    def __init__(self, table: Table, request_id: str | None) -> None:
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

    def put(
        self,
        row: Mapping[str, Any],
        *,
        if_absent: bool = False,
        if_version: int | None = None,
        ttl: Ttl | None = None,
    ) -> None:
        self._add(drafts.put(self._table.schema, row, if_absent, if_version, ttl))

    def update(
        self,
        key: Key,
        *,
        set: Mapping[str, Any] | None = None,
        add: Mapping[str, int | float] | None = None,
        remove: Iterable[str] = (),
        upsert: bool = False,
        if_version: int | None = None,
        ttl: Ttl | None = None,
    ) -> None:
        self._add(drafts.update(self._table.schema, key, set, add, remove, upsert, if_version, ttl))

    def delete(self, key: Key, *, if_version: int | None = None) -> None:
        self._add(drafts.delete(self._table.schema, key, if_version))

    def _add(self, draft: Draft) -> None:
        position, body = draft[0], draft[2]
        if self._ended:
            raise InvalidRequest("the atomic batch has ended: write inside its `with` block")
        if not position.startswith(self._hash_key):
            raise InvalidRequest("an atomic batch stays within one hash key")
        if len(self._drafts) == ATOMIC_WRITES_MAX:
            raise InvalidRequest(f"the atomic batch limit is {ATOMIC_WRITES_MAX} writes")
        if self._size_bytes + len(position) + len(body) > ATOMIC_BYTES_MAX:
            raise InvalidRequest(f"the atomic batch limit is {ATOMIC_BYTES_MAX >> 20} MiB")
        if not self._drafts:
            schema = self._table.schema
            self._hash_key = schema.prefix(schema.decode(position)[: len(schema.hashed)])
        self._drafts.append(draft)
        self._size_bytes += len(position) + len(body)

    async def _end(self, dispatcher: Dispatcher, *, commit: bool) -> None:
        writes, self._drafts, self._ended = self._drafts, [], True
        if commit and writes:
            results = await dispatcher.write_many(self._table, writes, atomic=True, name=self._name)
            self.versions = [unwrap(result).version for result in results]
