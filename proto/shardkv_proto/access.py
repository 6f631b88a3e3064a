"""Tokens, the role that each thing a client can ask for needs, and limits to some tables.

Whatever is not listed here needs `admin`, so a new call, request or command starts out closed.
"""

import base64
import hashlib
import hmac
import re
import reprlib
import secrets
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias

from msgspec import Struct

from shardkv_proto.errors import Denied, InvalidRequest
from shardkv_proto.limits import TABLE_NAME_CHARACTERS_MAX
from shardkv_proto.protocol import Service

Role: TypeAlias = Literal["read", "write", "admin"]

ACCESS_KEY_PREFIX = "SKVA"
PATTERNS_MAX = 32

# The DynamoDB API keeps every caller's `ClientRequestToken`s here, so no pattern covers it.
REQUEST_TOKENS_TABLE = "dynamodb_request_tokens"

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
    "/shardkv.v1.Kv/DeleteRange": "read",  # Then as "writes", once a refusal can name the table.
    "/shardkv.v1.Kv/Put": "write",
    "/shardkv.v1.Kv/Update": "write",
    "/shardkv.v1.Kv/Delete": "write",
    "/shardkv.v1.Kv/WriteMany": "write",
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
    # The commands of `shardkv_proto.admin`. A SetPolicy that only asks counts as "GetPolicy", and
    # a limited token's new index or empty table as "CreateOwn".
    "CreateOwn": "write",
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
    "GetSlow": "read",
    "ListKeySpaces": "read",
    "GetHeatMap": "read",
}


class Limit(Struct, frozen=True):
    """The tables that a token may use. In a pattern, `*` stands for any characters."""

    token: str  # Its name.
    patterns: tuple[str, ...]

    def covers(self, table: str) -> bool:
        """A hidden table, such as `orders/by_user`, goes with its owner."""
        owner = table.partition("/")[0]
        return owner != REQUEST_TOKENS_TABLE and self._matches(owner)

    def includes(self, patterns: Sequence[str]) -> bool:
        """Whether it covers all that these do. Their stars are text, which only a star matches."""
        return bool(patterns) and all(map(self._matches, patterns))

    def check(self, table: str) -> None:
        """The refusal is the same whether or not there is such a table."""
        if not self.covers(table):
            raise Denied(self.refusal(f"use table {table[:TABLE_NAME_CHARACTERS_MAX]!r}"))

    def refusal(self, action: str) -> str:
        return f"token {self.token!r} may not {action}: it is limited to {', '.join(self.patterns)}"

    def _matches(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.patterns)


def check_patterns(patterns: Sequence[str]) -> None:
    if len(patterns) > PATTERNS_MAX:
        raise InvalidRequest(f"a token has at most {PATTERNS_MAX} names or patterns of tables")
    for pattern in patterns:
        is_plain = isinstance(pattern, str) and re.fullmatch(r"[\w.*-]+", pattern)
        if not is_plain or len(pattern) > TABLE_NAME_CHARACTERS_MAX:
            raise InvalidRequest(
                f"{reprlib.repr(pattern)} is not a table's name or a pattern such as shop_*: "
                "give one at a time, with * as the only wildcard"
            )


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
