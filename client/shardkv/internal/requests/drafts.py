"""Callers' keys, rows and conditions, checked and encoded before anything is sent."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardkv.expressions import Where, condition_of, update_of
from shardkv.internal.requests.dispatcher import Draft
from shardkv.internal.retry import Name, parse_name
from shardkv.values import Key
from shardkv_proto.encoding.expiry import DEFAULT_TTL, Expiry, expiry_of_write
from shardkv_proto.encoding.rows import encode_row
from shardkv_proto.encoding.scalars import native
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.expressions.conditions import encode_where
from shardkv_proto.expressions.tree import Update
from shardkv_proto.expressions.updates import encode_update
from shardkv_proto.limits import INT_MAX
from shardkv_proto.operations import ABSENT, UNCONDITIONAL, Kind

_USUAL_KEYS = frozenset({str, int, bytes})


def key_values(key: Key) -> tuple[object, ...] | list[Any]:
    return key if isinstance(key, (tuple, list)) else (key,)


def position(schema: Schema, key: Key) -> bytes:
    return schema.position(key_values(key))


def positions(schema: Schema, keys: Iterable[Key]) -> list[bytes]:
    check_several(keys)
    keys = list(keys)
    if len(schema.columns) == 1 and _USUAL_KEYS.issuperset(map(type, keys)):
        return list(map(schema.prefix, zip(keys)))  # The same, at two thirds of the cost.
    return list(map(schema.position, map(key_values, keys)))


def check_several(keys: object, kinds: tuple[type, ...] = (Iterable,)) -> None:
    if isinstance(keys, str | bytes) or not isinstance(keys, kinds):
        raise InvalidRequest(f"give a list of keys, not one {type(keys).__name__}")
    if hasattr(keys, "columns"):  # It would give the names of those.
        raise InvalidRequest("give a list of keys, such as one column, not a whole data frame")


def boundary(schema: Schema, prefix: Key) -> bytes:
    """Where the rows with a key prefix begin. It must cover every hashed column."""
    values = key_values(prefix)
    if not max(len(schema.hashed), 1) <= len(values) <= len(schema.columns):
        raise schema.wrong_arity(len(values))
    return schema.prefix(values)


def put(
    schema: Schema,
    row: Mapping[str, Any],
    return_old: bool = False,
    /,
    *,
    where: Where | None = None,
    if_absent: bool = False,
    if_version: int | None = None,
    ttl: Expiry | None = None,
) -> Draft:
    version = _version(if_version, if_absent)
    place, body = encode_row(schema, row)
    return place, Kind.PUT, body, version, *expiry_of_write(ttl), _where(where), bool(return_old)


def update(
    schema: Schema,
    key: Key,
    return_old: bool = False,
    tree: Update | None = None,
    /,
    *,
    where: Where | None = None,
    if_version: int | None = None,
    ttl: Expiry | None = None,
    **changes: Any,
) -> Draft:
    """Another API gives the `tree` that it has compiled, in place of changes."""
    update = tree or update_of(**changes)
    if not (update.actions or update.upsert) and ttl is None:
        raise InvalidRequest(
            "the update changes nothing: give set, add, remove, append, discard, default or ttl"
        )
    body, expiry = encode_update(schema, update), expiry_of_write(ttl)
    place = position(schema, key)
    return place, Kind.UPDATE, body, _version(if_version), *expiry, _where(where), return_old


def delete(
    schema: Schema,
    key: Key,
    return_old: bool = False,
    /,
    *,
    where: Where | None = None,
    if_version: int | None = None,
) -> Draft:
    place, version = position(schema, key), _version(if_version)
    return place, Kind.DELETE, b"", version, DEFAULT_TTL, 0, _where(where), bool(return_old)


def check(
    schema: Schema,
    key: Key,
    /,
    *,
    where: Where | None = None,
    if_absent: bool = False,
    if_version: int | None = None,
) -> Draft:
    version, condition = _version(if_version, if_absent), _where(where)
    if version == UNCONDITIONAL and not condition:
        raise InvalidRequest("the check has no condition: give where, if_version or if_absent")
    return position(schema, key), Kind.CHECK, b"", version, DEFAULT_TTL, 0, condition, False


def name(request_id: str | None) -> Name | None:
    return None if request_id is None else parse_name(request_id)


def _where(where: Where | None) -> bytes:
    return b"" if where is None else encode_where(condition_of(where))


def _version(if_version: int | None, if_absent: bool = False) -> int:
    if if_version is None:
        return ABSENT if if_absent else UNCONDITIONAL
    if if_absent:
        raise InvalidRequest("a row cannot both be absent and have a version: give one condition")
    if type(if_version := native(if_version)) is not int or not 0 <= if_version <= INT_MAX:
        raise InvalidRequest(f"{if_version!r} is not a version")
    return if_version
