"""Tokens, and the role that each thing a client can ask for needs.

Whatever is not listed here needs `admin`, so a new call, request or command starts out closed.
"""

import base64
import hashlib
import hmac
import secrets
from typing import Literal, TypeAlias

from shardkv_proto.protocol import Service

Role: TypeAlias = Literal["read", "write", "admin"]

ACCESS_KEY_PREFIX = "SKVA"

_RANKS: dict[Role, int] = {"read": 0, "write": 1, "admin": 2}

# Calls that need no token. They tell nothing of tables or rows.
PUBLIC_CALLS = frozenset(
    {
        Service.INTRODUCTION,
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    }
)

NEEDS: dict[str, Role] = {
    # Services and gRPC calls. Each request of a session, and each command, is then judged as below.
    Service.SESSION: "read",
    Service.MAP: "read",
    Service.COMMAND: "read",
    "/shardkv.v1.Kv/Get": "read",
    "/shardkv.v1.Kv/GetMany": "read",
    "/shardkv.v1.Kv/Scan": "read",
    "/shardkv.v1.Kv/Count": "read",
    "/shardkv.v1.Kv/Query": "read",
    "/shardkv.v1.Kv/QueryCount": "read",
    "/shardkv.v1.Kv/Snapshot": "read",
    "/shardkv.v1.Kv/HoldSnapshot": "read",
    "/shardkv.v1.Kv/Changes": "read",
    "/shardkv.v1.Kv/Transact": "read",  # One that has writes is then judged as "commits".
    "/shardkv.v1.Kv/Put": "write",
    "/shardkv.v1.Kv/Update": "write",
    "/shardkv.v1.Kv/Delete": "write",
    "/shardkv.v1.Kv/WriteMany": "write",
    "/shardkv.v1.Kv/DeleteRange": "write",
    "/shardkv.v1.Kv/NewRequestIds": "write",
    "/shardkv.v1.Kv/NewTransactionId": "write",
    "/shardkv.v1.Kv/Settle": "write",
    # The kinds of request in a session. A flush that names entries counts as a "repair", and
    # the writes of a restore as a "load".
    "gets": "read",
    "scan": "read",
    "query": "read",
    "flush": "read",
    "now": "read",
    "changes": "read",
    "validations": "read",  # Commits that are read-only.
    "writes": "write",
    "commits": "write",
    # The commands of `shardkv_proto.admin`. A SetPolicy that only asks counts as "GetPolicy".
    "GetRevision": "read",
    "GetStatus": "read",
    "ListPartitions": "read",
    "GetHistory": "read",
    "ListIndexes": "read",
    "GetOutlook": "read",
    "GetClock": "read",
    "GetPlan": "read",
    "ListPlans": "read",
    "GetPolicy": "read",
    "PutHold": "read",  # A long snapshot needs one.
    "ReleaseHold": "read",
    "ReportDeletion": "write",
    "GetHeat": "read",  # These show keys, as a scan does.
    "GetTraffic": "read",
    "ListKeySpaces": "read",
    "GetHeatMap": "read",
}


def needed_for(action: str) -> Role:
    return NEEDS.get(action, "admin")


def allows(role: Role, action: str) -> bool:
    return includes(role, needed_for(action))


def includes(role: Role, other: Role) -> bool:
    return _RANKS[role] >= _RANKS[other]


def new_secret() -> str:
    return f"skv_{secrets.token_urlsafe(32)}"


def digest_of(secret: str) -> str:
    """All that is kept of a token. Its 256 random bits call for no salt and no slow hash."""
    return hashlib.sha256(secret.encode()).hexdigest()


def id_of(digest: str) -> str:
    return digest[:16]


def access_key_of(digest: str) -> str:
    """What AWS's SDKs call a token: its id, in the shape of their own."""
    return f"{ACCESS_KEY_PREFIX}{id_of(digest).upper()}"


def aws_secret_of(digest: str, aws_key: bytes) -> str:
    """Checking a signature takes the secret. The metadata has the digest, but not the key."""
    return base64.b32encode(hmac.digest(aws_key, digest.encode(), "sha256")[:25]).decode()
