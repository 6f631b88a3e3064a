"""Making and revoking a secured cluster's tokens."""

import reprlib
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

from shardkv.internal.connection import Connection
from shardkv.values import NewToken
from shardkv_proto import access, admin
from shardkv_proto.access import Role
from shardkv_proto.encoding.expiry import NEVER, Expiry, expiry_of_write
from shardkv_proto.encoding.versions import time_of
from shardkv_proto.errors import InvalidRequest, NotFound


async def create(
    connection: Connection,
    name: str,
    role: Role,
    tables: str | Iterable[str] | None,
    expires: Expiry | None,
    aws: bool,
) -> NewToken:
    """The secret is made here, and the cluster keeps only its hash."""
    patterns, secret = _patterns(tables), access.new_secret()
    digest, expires_ms = access.digest_of(secret), await _expiry_ms(connection, expires)
    aws_secret = await connection.admin(admin.GetAwsSecret(secret)) if aws else None
    await connection.admin(
        admin.CreateToken(name, role, digest, tables=patterns, expires_ms=expires_ms)
    )
    return NewToken(
        name=name,
        role=role,
        tables=patterns,
        expires=time_of(1000 * expires_ms) if expires_ms else None,
        token=None if aws else secret,
        aws_access_key_id=access.access_key_of(digest) if aws else None,
        aws_secret_access_key=aws_secret,
    )


async def revoke(connection: Connection, name: str) -> None:
    ids = {each.name: each.id for each in await connection.admin(admin.ListTokens())}
    if name not in ids:  # Not repeated, in case it is the secret and not its name.
        raise NotFound("no token has that name; `shardkv token list` shows the names")
    await connection.admin(admin.RevokeToken(ids[name]))


def _patterns(tables: str | Iterable[str] | None) -> tuple[str, ...]:
    if tables is None:
        return ()
    patterns = [tables] if isinstance(tables, str) else list(tables)
    if not patterns:  # A list that came out empty must not open every table.
        raise InvalidRequest("`tables` is empty: name some, or leave it out for every table")
    access.check_patterns(patterns)
    return tuple(dict.fromkeys(patterns))


async def _expiry_ms(connection: Connection, expires: Expiry | None) -> int:
    lifetime_ms, expires_ms = _parse_expiry(expires)
    if lifetime_ms <= 0:
        return expires_ms
    await connection.catch_up()
    await connection.find_time()
    return connection.feed.time_ms() + lifetime_ms


def _parse_expiry(expires: Expiry | None) -> tuple[int, int]:
    """How long from now, or else when."""
    if isinstance(expires, datetime):
        return expiry_of_write(expires)
    with suppress(InvalidRequest):
        if (parsed := expiry_of_write(expires))[0] >= NEVER:
            return parsed
    raise InvalidRequest(
        f"{reprlib.repr(expires)} is not an expiry: give a length such as 12h or 90d, "
        "a time, or never"
    )
