"""Salted hash keys, whose rows lie in several buckets.

A key gives a row its plain position. If its hash key is salted, the row is kept at that position
with a bucket's eight bytes in place of the hash. Cursors and index entries hold plain positions, so
salting changes no order that a caller can see.
"""

from collections.abc import Sequence

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from shardkv_proto.encoding.schema import HASH_BYTES

BUCKETS_MAX = 64
SALTED_KEYS_MAX = 16  # Of one table.


class Salt(Struct, frozen=True):
    prefix: bytes  # Of the key's plain positions: its hash, and then its values.
    buckets: tuple[bytes, ...]

    def spread(self, position: bytes) -> list[bytes]:
        """A plain position in every bucket. For a counter, these are its stripes."""
        return [bucket + position[HASH_BYTES:] for bucket in self.buckets]

    def pick(self, position: bytes, chooser: bytes) -> bytes:
        return self.buckets[xxh3_64_intdigest(chooser) % len(self.buckets)] + position[HASH_BYTES:]


def salt_of(salts: Sequence[Salt], plain: bytes) -> Salt | None:
    for salt in salts:
        if plain.startswith(salt.prefix):
            return salt
    return None


def salted(salts: Sequence[Salt], plain: bytes) -> bytes:
    """Where a row is kept. Its sort key chooses the bucket."""
    salt = salt_of(salts, plain)
    return salt.pick(plain, plain[len(salt.prefix) :]) if salt else plain


def unsalted(salts: Sequence[Salt], position: bytes) -> bytes:
    for salt in salts:
        is_its_key = position.startswith(salt.prefix[HASH_BYTES:], HASH_BYTES)
        if is_its_key and position[:HASH_BYTES] in salt.buckets:
            return salt.prefix[:HASH_BYTES] + position[HASH_BYTES:]
    return position
