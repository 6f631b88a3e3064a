"""A change, as callers see it."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Generic, Literal, TypeAlias

from shardkv.internal.history.cursors import Cursors
from shardkv.internal.history.merge import Merged
from shardkv.values import R
from shardkv_proto.encoding.keys import KeyValue
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.versions import time_of

KindName: TypeAlias = Literal["insert", "update", "delete", "expire"]

_KINDS: tuple[KindName, ...] = ("insert", "update", "delete", "expire")  # As `ChangeKind` has them.
_UNREAD: Any = object()


class Change(Generic[R]):
    """Its rows are decoded when first read, so one that does not fit a model stops no feed."""

    __slots__ = ("_cursors", "_decode", "_merged", "_new", "_old", "kind", "table", "version")

    def __init__(self, merged: Merged, cursors: Cursors, decode: Callable[[bytes], R]) -> None:
        self.table: str = merged.share.table.name
        self.kind: KindName = _KINDS[merged.record.kind]
        self.version: int = merged.record.version
        self._merged, self._cursors, self._decode = merged, cursors, decode
        self._old: R | None = _UNREAD
        self._new: R | None = _UNREAD

    @property
    def old(self) -> R | None:
        """The row before. None for an insert."""
        if self._old is _UNREAD:
            self._old = self._decode(stored) if (stored := self._merged.record.old) else None
        return self._old

    @property
    def new(self) -> R | None:
        """The row after. None for a delete or an expiry."""
        if self._new is _UNREAD:
            self._new = self._decode(stored) if (stored := self._merged.record.new) else None
        return self._new

    @property
    def schema(self) -> Schema:
        """The columns of `key`: the table's at the time, in the order that the feed began with."""
        opened, then = self._merged.share.table.schema, self._merged.share.layout.table.schema
        return opened if opened is then or set(opened.names) == set(then.names) else then

    @property
    def key(self) -> tuple[KeyValue, ...]:
        then, wanted = self._merged.share.layout.table.schema, self.schema
        key = then.decode(self._merged.record.position)
        if wanted is then:
            return key
        return tuple(wanted.key_of(dict(zip(then.names, key, strict=True))))

    @property
    def time(self) -> datetime:
        return time_of(self.version)

    @property
    def ends_version(self) -> bool:
        """No later change of this feed has the same version, so a mirror is now consistent."""
        return self._merged.place.ends_version

    @property
    def cursor(self) -> str:
        """As `since`, it gives exactly the changes after this one."""
        return self._cursors.encode(self._merged.place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Change) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"<Change {self.kind} {self.table} {self.key!r} at version {self.version}>"

    def _identity(self) -> tuple[object, ...]:
        return self.table, self._merged.record
