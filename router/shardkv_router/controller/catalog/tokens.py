"""Making and revoking tokens.

A revoked token keeps its record for a long while, so that neither a late retry of the command that
made it nor a router's seed file brings it back. An expired one stays on the list, so that its users
can be told why it fails, until a new token needs its name or its place.
"""

import re

from msgspec.structs import asdict, replace

from shardkv_proto.access import check_patterns, id_of
from shardkv_proto.admin import CreateToken, Revision, RevokeToken, TokenCommand, TokenInfo
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.expiry import EXPIRY_MS_MAX
from shardkv_proto.encoding.schema import check_name
from shardkv_proto.encoding.versions import time_of
from shardkv_proto.errors import ConditionFailed, InvalidRequest
from shardkv_proto.records import Token
from shardkv_router.controller.edit import Edit

TOKENS_MAX = 1_000
REVOKED_KEPT_MAX = 1_000


def execute(
    command: TokenCommand, map: ClusterMap, now_ms: int, edit: Edit
) -> Revision | list[TokenInfo] | None:
    """Add the change to the edit, or answer if the map shows it done. An unknown time is 0."""
    if isinstance(command, CreateToken):
        return _create(command, map, now_ms, edit)
    if isinstance(command, RevokeToken):
        return _revoke(command, map, edit)
    return [_info(token, now_ms) for token in sorted(_listed(map), key=lambda token: token.name)]


def _create(command: CreateToken, map: ClusterMap, now_ms: int, edit: Edit) -> Revision | None:
    check_name("token", command.name)
    check_patterns(command.tables)
    if not re.fullmatch("[0-9a-f]{64}", command.digest):
        raise InvalidRequest("a token's digest is its SHA-256, in hexadecimal")
    token = Token(id=id_of(command.digest), **asdict(command))
    if known := map.tokens.get(token.id):
        if replace(known, revoked_at=0) != token:
            raise ConditionFailed("that secret already belongs to another token")
        return Revision(map.revision)
    if token.expires_ms and not now_ms < token.expires_ms <= EXPIRY_MS_MAX:
        raise InvalidRequest("a token's expiry must be in the future, by cluster time")
    others = _listed(map)
    if namesake := next((other for other in others if other.name == token.name), None):
        if not namesake.has_expired(now_ms):
            raise ConditionFailed(f"token {token.name!r} already exists")
        _end(namesake, map, edit)
    elif len(others) >= TOKENS_MAX and not token.seed:
        if not (expired := [other for other in others if other.has_expired(now_ms)]):
            raise InvalidRequest(f"a cluster has at most {TOKENS_MAX:,} tokens; revoke one first")
        _end(min(expired, key=lambda other: other.expires_ms), map, edit)
    edit.put(token, f"token {token.name} is created, with the {token.role} role")
    return None


def _revoke(command: RevokeToken, map: ClusterMap, edit: Edit) -> Revision | None:
    token = map.tokens.get(command.id)
    if token is None or token.revoked_at:
        return Revision(map.revision)
    # No other kind of token can make one of these, so the cluster would be locked for good.
    full = [t for t in _listed(map) if t.role == "admin" and not (t.tables or t.expires_ms)]
    if full == [token]:
        raise ConditionFailed(
            f"{token.name!r} is the last admin token that has every table and no expiry; "
            "create another first"
        )
    _end(token, map, edit)
    return None


def _end(token: Token, map: ClusterMap, edit: Edit) -> None:
    edit.put(replace(token, revoked_at=map.revision + 1), f"token {token.name} is revoked")
    revoked = [other for other in map.tokens.values() if other.revoked_at and not other.seed]
    if len(revoked) >= REVOKED_KEPT_MAX:
        edit.delete(min(revoked, key=lambda other: other.revoked_at), "revoked long ago")


def _listed(map: ClusterMap) -> list[Token]:
    return [token for token in map.tokens.values() if not token.revoked_at]


def _info(token: Token, now_ms: int) -> TokenInfo:
    expires = time_of(1000 * token.expires_ms) if token.expires_ms else None
    return TokenInfo(
        token.id, token.name, token.role, token.tables, expires, token.has_expired(now_ms)
    )
