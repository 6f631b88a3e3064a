"""What the audit trail says of a command or a range deletion.

A new command needs no code here. Its class gives the action and its fields the details, but text
is left out unless it is listed below, and bytes always are: either could be a key or a secret.
"""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from shardkv_proto import admin
from shardkv_proto.cluster.audit import Caller, Details, Event
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.indexes import Index
from shardkv_proto.encoding.schema import Schema
from shardkv_proto.encoding.versions import time_of
from shardkv_proto.limits import INT_MAX, TABLE_NAME_CHARACTERS_MAX

DELETE_RANGE = "delete range"
REPAIR_INDEX = "repair index"
TEXT_BYTES_MAX = TABLE_NAME_CHARACTERS_MAX
OTHER_TABLES = ("from", "to")  # The details that name one.

# Of a mapping, only the keys are told.
_SAFE_TEXT = {"name", "node", "member", "role", "tables", "field", "policy", "by", "drain", "tags"}
_NOT_DETAILS = {"table", "index", "revision", "seen_ms", "expires_ms"}


def event_of(command: admin.Command[Any], caller: Caller, cluster_map: ClusterMap) -> Event:
    """From the map as it is before the command, which still has the names of what it drops."""
    action = in_words(type(command).__name__)
    table, details = _table_of(command, cluster_map), dict(_details_of(command))
    match command:
        case admin.CreateTable():
            table = command.name
            details.pop("name", None)
            if command.origin:
                action = "clone table" if command.hold else "restore table"
                details["from"] = command.origin.table.name
        case admin.RenameTable():
            details["to"] = details.pop("name", "")
        case admin.DropIndex():
            for owner in cluster_map.tables.values():
                for index in owner.indexes:
                    if index.id == command.index and not owner.index_of:
                        table, details["name"] = owner.name, index.name
        case admin.CreateToken() if 0 < command.expires_ms <= INT_MAX:
            details["expires"] = f"{time_of(command.expires_ms * 1000):%FT%TZ}"
        case admin.RevokeToken() if token := cluster_map.tokens.get(command.id):
            details["name"] = token.name
        case admin.MakePlan():
            action = "propose plan"
        case admin.SteerPlan():
            action = f"{command.action} plan"
        case admin.TrustCopy():
            action = "recover partition"
    # With the command in it, an id that is used again cannot hide another command.
    return new_event(caller, action, table, details, msgspec.json.encode(command))


def ended(deletion: Event, rows: int, is_whole: bool) -> Event:
    details: Details = {"all": True} if is_whole and not deletion.details else {}
    return replace(deletion, outcome="ok", details=deletion.details | details | {"rows": rows})


def deletion_event(caller: Caller, table: str, is_filtered: bool) -> Event:
    return new_event(caller, DELETE_RANGE, table, {"filter": True} if is_filtered else {})


def repair_event(caller: Caller, table: str, index: str) -> Event:
    return new_event(caller, REPAIR_INDEX, table, {"name": index})


def repaired(repair: Event, entries: int) -> Event:
    return replace(repair, outcome="ok", details=repair.details | {"repaired": entries})


def new_event(
    caller: Caller, action: str, table: str | None, details: Details, content: bytes = b""
) -> Event:
    """The same arguments give the same id, from whichever address they come."""
    named = msgspec.msgpack.encode((caller.token, caller.id, content or (action, table, details)))
    return Event(
        id=hashlib.sha256(named).hexdigest()[:24],
        who=caller.who,
        address=caller.address,
        action=action,
        table=table and _cut(table),
        details={key: _cut(each) if type(each) is str else each for key, each in details.items()},
    )


def in_words(name: str) -> str:
    """DropTable is "drop table"."""
    return re.sub(r"\B(?=[A-Z])", " ", name).lower()


def _table_of(command: admin.Command[Any], cluster_map: ClusterMap) -> str | None:
    named = getattr(command, "table", None)
    if isinstance(named, str):
        return named
    partition = cluster_map.partitions.get(getattr(command, "partition", 0))
    table = cluster_map.table_of(partition) if partition else cluster_map.table_with_id(named)
    return table.name if table else None


def _details_of(command: admin.Command[Any]) -> Iterator[tuple[str, str | int | bool]]:
    for field in msgspec.structs.fields(command):
        name, value = field.name, getattr(command, field.name)
        if isinstance(value, Schema):
            yield "key", ",".join(map(str, value.columns))
        elif isinstance(value, Index):
            yield "name", value.name
            yield "on", ",".join(map(str, value.columns))
            yield "scope", "unique" if value.unique else value.scope
        elif name in _NOT_DETAILS or value == field.default:
            continue
        elif isinstance(value, int) and abs(value) <= INT_MAX:
            yield name, value
        elif name in _SAFE_TEXT and value:
            yield name, value if isinstance(value, str) else ",".join(value)


def _cut(text: str) -> str:
    return text.encode()[:TEXT_BYTES_MAX].decode(errors="ignore")
