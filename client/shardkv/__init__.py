"""The client library of shardkv, a sharded, replicated key-value store.

with shardkv.connect("127.0.0.1:7400") as db:
    users = db.create_table("users", hash="id:str")
    users.put({"id": "ada", "born": 1815})
    users.get("ada")

`shardkv.aio` has the same calls for asyncio.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from shardkv.expressions import F, Where
from shardkv.internal import forks
from shardkv.values import (
    Explanation,
    IndexVerification,
    Key,
    NewToken,
    Page,
    QueryOptions,
    RangeOptions,
    Route,
    Row,
    ScanOptions,
    TableOptions,
)
from shardkv_proto import __version__
from shardkv_proto.admin import TokenInfo
from shardkv_proto.cluster.audit import AuditEntry
from shardkv_proto.cluster.plans import PlanInfo
from shardkv_proto.encoding.expiry import Expiry, Ttl
from shardkv_proto.errors import (
    ConditionFailed,
    Conflict,
    Denied,
    Error,
    HistoryGone,
    InvalidRequest,
    ModelMismatch,
    NotFound,
    OutcomeUnknown,
    PartialWrite,
    Unavailable,
)
from shardkv_proto.reports.slow import SlowRequest

__all__ = [
    "AuditEntry",
    "Batch",
    "Change",
    "ConditionFailed",
    "Conflict",
    "Database",
    "Denied",
    "Error",
    "Expiry",
    "Explanation",
    "F",
    "Feed",
    "HistoryGone",
    "IndexVerification",
    "InvalidRequest",
    "Key",
    "ModelMismatch",
    "NewToken",
    "NotFound",
    "OutcomeUnknown",
    "Page",
    "PartialWrite",
    "PlanInfo",
    "QueryOptions",
    "RangeOptions",
    "Route",
    "Row",
    "Scan",
    "ScanOptions",
    "SlowRequest",
    "Snapshot",
    "Table",
    "TableOptions",
    "TokenInfo",
    "Transaction",
    "Ttl",
    "Unavailable",
    "Where",
    "__version__",
    "aio",
    "connect",
]

# The clients bring in asyncio and TLS, which a program should pay for only once it uses one.
if TYPE_CHECKING:
    from shardkv import aio
    from shardkv.blocking import Batch, Database, Feed, Scan, Snapshot, Table, Transaction, connect
    from shardkv.internal.history.changes import Change
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'shardkv' has no attribute {name!r}")
        with forks.held_off:
            if name == "aio":
                return import_module("shardkv.aio")
            found = globals()[name] = getattr(import_module("shardkv.blocking"), name)
        return found

    def __dir__():
        return sorted({*globals(), *__all__})
