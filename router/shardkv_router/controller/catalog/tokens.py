"""Making and revoking tokens.

A revoked token keeps its record for a long while, so that neither a late retry of the command that
made it nor a router's seed file brings it back.
"""

import re

from msgspec.structs import replace

from shardkv_proto.access import id_of
from shardkv_proto.admin import CreateToken, Revision, RevokeToken, TokenCommand, TokenInfo
from shardkv_proto.cluster.clustermap import ClusterMap
from shardkv_proto.encoding.schema import check_name
from shardkv_proto.errors import ConditionFailed, InvalidRequest
from shardkv_proto.records import Token
from shardkv_router.controller.edit import Edit

TOKENS_MAX = 1_000
REVOKED_KEPT_MAX = 1_000


def execute(
    command: TokenCommand, map: ClusterMap, edit: Edit
) -> Revision | list[TokenInfo] | None:
    """Add the change to the edit, or answer if the map shows it done."""
    if isinstance(command, CreateToken):
        return _create(command, map, edit)
    if isinstance(command, RevokeToken):
        return _revoke(command, map, edit)
    tokens = sorted(_in_force(map), key=lambda token: token.name)
    return [TokenInfo(token.id, token.name, token.role) for token in tokens]


def _create(command: CreateToken, map: ClusterMap, edit: Edit) -> Revision | None:
    check_name("token", command.name)
    if not re.fullmatch("[0-9a-f]{64}", command.digest):
        raise InvalidRequest("a token's digest is its SHA-256, in hexadecimal")
    token = Token(id_of(command.digest), command.name, command.role, command.digest, command.seed)
    if known := map.tokens.get(token.id):
        if replace(known, revoked_at=0) != token:
            raise ConditionFailed("that secret already belongs to another token")
        return Revision(map.revision)
    others = _in_force(map)
    if any(other.name == token.name for other in others):
        raise ConditionFailed(f"token {token.name!r} already exists")
    if len(others) >= TOKENS_MAX and not token.seed:
        raise InvalidRequest(f"a cluster has at most {TOKENS_MAX:,} tokens; revoke one first")
    edit.put(token, f"token {token.name} is created, with the {token.role} role")
    return None


def _revoke(command: RevokeToken, map: ClusterMap, edit: Edit) -> Revision | None:
    token = map.tokens.get(command.id)
    if token is None or token.revoked_at:
        return Revision(map.revision)
    if [other for other in _in_force(map) if other.role == "admin"] == [token]:
        raise ConditionFailed(f"{token.name!r} is the last admin token; create another first")
    edit.put(replace(token, revoked_at=map.revision + 1), f"token {token.name} is revoked")
    revoked = [other for other in map.tokens.values() if other.revoked_at and not other.seed]
    if len(revoked) >= REVOKED_KEPT_MAX:
        edit.delete(min(revoked, key=lambda other: other.revoked_at), "revoked long ago")
    return None


def _in_force(map: ClusterMap) -> list[Token]:
    return [token for token in map.tokens.values() if not token.revoked_at]
