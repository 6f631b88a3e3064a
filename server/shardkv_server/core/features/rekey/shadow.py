"""Rows, as they reach a shadow table's partition: late, repeated and out of order.

Versions compare only within one source row. So a place keeps a tombstone for each source row that
has left it, with the version that it left at. The stripes of a counter come to one place, and there
each stripe's tombstone holds its latest state. All are dropped after the cutover.
"""

from xxhash import xxh3_128_digest

from shardkv_proto.encoding.counters import check_stripe, total_of
from shardkv_proto.encoding.rows import (
    HEADER,
    encode_row,
    expiry_of,
    fields_of,
    is_due,
    outlives,
    stored_row,
    version_of,
)
from shardkv_proto.encoding.salts import salt_of, salted, unsalted
from shardkv_proto.errors import InvalidRequest, Unavailable
from shardkv_proto.records import Table
from shardkv_server.core.features.rekey.collisions import Collisions
from shardkv_server.core.partition.outbox.messages import MayMakeWay, OutboxItem
from shardkv_server.core.partition.proposal import Proposal
from shardkv_server.core.storage.sections import TOMBSTONES


class ShadowApplier:
    def __init__(self, source: Table, shadow: Table, now_ms: int, collisions: Collisions) -> None:
        self._collisions = collisions
        self._source, self._shadow, self._now_ms = source, shadow, now_ms

    def apply(self, proposal: Proposal, item: OutboxItem) -> None:
        place, origin, source = item.key, item.position, self._source
        # A stored row, or a bare header for one that has gone.
        state = item.row if item.present else stored_row(item.version, b"")
        if not state or version_of(state) <= version_of(_tombstone(proposal, place, origin)):
            return
        plain = unsalted(source.salts, origin)
        salt = salt_of(source.salts, plain) if source.counters else None
        if salt or not item.present:
            _bury(proposal, place, origin, state)
        old = proposal.row(place)
        if salt:
            stripes = [_tombstone(proposal, place, stripe) for stripe in salt.spread(plain)]
            live = [stripe for stripe in stripes if len(stripe) > HEADER.size]
            self._put(proposal, place, old, total_of(source.schema, live) or None)
            return
        if old and (holder := self._origin_of(old, origin)) != origin:
            if not item.present or is_due(state, self._now_ms, source.ttl_field):
                _bury(proposal, place, origin, state[: HEADER.size])
                return
            self._check_vacant(proposal, item, holder, old)
            _bury(proposal, place, holder, old[: HEADER.size])
        elif old and not _supersedes(state, old):
            return
        self._put(proposal, place, old, self._canonical(state) if item.present else None)

    def _check_vacant(
        self, proposal: Proposal, item: OutboxItem, holder: bytes, old: bytes
    ) -> None:
        """Two rows may have one key only if one of them has expired."""
        if not self._now_ms and (expiry_of(old) or expiry_of(item.row)):
            raise Unavailable("one of two rows with the same key may have expired")
        if not is_due(old, self._now_ms, self._source.ttl_field):
            rows = " and ".join(map(self._source.schema.name_row, (holder, item.position)))
            key = self._shadow.schema.name_row(item.key)
            left = {
                origin: version_of(_tombstone(proposal, item.key, origin))
                for origin in (holder, item.position)
            }
            is_certain = self._collisions.is_certain(
                self._source, self._shadow.layout, item.key, left
            )
            raise (InvalidRequest if is_certain else MayMakeWay)(
                f"rows {rows} would both get the key {key}"
            )

    def _origin_of(self, stored: bytes, presumed: bytes) -> bytes:
        schema = self._source.schema
        if schema == self._shadow.schema:
            return presumed
        return salted(self._source.salts, schema.position(schema.key_of(fields_of(stored))))

    def _canonical(self, stored: bytes) -> bytes:
        """A field that becomes a float or decimal key column must be spelled as a key is."""
        schema = self._shadow.schema
        if all(column.type not in ("float", "decimal") for column in schema.columns):
            return stored
        return stored[: HEADER.size] + encode_row(schema, fields_of(stored))[1]

    def _put(self, proposal: Proposal, place: bytes, old: bytes | None, new: bytes | None) -> None:
        if new and self._shadow.counters:
            check_stripe(self._shadow, place, new[HEADER.size :])
        proposal.version = max(proposal.version, version_of(new or b""))
        proposal.put_row(place, old, new)


def _supersedes(state: bytes, old: bytes) -> bool:
    """A change of TTL leaves the version alone. The later expiry wins, whichever comes first."""
    if version_of(state) == version_of(old):
        return len(state) > HEADER.size and outlives(state, old)
    return version_of(state) > version_of(old)


def _tombstone(proposal: Proposal, place: bytes, origin: bytes) -> bytes:
    return proposal.record(TOMBSTONES, _key(place, origin)) or b""


def _bury(proposal: Proposal, place: bytes, origin: bytes, state: bytes) -> None:
    proposal.put(TOMBSTONES, _key(place, origin), state)


def _key(place: bytes, origin: bytes) -> bytes:
    """It lies right after its place, and so in the same partition."""
    return place + b"\0" + xxh3_128_digest(origin)
