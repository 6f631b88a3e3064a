"""The command that a caller's options for a new table amount to."""

from shardkv.internal.commands import idempotency_token
from shardkv.internal.requests import drafts
from shardkv.values import TableOptions
from shardkv_proto.admin import CreateTable
from shardkv_proto.encoding.expiry import history_ms_of, ttl_ms_of
from shardkv_proto.encoding.schema import Schema, check_name
from shardkv_proto.errors import InvalidRequest
from shardkv_proto.limits import INT_MAX


def create_command(name: str, options: TableOptions) -> CreateTable:
    if unknown := options.keys() - TableOptions.__annotations__.keys():
        raise TypeError(f"a table has no option {min(unknown)!r}")
    if not isinstance(name, str):
        raise InvalidRequest(f"a table's name must be a string, not {name!r}")
    check_name("table", name)
    for option in ("replicas", "partitions", "partitions_per_node", "split_size"):
        count = options.get(option)
        if count is not None and (type(count) is not int or not 1 <= count <= INT_MAX):
            raise InvalidRequest(f"{option} must be a whole number, 1 or more, not {count!r}")
    counters = options.get("counters")
    if counters is not None and any(options.get(other) for other in ("hash", "sort", "range")):
        raise InvalidRequest(
            "give a counter table's key as counters alone, with no hash, sort or range"
        )
    schema = Schema.parse(
        counters or options.get("hash"), options.get("sort"), options.get("range")
    )
    drafts.check_several(keys := options.get("split_at") or ())
    boundaries = {schema.boundary_at(drafts.boundary(schema, key)) for key in keys}
    history = options.get("history")
    return CreateTable(
        name=name,
        schema=schema,
        token=idempotency_token(),
        replicas=options.get("replicas"),
        partitions=options.get("partitions"),
        partitions_per_node=options.get("partitions_per_node"),
        split_bytes=options.get("split_size"),
        split_at=tuple(sorted(boundaries)),
        counters=bool(counters),
        ttl_ms=max(ttl_ms_of(options.get("ttl")), 0) or None,
        history_ms=None if history is None else history_ms_of(history),
    )
