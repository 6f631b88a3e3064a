"""Callers' keys, rows and conditions, checked and encoded before anything is sent."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardkv.internal.requests.dispatcher import Draft
from shardkv.internal.retry import Name, parse_name
from shardkv.values import Key
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expiry import Ttl, ttl_ms_of
from shardkv_proto.limits import INT_MAX
from shardkv_proto.operations import ABSENT, UNCONDITIONAL, Change, Kind
from shardkv_proto.rows import encode_row
from shardkv_proto.schema import Schema


def key_values(key: Key) -> tuple[object, ...] | list[Any]:
    return key if isinstance(key, (tuple, list)) else (key,)


def position(schema: Schema, key: Key) -> bytes:
    return schema.position(key_values(key))


def positions(schema: Schema, keys: Iterable[Key]) -> list[bytes]:
    return list(map(schema.position, map(key_values, several(keys))))


def several(keys: Iterable[Key]) -> Iterable[Key]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InvalidRequest(f"give a list of keys, not one {type(keys).__name__}")
    return keys


def boundary(schema: Schema, prefix: Key) -> bytes:
    """Where the rows with a key prefix begin. It must cover every hashed column."""
    values = key_values(prefix)
    if not max(len(schema.hashed), 1) <= len(values) <= len(schema.columns):
        raise schema.wrong_arity(len(values))
    return schema.prefix(values)


def put(
    schema: Schema, row: Mapping[str, Any], if_absent: bool, if_version: int | None, ttl: Ttl | None
) -> Draft:
    if if_absent and if_version is not None:
        raise InvalidRequest("a row cannot both be absent and have a version: give one condition")
    place, body = encode_row(schema, row)
    return place, Kind.PUT, body, ABSENT if if_absent else _condition(if_version), ttl_ms_of(ttl)


def update(
    schema: Schema,
    key: Key,
    set: Mapping[str, Any] | None,
    add: Mapping[str, int | float] | None,
    remove: Iterable[str],
    upsert: bool,
    if_version: int | None,
    ttl: Ttl | None,
) -> Draft:
    try:
        change = Change.of(set, add, remove, bool(upsert))
    except (TypeError, ValueError):
        raise InvalidRequest("`set` and `add` are mappings, and `remove` lists names") from None
    if not all(isinstance(name, str) for name in change.remove):
        raise InvalidRequest("the names of fields to remove are strings")
    if not (change.set or change.add or change.remove or change.upsert) and ttl is None:
        raise InvalidRequest("the update changes nothing: give `set`, `add`, `remove` or `ttl`")
    body = change.encode(schema)
    return position(schema, key), Kind.UPDATE, body, _condition(if_version), ttl_ms_of(ttl)


def delete(schema: Schema, key: Key, if_version: int | None) -> Draft:
    return position(schema, key), Kind.DELETE, b"", _condition(if_version)


def name(request_id: str | None) -> Name | None:
    return None if request_id is None else parse_name(request_id)


def _condition(if_version: int | None) -> int:
    if if_version is None:
        return UNCONDITIONAL
    if type(if_version) is not int or not 0 <= if_version <= INT_MAX:
        raise InvalidRequest(f"{if_version!r} is not a version")
    return if_version
