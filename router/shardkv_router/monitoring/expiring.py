"""Warnings of tokens that will soon expire."""

from shardkv_proto.admin import Problem
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.records import Token

NOTICE_MS = 7 * 86_400_000
WARNINGS_MAX = 10

_ADVICE = "make another with `shardkv token create`, and move its users over before then"


def expiry_warnings(cluster_map: ClusterMap, caller: Token, now_ms: int) -> list[Problem]:
    """Of the caller's own token, and for an admin of those that it manages, soonest first."""
    soon = [
        token
        for token in cluster_map.tokens.values()
        if not token.revoked_at and now_ms < token.expires_ms <= now_ms + NOTICE_MS
        if token.id == caller.id or (caller.role == "admin" and caller.manages(token.tables))
    ]
    soon.sort(key=lambda token: (token.id != caller.id, token.expires_ms))
    return [
        Problem(False, None, [], f"token {t.name} expires at {t.expiry_text}", _ADVICE)
        for t in soon[:WARNINGS_MAX]
    ]
